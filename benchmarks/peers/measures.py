"""Each measure takes the server and the contenders' names, and returns a figure for each."""

import contextlib
import statistics
import tempfile
import threading
import time
from collections import Counter
from decimal import Decimal
from pathlib import Path

from benchmarks.peers.process import Process
from benchmarks.peers.tasks import MAX_TOKENS, SPECIALISTS
from tests.support.provider_server import Say

CAP = Decimal("0.05")


def _reading(turns, **say):
    """A model that fetches a page on each turn but its last."""

    def respond(seen):
        if seen.turn >= turns:
            return Say("Done.", **say)
        if "fetch" in seen.tools:
            return Say(calls=[("fetch", {"page": seen.turn})], **say)
        return Say(calls=[(name, {"task": name}) for name in SPECIALISTS], **say)

    return respond


@contextlib.contextmanager
def _fresh(name, cap=None):
    with tempfile.TemporaryDirectory() as folder, Process(name, folder, cap) as process:
        yield process


def _finished(result, runs):
    assert result["finished"] == runs, f"Only {result['finished']} of {runs} runs finished."
    return result


def cpu_per_call(server, names, rounds=9, runs=5, turns=20):
    """Median milliseconds. The contenders take turns, so that noise falls on all alike."""
    server.respond = _reading(turns)
    samples = {name: [] for name in names}
    with contextlib.ExitStack() as stack:
        processes = {name: stack.enter_context(_fresh(name)) for name in names}
        for _ in range(1 + rounds):
            for name, process in processes.items():
                result = _finished(process.ask("Read.", runs=runs), runs)
                samples[name].append(1000 * result["cpu"] / (runs * turns))
                server.requests.clear()
    return {name: f"{statistics.median(times[1:]):.2f} ms" for name, times in samples.items()}


def bytes_stored(server, names):
    """After one run with 200 tool results of 2 kB."""
    server.respond = _reading(201)
    sizes = {}
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            with Process(name, folder) as process:
                _finished(process.ask("Read."), 1)
            sizes[name] = sum(file.stat().st_size for file in Path(folder).iterdir())
        server.requests.clear()
    return {name: f"{size / 1e6:.2f} MB" for name, size in sizes.items()}


def concurrent_runs(server, names, rounds=3, runs=500, turns=5):
    """Median runs per second and peak memory, with a model that takes a second to answer."""
    results = {name: [] for name in names}
    with contextlib.ExitStack() as stack:
        processes = {name: stack.enter_context(_fresh(name)) for name in names}
        server.respond = _reading(turns)
        for process in processes.values():
            process.ask("Warm up.")
        server.respond = _reading(turns, delay=1)
        for _ in range(rounds):
            for name, process in processes.items():
                results[name].append(_finished(process.ask("Read.", runs=runs, at_once=True), runs))
                server.requests.clear()
    return {
        name: f"{runs / statistics.median(r['wall'] for r in each):.1f}/s, "
        f"{each[-1]['megabytes']:.0f} MB"
        for name, each in results.items()
    }


def _bill_over_cap(server, names, **order):
    server.respond = _reading(float("inf"), output_tokens=MAX_TOKENS, delay=0.1)
    figures = {}
    for name in names:
        before = server.bill
        with _fresh(name, CAP) as process:
            _finished(process.ask("Read.", **order), 0)
        figures[name] = f"{(server.bill - before) / CAP:.2f}x"
    return figures


def runaway_tree(server, names):
    """The bill as a multiple of the cap, for a lead whose three sub-agents never stop."""
    return _bill_over_cap(server, names, agent="lead")


def shared_cap(server, names):
    """The same, for 32 runs at once that share the cap."""
    return _bill_over_cap(server, names, runs=32, at_once=True)


def repeats_after_kill(server, names):
    """Finished calls that are sent again. Two sub-agents are done, and one is on its third call."""
    return {name: str(_repeats(server, name)) for name in names}


def _repeats(server, name):
    is_stuck, answered = threading.Event(), Counter()

    def respond(seen):
        call = seen.prompt, seen.turn
        if call == ("third", 3) and not is_stuck.is_set():
            is_stuck.set()
            return Say(hang=1)
        answered[call] += 1
        return _reading(4 if "fetch" in seen.tools else 2)(seen)

    server.respond = respond
    with tempfile.TemporaryDirectory() as folder:
        with Process(name, folder) as doomed:
            doomed.send("Lead.", agent="lead", id="killed")
            assert is_stuck.wait(120)
            time.sleep(3)  # For the other two to finish, and to be saved.
            assert answered["first", 4] == answered["second", 4] == 1
            doomed.child.kill()
        with Process(name, folder) as heir:
            _finished(heir.ask("Lead.", agent="lead", id="killed", recover=True), 1)
    return answered.total() - len(answered)
