"""Threads join the run that starts them, and child processes are refused."""

import asyncio
import contextlib
import contextvars
import multiprocessing
import os
import queue
import threading
import time
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path

import pytest

from tenuto import Agent, Budget, BudgetExceeded, TenutoError, Workflow, budgets, runs, tool
from tenuto.models.model import as_model
from tenuto.runs import walker
from tests.support.processes import spawned, until
from tests.support.provider_server import MODELS, Say

pytestmark = pytest.mark.sqlite_only

writer = Agent("writer", model=MODELS["chat"], max_tokens=2000)


@tool(approval=True)
def gate() -> None: ...


def flow(function):
    return Workflow("flow").step(function, name="work")


async def in_a_pool(work, items):
    def blocking():
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, items))

    await asyncio.to_thread(blocking)


async def in_the_executor(work, items):
    loop = asyncio.get_running_loop()
    await asyncio.gather(*(loop.run_in_executor(None, work, item) for item in items))


async def in_threads(work, items):
    threads = [threading.Thread(target=work, args=[item]) for item in items]
    for thread in threads:
        thread.start()
    for thread in threads:
        await asyncio.to_thread(thread.join)


async def in_a_thread_pool(work, items):
    with ThreadPool(4) as pool:
        await asyncio.to_thread(pool.map, work, items)


async def from_a_queue(work, items):
    jobs = queue.Queue()

    def serve():
        while (item := jobs.get()) is not None:
            with contextlib.suppress(Exception):
                work(item)

    for item in *items, None:
        jobs.put(item)
    await in_threads(lambda _: serve(), [0])


async def from_workers_that_are_joined(work, items):
    jobs = queue.Queue(2)

    def serve():
        while True:
            work(jobs.get())
            jobs.task_done()

    def blocking():
        for _ in range(3):
            threading.Thread(target=serve, daemon=True).start()
        for item in items:
            jobs.put(item)
        jobs.join()

    await asyncio.to_thread(blocking)


async def in_callbacks(work, items):
    def blocking():
        with ThreadPoolExecutor(4) as pool:
            for item in items:
                future = pool.submit(time.sleep, 0.02)
                future.add_done_callback(lambda _, item=item: work(item))

    await asyncio.to_thread(blocking)


async def in_a_thread_pools_callbacks(work, items):
    with ThreadPool(2) as pool:
        for result in [pool.apply_async(int, [item], callback=work) for item in items]:
            await asyncio.to_thread(result.get)


async def in_initializers(work, items):
    for item in items:
        with ThreadPoolExecutor(1, initializer=work, initargs=[item]) as pool:
            await asyncio.wrap_future(pool.submit(int))


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("tenuto_database_url", ["sqlite", "postgres"], indirect=True)
@pytest.mark.parametrize(
    "spread",
    [
        in_a_pool,
        in_the_executor,
        in_threads,
        in_a_thread_pool,
        from_a_queue,
        from_workers_that_are_joined,
        in_callbacks,
        in_a_thread_pools_callbacks,
        in_initializers,
    ],
)
async def test_work_in_threads_is_inside_the_budget_and_done_once(server, spread):
    server.respond = lambda seen: Say("Done.", output_tokens=2000)
    paid = []

    @tool
    def pay(n: int) -> None:
        paid.append(n)

    def one(n):
        pay(n)
        writer.run_sync(f"Item {n}")

    async def work():
        await spread(one, range(12))
        await gate()

    cap = (await writer.run("What does one cost?")).cost * 5
    before = server.bill
    with pytest.raises(BudgetExceeded) as stopped:
        await flow(work).run(budget=cap)
    assert 0 < server.bill - before == stopped.value.run.cost <= cap

    run = await (await stopped.value.run.retry(budget=5)).approve()

    assert (run.status, sorted(paid)) == ("completed", list(range(12)))
    assert run.usage.calls == 12 + 1  # What was left of the cap paid for a reply that it cut off.
    assert (run.cost, len(await runs.list())) == (server.bill - before, 2)


