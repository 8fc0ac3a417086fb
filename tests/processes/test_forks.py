"""Real forks. Each scene is a function that runs in a fresh interpreter."""

import asyncio
import functools
import gc
import multiprocessing
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import pytest

from tenuto import Agent, DatabaseError, Model, Worker, Workflow, budgets, runs
from tenuto.journal.database import database
from tenuto.testing import FakeModel, call
from tests.support import processes
from tests.support.processes import ROOT, until

HAIKU = "anthropic:claude-haiku-4-5"
PATIENCE = 100

pytestmark = pytest.mark.unmigrated
spawned = functools.partial(processes.spawned, fresh=True)

echo = Workflow("echo").step(lambda state: state.input)
gate = Workflow("gate").await_human("ok")


def fork(function, *args):
    child = multiprocessing.get_context("fork").Process(target=function, args=args, daemon=True)
    child.start()
    return child


def exit_code(child):
    """None if it hangs."""
    child.join(PATIENCE)
    code = child.exitcode
    child.kill()
    return code


async def in_own_process(scene, *args, **options):
    with spawned(scene, *args, **options) as process:
        result = await process.result()
        assert len(process.output.splitlines()) == 1, process.output
        return result


def daemonize(folder):
    echo.run_sync(0, id="parent")
    if os.fork():
        os._exit(0)
    signal.alarm(PATIENCE)
    echo.run_sync(0, id="early")
    Path(folder, "ready").touch()
    asyncio.run(until(Path(folder, "visited").exists))
    for n in range(10):
        echo.run_sync(n, id=f"late-{n}")
    Path(folder, "done").touch()
    os._exit(0)


@pytest.mark.sqlite_only
async def test_a_daemon_keeps_its_runs_when_its_parent_has_gone(tmp_path):
    with spawned(daemonize, str(tmp_path)) as parent:
        await parent.ended()
        await until((tmp_path / "ready").exists)
        # The last connection to close deletes the log, unless the daemon really holds its lock.
        with closing(sqlite3.connect(database().url.database)) as visitor:
            visitor.execute("SELECT count(*) FROM tenuto_runs").fetchall()
        (tmp_path / "visited").touch()
        await until((tmp_path / "done").exists)
    assert len(await runs.list()) == 12


def fork_beside_runs():
    waiting, made, stop = gate.run_sync(id="gate"), [], threading.Event()

    def keep_busy():
        while not stop.is_set():
            made.append(echo.run_sync(1).id)

    with ThreadPoolExecutor() as threads:
        busy = [threads.submit(keep_busy) for _ in range(3)]
        children = [fork(waiting.resume_sync, True)]
        for _ in range(8):
            enough = len(made) + 2
            asyncio.run(until(lambda enough=enough: len(made) >= enough))
            children.append(fork(echo.run_sync, 2))
        stop.set()
    return [exit_code(child) for child in children], [each.result() for each in busy], len(made)


@pytest.mark.both_databases
async def test_children_forked_beside_live_runs_work_and_so_does_an_inherited_run():
    codes, _, made = await in_own_process(fork_beside_runs)
    assert codes == [0] * 9
    assert len(await runs.list(status="completed", limit=10_000)) == made + 9


def outlive_a_parent_in_mid_run(folder):
    is_inside = threading.Event()

    def stall():
        is_inside.set()
        threading.Event().wait()

    def stall_in_child():
        Path(folder, "pid").write_text(str(os.getpid()))
        signal.alarm(PATIENCE)
        stall()

    threading.Thread(target=lambda: Workflow("job").step(stall).run_sync(id="job")).start()
    is_inside.wait()
    fork(Workflow("other").step(stall_in_child).run_sync).join()


@pytest.mark.both_databases
async def test_a_child_does_not_keep_its_dead_parents_runs_from_being_taken_over(tmp_path):
    def stall():
        return "Taken over."

    file = tmp_path / "pid"
    with spawned(outlive_a_parent_in_mid_run, str(tmp_path), lease_seconds=1) as parent:
        child = int(await parent.reaches(lambda: file.exists() and file.read_text()))
    try:
        run = await asyncio.wait_for(Workflow("job").step(stall).run(id="job"), PATIENCE / 2)
    finally:
        os.kill(child, signal.SIGKILL)
    assert run.output == "Taken over."


