import asyncio
import signal
import threading

import pytest

from tenuto import Agent, Budget, BudgetExceeded, Step, Workflow, budgets, runs, tool
from tenuto.events import CostBooked, RunEnded, TextDelta, ToolReturned
from tenuto.testing import call, say
from tests.support.forking import python
from tests.support.models import every_format
from tests.support.processes import spawned, until
from tests.support.provider_server import MODELS, Say

CHAT = MODELS["chat"]


async def collect(stream):
    async with stream as events:
        return [event async for event in events]


def text_of(events, path=None):
    return "".join(e.text for e in events if e.type == "text" and path in (None, e.path))


@every_format
async def test_a_stream_tells_the_story_and_ends_with_the_run(server, name):
    def lookup(order: int) -> str:
        return "shipped"

    first = Say("Looking.", calls=[("lookup", {"order": 7})])
    server.respond = lambda seen: first if seen.turn == 1 else "It has shipped."

    events = await collect(Agent("support", model=name, tools=[lookup]).stream("Order 7?"))

    story = list(dict.fromkeys((event.type, event.path) for event in events))
    assert story == [
        ("started", ""),
        ("text", "turn:1"),
        ("cost", "turn:1"),
        ("tool_call", "turn:1/tool:0"),
        ("tool_result", "turn:1/tool:0"),
        ("text", "turn:2"),
        ("cost", "turn:2"),
        ("end", ""),
    ]
    run = events[-1].run
    assert run.output == text_of(events, "turn:2") == "It has shipped."
    assert run.cost == sum(e.usd for e in events if isinstance(e, CostBooked)) == server.bill


async def test_a_child_is_heard_before_it_finishes_and_counted_once(server):
    child = Agent("child", model=CHAT)
    parent = Agent("parent", model=CHAT, tools=[child])

    def respond(seen):
        if not seen.tools:
            return Say(chunks=["one ", "two ", "three"], chunk_delay=0.05)
        return "Done." if seen.tool_results else Say(calls=[("child", {"task": "Count"})])

    server.respond = respond
    events = await collect(parent.stream("Go"))

    results = [(e.content, e.preliminary) for e in events if isinstance(e, ToolReturned)]
    assert results == [
        ("one ", True),
        ("one two ", True),
        ("one two three", True),
        ("one two three", False),
    ]
    assert {e.agent for e in events if isinstance(e, TextDelta)} == {"parent", "child"}
    run = events[-1].run
    assert (run.text, run.usage.calls, run.cost) == ("one two three\n\nDone.", 3, server.bill)


@pytest.mark.parametrize("how", ["leave", "cancel"])
async def test_a_reader_leaves_at_once_and_the_call_is_booked_at_its_real_price(server, how):
    child = Agent("child", model=CHAT)
    parent = Agent("parent", model=CHAT, tools=[child])
    has_left = threading.Event()

    async def respond(seen):
        if seen.tools:
            return Say(calls=[("child", {"task": "Count"})])
        await until(has_left.is_set)
        return "one two three"

    async def consume():
        async with parent.stream("Go", id="dropped", budget=Budget(1, name="team")):
            await until(lambda: len(server.requests) == 2)
            if how == "cancel":
                asyncio.current_task().cancel()
                await asyncio.Future()

    async def settled():
        return [team for team in await budgets.list() if not team.held]

    server.respond = respond
    await asyncio.wait([asyncio.create_task(consume())])
    assert (await runs.load("dropped")).status == "cancelled"
    has_left.set()

    (team,), run = await until(settled), await runs.load("dropped")
    assert (team.spent, team.estimated) == (run.cost, 0) == (server.bill, 0)
    assert (run.status, len(server.requests)) == ("cancelled", 2)


async def read_one_word():
    async with Agent("a", model=CHAT).stream("Go", id="script") as events:
        return await anext(event.text async for event in events if isinstance(event, TextDelta))