async def test_a_tool_in_a_thread_waits_for_its_approval():
    def work():
        with ThreadPoolExecutor() as pool:
            pool.submit(gate).result()
        return "Done."

    run = await flow(work).run()

    assert (run.waits[0].name, (await run.approve()).output) == ("gate", "Done.")
    with pytest.raises(TenutoError, match="needs approval"):
        await gate.acall()


async def test_threads_that_a_step_leaves_behind_finish_their_calls_inside_it(fake):
    fake(writer, lambda request: "Done.")

    def work():
        threading.Thread(target=lambda: [writer.run_sync(text) for text in "abc"]).start()

    assert ((await flow(work).run()).usage.calls, len(await runs.list())) == (3, 1)


async def test_a_pools_thread_keeps_no_run_for_the_next_caller(fake):
    fake(writer, lambda request: "Done.")
    mine, held = contextvars.ContextVar("mine", default="unset"), asyncio.Event()
    seen = []

    async def work():
        mine.set("the step's")
        seen.append(await asyncio.wrap_future(pool.submit(mine.get)))
        await held.wait()

    with ThreadPoolExecutor(1) as pool:
        first = asyncio.create_task(flow(work).run())
        await until(lambda: seen)
        other = await asyncio.wrap_future(pool.submit(writer.run_sync, "a"))
        held.set()

    assert (seen, other.path, (await first).usage.calls) == (["unset"], "", 0)


@pytest.mark.parametrize("waits", [False, True])
async def test_a_long_lived_thread_that_a_step_started_begins_runs_later(fake, waits):
    fake(writer, lambda request: "Done.")
    jobs, results = queue.Queue(), queue.Queue()

    def serve():
        while prompt := jobs.get():
            results.put(writer.run_sync(prompt).path)

    def work():
        threading.Thread(target=serve).start()
        if waits:
            return gate()
        jobs.put("Inside.")
        return results.get()

    run = await flow(work).run()
    for job in "Later.", None:
        jobs.put(job)

    assert await asyncio.to_thread(results.get, timeout=60) == ""
    assert (run.usage.calls, len(await runs.list())) == (0 if waits else 1, 2)


class Worker:
    """An application's thread, which its first user starts."""

    def __init__(self, agent, jobs):
        self._agent, self._jobs, self._thread = agent, jobs, None

    def ask(self):
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, daemon=True)
            self._thread.start()
        self._jobs.put(future := Future())
        return future.result(60)

    def _serve(self):
        while future := self._jobs.get():
            if future.running():
                future.set_result(self._agent.run_sync("Who?").output)
            else:  # It puts each job back once, as a worker does to try one again.
                future.set_running_or_notify_cancel()
                self._jobs.put(future)


class OwnQueue(queue.Queue):
    def _put(self, item):
        self.queue.appendleft(item)

    def _get(self):
        return self.queue.pop()


@pytest.mark.parametrize("jobs", [queue.Queue, OwnQueue])
async def test_a_job_on_a_shared_thread_belongs_to_whoever_queued_it(fake, jobs):
    clerk = Agent("clerk", instructions=lambda ctx: f"For {ctx.deps}")
    model = fake(clerk, lambda request: request.instructions)
    worker, may_end = Worker(clerk, jobs()), threading.Event()

    def admins_work():
        said = worker.ask()
        may_end.wait()
        gate()
        return said

    admins = asyncio.create_task(flow(admins_work).run(deps="admin"))
    await until(lambda: model.requests)
    guests = await flow(lambda: worker.ask()).run(deps="guest")
    meanwhile = await asyncio.to_thread(worker.ask)
    may_end.set()
    admins = await admins
    while_it_waits = await asyncio.to_thread(worker.ask)

    assert (guests.output, guests.usage.calls) == ("For guest", 1)
    assert meanwhile == while_it_waits == "For None"
    assert ((await admins.approve()).output, len(model.requests)) == ("For admin", 4)