def fork_while_another_program_has_the_lock():
    echo.run_sync(0)
    hold = "import sqlite3, sys; c = sqlite3.connect(sys.argv[1]); c.execute('BEGIN IMMEDIATE')"
    command = [sys.executable, "-c", f"{hold}; print(flush=True); input()", database().url.database]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder,
        ThreadPoolExecutor() as threads,
    ):
        holder.stdout.readline()
        blocked = threads.submit(echo.run_sync, 1)
        asyncio.run(until(lambda: database().last_outage_at > 0))
        child = fork(echo.run_sync, 2)
        was_waiting = not blocked.done()
        holder.communicate(b"\n")
        return was_waiting, blocked.result().output, exit_code(child)


@pytest.mark.sqlite_only
async def test_a_fork_does_not_wait_for_another_programs_lock():
    result = await in_own_process(fork_while_another_program_has_the_lock, lease_seconds=1)
    assert result == [True, 1, 0]


def fork_inside_a_transaction():
    def is_refused():
        with pytest.raises(DatabaseError, match="forked in the middle of a transaction"):
            echo.run_sync(1)

    with database().engine.begin():  # As a signal handler might.
        child = fork(is_refused)
    return exit_code(child), exit_code(fork(echo.run_sync, 2))


@pytest.mark.sqlite_only
async def test_a_child_that_inherits_an_open_transaction_refuses_rather_than_lose_runs():
    assert await in_own_process(fork_inside_a_transaction) == [0, 0]


def fork_while_a_model_gets_ready():
    parent, children = os.getpid(), []

    class Forking(FakeModel):
        def connect(self):
            if os.getpid() == parent:  # This thread holds the model's lock.
                children.append(fork(Agent("clerk", model=self).run_sync, "Go"))
            return super().connect()

    Forking("Done.").prepare()
    hosted = Model(HAIKU)
    importing = threading.Thread(target=hosted.prepare)
    importing.start()
    asyncio.run(until(lambda: "tenuto.models.hosted.backend" in sys.modules))
    children.append(fork(Agent("other", model=hosted).run_sync, "Go"))
    return [exit_code(child) for child in children]


async def test_a_child_inherits_neither_a_held_lock_nor_half_an_import(server):
    assert await in_own_process(fork_while_a_model_gets_ready) == [0, 0]
    assert len(server.requests) == 1


def fork_while_a_property_is_computed():
    is_inside = threading.Event()

    class Lazy:
        @functools.cached_property  # As Tenuto and the providers' clients have.
        def value(self):
            if not is_inside.is_set():
                is_inside.set()
                threading.Event().wait()

    threading.Thread(target=lambda: Lazy().value, daemon=True).start()
    is_inside.wait()
    return exit_code(fork(lambda: Lazy().value))


async def test_a_child_does_not_inherit_the_lock_of_a_cached_property():
    assert await in_own_process(fork_while_a_property_is_computed) == 0


def leave_normally_while_a_request_is_open(folder):
    from tenuto.mcp import MCPServer
    from tests.mcp import notes_server

    command = [sys.executable, notes_server.__file__]
    notes = MCPServer("notes", command=command, env={"NOTES_LOG": f"{folder}/log"})
    model = FakeModel(lambda request: replies.pop(0))
    asker, replies = Agent("asker", model=model, tools=[notes]), []
    clerk = Agent("clerk", model=HAIKU)

    async def which_server():
        replies[:] = call("notes_whoami"), "Done."
        return (await asker.run("Who?")).tool_results[0].result

    async def work():
        async with notes.open():
            first = await which_server()
            await clerk.run("A server's first call goes alone.")
            output = (await clerk.run("Slow.")).output
            return output, first == await which_server()

    with ThreadPoolExecutor() as threads:
        working = threads.submit(asyncio.run, work())
        asyncio.run(until(Path(folder, "asked").exists))
        if not (child := os.fork()):
            signal.alarm(PATIENCE)
            clerk.run_sync("Quick.")
            gc.collect()
            sys.exit()  # With every finalizer, as a server's worker does.
        status = os.waitpid(child, 0)[1]
        Path(folder, "left").touch()
        return status, *working.result(PATIENCE)


