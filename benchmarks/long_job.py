"""One very long job in a small window, whose process is killed again and again.

    python -m benchmarks.long_job [--turns 2000] [--kills 10] [--window 32000]

The model reads a generated page at each turn, and at the end looks up a fact from the third.
"""

import argparse
import asyncio
import json
import os
import random
import re
import resource
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median

import tenuto
from tenuto import Agent, Model, Price
from tests.support.processes import spawned, until
from tests.support.provider_server import ProviderServer, Say, Seen, Window

FACT = "The vault's code is 4711."


def reader(url: str, window: int, log: str) -> Agent:
    @tenuto.tool(idempotent=True)
    def read(page: int) -> str:
        """Read a page."""
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        with Path(log).open("a") as file:
            print(json.dumps([page, os.getpid(), time.process_time(), peak]), file=file)
        words = random.Random(page).choices(["some", "plain", "words", "on", "paper"], k=600)
        return f"Page {page}: {' '.join(words)}. {FACT if page == 3 else ''}"

    price = Price(input=2, output=12, cached="0.2")
    model = Model("reader", base_url=f"{url}/v1", price=price, context_window=window)
    return Agent("reader", model=model, tools=[read], max_steps=None)


async def work(*settings) -> str:
    return (await reader(*settings).run("Find the code.", id="long", budget=1000)).output


class Script:
    """The model. It hangs where the process is to be killed: at some turns, or after a summary."""

    def __init__(self, turns: int, kills: int) -> None:
        self.turns = turns
        self.kill_at = [turns * number // (kills + 1) for number in range(1, kills + 1)]
        self.summaries = Counter[str]()
        """How often each history was summarised, by its last message."""
        self.is_hanging = self._has_just_summarised = False

    def respond(self, seen: Seen) -> Say:
        results = seen.tool_results
        if seen.messages[-1].text.startswith("Summarise"):
            self.summaries[results[-1].call_id if results else seen.messages[-1].text] += 1
            self._has_just_summarised = True
            return Say("Pages were read, and there are more to read. " * 40)
        if results and results[-1].name == "read_history":
            return Say(results[-1].content)
        page = int(re.search(r"Page (\d+)", results[-1].content)[1]) + 1 if results else 1
        follows_summary, self._has_just_summarised = self._has_just_summarised, False
        if self.kill_at and page >= self.kill_at[0] and (len(self.kill_at) % 2 or follows_summary):
            del self.kill_at[0]
            self.is_hanging = True
            return Say(hang=1)
        if page > self.turns:
            return Say(calls=[("read_history", {"search": "vault's code"})])
        return Say(calls=[("read", {"page": page})])


@dataclass(frozen=True)
class Outcome:
    answer: str
    kills: int
    summaries: Counter[str]
    overflows: int
    samples: list[list]
    """For each page that was read: its number, the process, its CPU seconds and its peak KiB."""


async def play(turns: int, kills: int, window: int, folder: Path) -> Outcome:
    script, log, killed = Script(turns, kills), folder / "pages.jsonl", 0
    with ProviderServer(script.respond, window=Window(window), cache=True, record=False) as server:
        while True:
            with spawned(work, server.url, window, str(log), lease_seconds=2) as process:
                await until(lambda p=process: script.is_hanging or p.popen.poll() is not None, 3600)
                if not script.is_hanging:
                    answer = await process.result()
                    break
            script.is_hanging, killed = False, killed + 1
    samples = list(map(json.loads, log.read_text().splitlines()))
    return Outcome(answer, killed, script.summaries, server.overflows, samples)


def report(outcome: Outcome) -> bool:
    samples, fifth = outcome.samples, len(outcome.samples) // 5
    repeated = sum(outcome.summaries.values()) - len(outcome.summaries)
    print(
        f"Turns: {len(samples)}. Kills: {outcome.kills}. Refused as too long: {outcome.overflows}."
    )
    print(f"Summaries: {len(outcome.summaries)}, and {repeated} paid twice.")
    print(f"The fact from the third turn was read back: {FACT in outcome.answer}.")
    for start in range(0, 5 * fifth, fifth):
        part = samples[start : start + fifth]
        cpu = median(b[2] - a[2] for a, b in pairwise(part) if a[1] == b[1])
        print(
            f"Turns {part[0][0]:>5} to {part[-1][0]:>5}: {cpu * 1000:.1f} ms of CPU each (median), "
            f"and a peak of {max(sample[3] for sample in part) / 1024:.0f} MiB."
        )
    return FACT in outcome.answer and not repeated


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--turns", type=int, default=2000)
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--window", type=int, default=32_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TENUTO_DATABASE_URL"] = f"sqlite:///{folder}/long.db"
        outcome = asyncio.run(play(options.turns, options.kills, options.window, Path(folder)))
    sys.exit(0 if report(outcome) else 1)


if __name__ == "__main__":
    main()