async def test_a_connection_from_a_shared_queue_brings_no_other_run_with_it(fake):
    clerk = Agent("clerk", instructions=lambda ctx: f"For {ctx.deps}")
    fake(clerk, lambda request: request.instructions)
    connections, said, may_end = queue.Queue(), [], threading.Event()
    connections.put(object())

    def borrow():
        connection = connections.get()
        output = clerk.run_sync("Who?").output
        connections.put(connection)
        said.append(output)

    def work(stays: bool):
        (thread := threading.Thread(target=borrow, daemon=True)).start()
        thread.join()
        may_end.wait(None if stays else 0)

    admins = asyncio.create_task(flow(work).run(True, deps="admin"))
    await until(lambda: said)
    await flow(work).run(False, deps="guest")
    may_end.set()
    await admins

    assert said == ["For admin", "For guest"]


async def test_a_thread_that_is_still_busy_when_its_step_waits_is_refused(fake):
    fake(writer, lambda request: "Done.")
    is_over, threads = [], []

    def late():
        while not is_over:
            time.sleep(0.01)
        writer.run_sync("Late.")

    def work():
        threads.append(threading.Thread(target=late))
        threads[0].start()
        gate()

    await flow(work).run()
    is_over.append(True)
    await asyncio.to_thread(threads[0].join)

    assert len(await runs.list()) == 1


async def test_work_that_outlives_a_waiting_step_does_not_become_a_run_of_its_own(fake):
    fake(writer, lambda request: "Done.")
    is_over, futures = threading.Event(), []

    def late():
        is_over.wait()
        writer.run_sync("Late.")

    with ThreadPoolExecutor(1) as pool:
        await flow(lambda: [futures.append(pool.submit(late)), gate()]).run()
        is_over.set()
        await asyncio.to_thread(futures[0].exception)

    assert futures[0].exception() is not None
    assert len(await runs.list()) == 1


@tool
def square(n: int) -> int:
    return n * n


def attempts(n):
    outcomes = []
    for attempt in (
        lambda: writer.run_sync("Joined."),
        lambda: square(n),
        lambda: writer.run_sync("Detached.", detach=True).metadata,
    ):
        try:
            outcomes.append(attempt())
        except TenutoError as error:
            outcomes.append("child process" in str(error))
    return outcomes


def report(results):
    results.put(attempts(1))


def in_processes(way, method):
    context = multiprocessing.get_context(method)
    if way == "pool":
        with context.Pool(1) as pool:
            return pool.map(attempts, [1, 1], chunksize=1)
    if way == "executor":
        with ProcessPoolExecutor(1, context) as pool:
            return list(pool.map(attempts, [1, 1]))
    results, found = context.SimpleQueue(), []
    for _ in range(2):
        if way == "process":
            (child := context.Process(target=report, args=[results])).start()
            child.join()
        elif pid := os.fork():
            os.waitpid(pid, 0)
        else:
            report(results)
            os._exit(0)
        found.append(results.get())
    return found


def parent(way, method):
    if method == "fork":
        as_model(MODELS["chat"]).prepare()  # Imports the client once, for all children.

    def work():
        found = in_processes(way, method)
        gate()
        return found

    run = flow(work).run_sync(budget=Budget(1, name="acme"), metadata={"tenant": "acme"})
    return run.approve_sync().output


@pytest.mark.parametrize(
    ("way", "method"),
    [("pool", "fork"), ("process", "fork"), ("os", "fork"), ("executor", "spawn")],
)
async def test_a_child_process_is_refused_unless_it_detaches(server, way, method):
    server.respond = lambda seen: "Done."

    with spawned(parent, way, method, fresh=True) as process:
        assert await process.result() == [[True, True, {"tenant": "acme"}]] * 2

    assert [seen.prompt for seen in server.requests] == ["Detached."] * 2
    assert (await budgets.list())[0].spent == server.bill


def report_for(row):
    clerk = Agent("clerk", model=MODELS["chat"], instructions=lambda ctx: ctx.deps)
    return clerk.run_sync(f"Report at {time.time()}.", deps=row["tenant"], detach=True).output


def with_rows_in_another_order():
    as_model(MODELS["chat"]).prepare()  # Imports the client once, for all children.
    rows = [{"tenant": "acme"}, {"tenant": "globex"}, {"tenant": "globex"}]

    def work():
        with multiprocessing.get_context("fork").Pool(2) as pool:
            reports = pool.map(report_for, rows)
        gate()
        return reports

    run = flow(work).run_sync()
    rows.reverse()
    return run.approve_sync().output