async def test_a_script_that_leaves_a_stream_and_ends_still_books_the_real_price(server):
    server.respond = lambda seen: Say("word " * 20, chunks=20, chunk_delay=0.03)
    with spawned(read_one_word) as process:
        assert await process.result() == "word "
        assert len(process.output.splitlines()) == 1
    run = await runs.load("script")
    assert (run.status, run.cost, run.estimated_cost) == ("cancelled", server.bill, 0)


READER = f"""
import asyncio, signal
from tenuto import Agent

async def main():
    async with Agent("a", model={CHAT!r}).stream("Go") as events:
        async for event in events:
            pass

signal.signal(signal.SIGINT, signal.default_int_handler)
with asyncio.Runner() as runner:
    try:
        runner.run(main())
    finally:  # The second Ctrl-C comes while the loop waits for the call.
        runner.get_loop().call_later(0.2, signal.raise_signal, signal.SIGINT)
"""


async def test_a_second_interrupt_ends_a_script_that_waits_for_an_unseen_call(server):
    server.respond = lambda seen: Say("a b c", hang=1)
    script = python("-c", READER, fresh=True)
    try:
        await until(lambda: server.requests)
        script.send_signal(signal.SIGINT)
        await until(lambda: script.poll() is not None)
    finally:
        script.kill()
    assert script.returncode == -signal.SIGINT


async def test_text_from_a_cut_attempt_is_retracted_and_both_are_booked(server):
    agent = Agent("support", model=[MODELS["anthropic"], CHAT])
    server.respond = lambda seen: "Whole." if seen.format == "chat" else Say("a b c d e f", cut=2)

    events = await collect(agent.stream("Go"))

    cut = [event.type for event in events].index("retracted")
    assert text_of(events[:cut])
    assert text_of(events[cut:]) == events[-1].run.text == "Whole."
    assert [e.estimated for e in events if isinstance(e, CostBooked)] == [True, False]


async def test_a_workflow_streams_steps_reasoning_and_waits_then_goes_on(fake):
    @tool(approval=True)
    def publish() -> str:
        return "published"

    left, right = Agent("left"), Agent("right", tools=[publish])
    flow = Workflow("flow").parallel(Step(left, "L"), Step(right, "R"))
    fake(left, say("Left.", reasoning="Hmm."))
    fake(right, call(publish), "Right.")

    before = await collect(flow.stream(id="run"))
    (wait,) = (event for event in before if event.type == "waiting")
    await before[-1].run.approve(wait.wait_id, proceed=False)
    after = await collect(flow.stream(id="run"))

    assert [(e.path, e.text) for e in before if e.type == "reasoning"] == [
        ("parallel/left/turn:1", "Hmm.")
    ]
    assert [e.path for e in before if e.type == "step_finished"] == ["parallel/left"]
    assert before[-1].status == "waiting"
    assert (after[0].type, text_of(after)) == ("resumed", "Right.")
    assert after[-1].run.output == {"left": "Left.", "right": "Right."}


async def test_a_failure_ends_the_stream_and_is_raised(server):
    events = []

    async def consume():
        async with Agent("support", model=CHAT).stream("Go", budget=0) as stream:
            async for event in stream:
                events.append(event)

    with pytest.raises(BudgetExceeded):
        await consume()
    assert isinstance(events[-1], RunEnded)
    assert (events[-1].status, server.requests) == ("failed", [])


async def test_a_step_can_stream_a_nested_agent(fake):
    writer = Agent("writer")
    fake(writer, "a few words")

    async def relay() -> str:
        return text_of(await collect(writer.stream("Write"))).upper()

    events = await collect(Workflow("flow").step(relay).stream())

    assert (text_of(events), events[-1].run.output) == ("a few words", "A FEW WORDS")


async def test_the_loop_runs_on_while_a_blocking_tool_does(fake):
    began, release = threading.Event(), threading.Event()

    def slow() -> bool:
        began.set()
        return release.wait(60)

    agent = Agent("support", tools=[slow])
    model = fake(agent, call(slow), "Done.")
    async with agent.stream("Go") as events:
        async for event in events:
            if event.type == "tool_call":
                await until(began.is_set)
                release.set()

    assert model.tool_results[0].content is True