@pytest.mark.both_databases
async def test_a_child_leaves_its_parents_connections_alone(server, tmp_path):
    async def respond(seen):
        if seen.prompt == "Slow.":
            (tmp_path / "asked").touch()
            await until((tmp_path / "left").exists)
        return seen.prompt

    server.respond = respond
    with spawned(leave_normally_while_a_request_is_open, str(tmp_path)) as process:
        assert await process.result() == [0, "Slow.", True]
        assert "Trying again" not in process.output
    assert (len(server.requests), server.connections) == (3, 2)


async def serve_one(name, queue):
    async with Worker([echo], queues=queue):
        return (await (await echo.start(name, id=name, queue=queue)).join()).output


async def fork_beside_a_worker():
    async with Worker([echo]):
        started = [await echo.start(n) for n in range(5)]
        children = [
            fork(lambda: echo.start_sync("Queued by a child.").join_sync()),
            fork(lambda: asyncio.run(serve_one("own-worker", "other"))),
        ]
        codes = [await asyncio.to_thread(exit_code, child) for child in children]
        started.append(await echo.start(5))
        return codes, [(await run.join()).output for run in started]


@pytest.mark.both_databases
async def test_a_fork_beside_a_worker_is_safe_for_both():
    assert await in_own_process(fork_beside_a_worker) == [[0, 0], [0, 1, 2, 3, 4, 5]]
    assert len(await runs.list(status="completed")) == 8


async def unwind_the_parents_loop():
    may_answer = asyncio.Event()

    async def reply(request):
        await may_answer.wait()
        return "Paid for once."

    model = FakeModel(reply)
    async with Worker([echo]):
        running = asyncio.create_task(Agent("clerk", model=model).run("Go"))
        await until(lambda: model.requests)
        if not (child := os.fork()):
            signal.alarm(PATIENCE)
            sys.exit()  # `asyncio.run` now cancels its copy of the run.
        os.waitpid(child, 0)  # noqa: ASYNC222 - The two must not poll one selector together.
        # In closing its copy, asyncio has left this loop deaf to other threads between timers.
        ticking = asyncio.create_task(until(lambda: False))
        may_answer.set()
        run = await running
        calls = [node.status for node in (await runs.load(run.id)).tree.children]
        queued = await (await echo.start(1)).join()
    assert not ticking.done()
    return run.output, calls, queued.output


async def test_a_child_that_exits_through_its_parents_loop_writes_nothing_in_its_name():
    with spawned(unwind_the_parents_loop) as process:
        assert await process.result() == ["Paid for once.", ["completed"], 1]


@pytest.mark.both_databases
async def test_gunicorn_with_preload_keeps_every_run_and_every_cent(server, tmp_path):
    server.respond = lambda seen: seen.prompt
    names = [f"order-{n}" for n in range(12)]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    with socket.create_server(("127.0.0.1", 0)) as listener, (tmp_path / "log").open("w") as log:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        options = ["--preload", "--workers=2", "--max-requests=3", "--no-control-socket"]
        command = [sys.executable, "-m", "gunicorn", *options, f"--bind=fd://{listener.fileno()}"]
        master = await asyncio.create_subprocess_exec(
            *command,
            "tests.processes.app:application",
            cwd=ROOT,
            pass_fds=[listener.fileno()],
            stdout=log,
            stderr=log,
        )

    def ask(name):
        with direct.open(f"{address}/{name}", timeout=PATIENCE) as response:
            return response.read().decode().split()

    try:
        answers = await asyncio.gather(*(asyncio.to_thread(ask, name) for name in names))
    finally:
        with suppress(ProcessLookupError):
            master.terminate()
        await master.wait()

    assert [output for _, output in answers] == names
    assert len({pid for pid, _ in answers}) >= 4
    assert {run.id for run in await runs.list(status="completed")} == {"warm-up", *names}
    assert (await budgets.list())[0].spent == server.bill
    assert "Traceback" not in (tmp_path / "log").read_text()