@pytest.mark.parametrize("tenuto_database_url", ["sqlite", "postgres"], indirect=True)
async def test_runs_that_child_processes_detach_are_found_in_any_order(server):
    server.respond = lambda seen: seen.instructions

    with spawned(with_rows_in_another_order, fresh=True) as process:
        assert await process.result() == ["globex", "globex", "acme"]

    assert len(server.requests) == 3


def with_a_shared_pool():
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        inside = flow(lambda: pool.submit(attempts, 3).result()[1]).run_sync().output
        return inside, pool.submit(squared, 3).result()


def squared(n):
    return square(n)


async def test_a_pools_process_keeps_no_run_for_the_next_caller(server):
    with spawned(with_a_shared_pool, fresh=True) as process:
        assert await process.result() == [True, 9]


def timed_out(folder, shape):
    pytest.MonkeyPatch().setattr(walker, "_WIND_DOWN_SECONDS", 0.05)
    done, leaving = Path(folder, "done"), threading.Event()

    @tool
    def slow() -> str:
        started.set()
        leaving.wait()
        done.write_text(done.read_text() + "x" if done.exists() else "x")
        return "Paid."

    async def awaiting():
        return await slow()

    async def notice_shutdown():
        """Lets the tool end once `asyncio.run` has cancelled all tasks, and they have seen it."""
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Future()
        for _ in range(100):
            await asyncio.sleep(0)
        leaving.set()

    async def main():
        task = asyncio.create_task(job.run({}, id="r"))
        await asyncio.to_thread(started.wait)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(task, 0.01)
        return asyncio.create_task(notice_shutdown())

    started = threading.Event()
    job = flow({"step": slow, "blocking": lambda: slow(), "async": awaiting}[shape])
    asyncio.run(main())
    return job.run_sync(id="r").output, done.read_text()


@pytest.mark.parametrize("shape", ["step", "blocking", "async"])
async def test_a_blocking_tool_that_outlasts_its_event_loop_is_saved(tmp_path, shape):
    with spawned(timed_out, str(tmp_path), shape) as process:
        assert await process.result() == ["Paid.", "x"]


def script():
    return writer.run_sync("Hello.").output


async def test_a_blocking_script_ends_in_silence(server):
    server.respond = lambda seen: "Hi."

    with spawned(script, fresh=True) as process:
        assert (await process.ended(), process.output) == (0, '"Hi."\n')


@tool
async def shout(text: str) -> str:
    return await asyncio.to_thread(str.upper, text)


@tool
async def shout_twice(text: str) -> str:
    return await asyncio.to_thread(lambda: loud.run_sync(text).output * 2)


loud = Workflow("loud").step(shout, lambda s: {"text": s.input})


def in_an_inner_pool(text):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: loud.run_sync(text).output).result()


@pytest.mark.parametrize(
    ("ask", "expected"),
    [
        (lambda text: writer.run_sync(text).output, ["Hi.", "Hi.", "Hi."]),
        (lambda text: asyncio.run(writer.run(text)).output, ["Hi.", "Hi.", "Hi."]),
        (lambda text: loud.run_sync(text).output, ["A", "B", "C"]),
        (lambda text: loud.run_sync(text, detach=True).output, ["A", "B", "C"]),
        (lambda text: asyncio.run(shout_twice(text)), ["AA", "BB", "CC"]),
        (in_an_inner_pool, ["A", "B", "C"]),
    ],
    ids=["model", "own_loop", "tool", "detached", "two_levels", "inner_pool"],
)
@pytest.mark.parametrize("by_to_thread", [True, False])
async def test_calls_that_fill_the_default_executor_can_still_use_it(
    server, monkeypatch, ask, expected, by_to_thread
):
    # A name, unlike an address, is looked up in that executor.
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1".replace("127.0.0.1", "localhost"))
    server.respond = lambda _: Say("Hi.")
    loop = asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(1))
    hand_out = asyncio.to_thread if by_to_thread else partial(loop.run_in_executor, None)

    async def work():
        return await asyncio.gather(*(hand_out(ask, text) for text in "abc"))

    assert (await flow(work).run()).output == expected
