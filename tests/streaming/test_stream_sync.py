import gc
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tenuto import Agent, RunFailed, TenutoError, Workflow, runs, tool
from tenuto.execution.concurrency.blocking import block_on
from tenuto.testing import call, fail, say
from tests.support.forking import python
from tests.support.processes import until
from tests.support.provider_server import MODELS, Say

CHAT = MODELS["chat"]


def words_of(agent, **options):
    """What a Django view gives to a `StreamingHttpResponse`."""
    with agent.stream_sync("Go", **options) as events:
        for event in events:
            if event.type == "text":
                yield event.text


async def is_cancelled(run_id):
    return (await runs.load(run_id)).status == "cancelled"


def in_new_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def test_a_workflow_streams_and_ends_with_its_run(fake):
    fake("writer", "one two")
    with Workflow("flow").step(Agent("writer")).stream_sync("Go") as events:
        seen = list(events)
    assert [event.type for event in seen] == [
        *("started", "step_started", "text", "text", "cost", "step_finished", "end")
    ]
    assert seen[-1].run.output == "one two"


def test_a_failed_run_gives_its_end_and_then_raises(fake):
    fake("a", fail("No.", retryable=False))
    seen = []
    with pytest.raises(RunFailed, match="No"), Agent("a").stream_sync("Go") as events:
        seen.extend(events)
    assert seen[-1].status == "failed"


def test_reading_after_the_block_says_what_to_do(fake):
    fake("a", "one two")
    with Agent("a").stream_sync("Go") as events:
        pass
    with pytest.raises(TenutoError, match="inside the generator"):
        next(events)


def test_each_piece_of_a_response_may_be_read_by_another_thread(fake):
    fake("a", "one two three")
    body = words_of(Agent("a"))
    assert list(iter(lambda: in_new_thread(next, body, None), None)) == ["one ", "two ", "three"]


@pytest.mark.parametrize("how", ["closed", "collected on the loop"])
async def test_a_dropped_response_cancels_the_run(fake, how):
    is_free = threading.Event()

    def work() -> bool:
        return is_free.wait(60)

    async def drop():
        bodies.clear()
        gc.collect()

    fake("a", say("Wait.", call(work)))
    bodies = [words_of(Agent("a", tools=[work]), id="dropped")]
    try:
        assert in_new_thread(next, bodies[0]) == "Wait."
        in_new_thread(bodies[0].close) if how == "closed" else block_on(drop())
        await until(lambda: is_cancelled("dropped"))
    finally:
        is_free.set()


@pytest.mark.parametrize("where", ["tool", "thread", "pool"])
async def test_inside_a_blocking_tool_it_joins_the_run_and_is_not_repeated(fake, where):
    heard = []

    def listen():
        heard.append(list(words_of(Agent("child"))))

    @tool(approval=True)
    def publish() -> str:
        return "published"

    def consult() -> str:
        if where == "thread":
            (thread := threading.Thread(target=listen)).start()
            thread.join()
        else:
            listen() if where == "tool" else in_new_thread(listen)
        return publish()

    child = fake("child", "one two")
    run = await Workflow("flow").step(consult).run()
    run = await run.approve()

    assert (run.output, run.usage.calls, len(child.requests)) == ("published", 1, 1)
    assert heard == [["one ", "two"], []]


SCRIPT = f"""
import signal, sys
from tenuto import Agent

signal.signal(signal.SIGINT, signal.default_int_handler)
with Agent("a", model={CHAT!r}).stream_sync("Go", id="script") as events:
    for event in events:
        if event.type == "text" and sys.argv[1] == "break":
            break
"""


@pytest.mark.parametrize("how", ["break", "interrupt"])
async def test_a_script_that_stops_reading_cancels_the_run_and_books_the_real_price(server, how):
    may_answer = threading.Event()

    async def respond(seen):
        await until(may_answer.is_set)
        return Say("word " * 20, chunks=20, chunk_delay=0.03)

    server.respond = respond
    script = python("-c", SCRIPT, how, fresh=True)
    try:
        await until(lambda: server.requests)
        if how == "interrupt":
            script.send_signal(signal.SIGINT)
            await until(lambda: is_cancelled("script"))
        may_answer.set()
        await until(lambda: script.poll() is not None)
    finally:
        script.kill()
    run = await runs.load("script")
    assert (run.status, run.cost, run.estimated_cost) == ("cancelled", server.bill, 0)
    assert script.returncode == (0 if how == "break" else -signal.SIGINT)
