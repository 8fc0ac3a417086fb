"""What middleware withholds is in no stream, run's text or history."""

from contextlib import suppress

import pytest

from tenuto import Agent, Middleware, RunFailed, ToolError, conversations, runs, tool
from tenuto.messages import Reasoning, Reply, Text, ToolCall, ToolResult
from tenuto.testing import FakeModel, call

BAD = "SSN 123-45-6789"


def saying(text, *calls):
    return Reply((Reasoning(f"I think: {text}"), Text(text), *calls))


def look() -> str:
    return "Found."


async def watched(agent):
    """The run as it was saved, and all that its events carried."""
    events = []
    with suppress(RunFailed):
        async with agent.stream("Go", conversation="ana") as stream:
            async for event in stream:
                events.append(event)
    return await runs.load(events[-1].run.id), repr(events[:-1])


def guard(point, verdict, *, streams=False):
    async def method(self, ctx, value, proceed):
        return verdict(await proceed(value))

    return type("Guard", (Middleware,), {point: method, "streams": streams})()


def raising(error):
    def verdict(_):
        raise error

    return verdict


def delegating(layer, child=None):
    child = child or Agent("clerk", model=FakeModel(saying(BAD)))
    model = FakeModel(call("clerk", task="Look"), "Fine.")
    return Agent("support", model=model, tools=[child], middleware=[layer])


@pytest.mark.parametrize(
    ("verdict", "text"),
    [
        (lambda _: "Withheld.", "Fine."),
        (raising(ToolError("No.")), "Fine."),
        (raising(OSError), ""),
    ],
    ids=["replaced", "refused", "failed"],
)
async def test_a_sub_agents_result_that_tool_middleware_withholds(verdict, text):
    run, events = await watched(delegating(guard("tool", verdict)))
    assert (run.text, run.reasoning) == (text, "")
    assert BAD not in f"{events} {await conversations.messages('ana')}"


@pytest.mark.parametrize("streams", [False, True])
async def test_a_sub_agents_result_that_tool_middleware_passes_is_shown(streams):
    run, events = await watched(delegating(guard("tool", lambda said: said, streams=streams)))
    assert run.text == f"{BAD}\n\nFine."
    assert ("preliminary=True" in events) == streams


async def test_a_waiting_sub_agents_text_is_held_back_until_tool_middleware_has_seen_its_result():
    model = FakeModel(saying(BAD, ToolCall("look")), "Looked.")
    child = Agent("clerk", model=model, tools=[tool(approval=True)(look)])
    agent = delegating(guard("tool", lambda _: "Withheld."), child)
    run, events = await watched(agent)
    assert (run.status, run.text, BAD in events) == ("waiting", "", False)
    assert (await (await agent.load(run.id)).approve()).text == "Fine."


@pytest.mark.parametrize("verdict", [lambda _: "Withheld.", raising(OSError)])
async def test_what_was_said_beside_a_tool_call_goes_with_the_answer(verdict):
    model = FakeModel(saying(BAD, ToolCall("look")), saying(BAD))
    agent = Agent("support", model=model, tools=[look], middleware=[guard("run", verdict)])
    run, events = await watched(agent)
    later = FakeModel("Hello.")
    await Agent("support", model=later, tools=[look]).run("And now?", conversation="ana")

    history = await conversations.messages("ana")
    assert BAD not in f"{run.text} {run.reasoning} {events} {history} {later.requests}"
    assert history[2] == ToolResult(history[1].tool_calls[0].id, "look", "Found.")


async def test_an_answer_that_run_middleware_passes_keeps_its_history_whole():
    model = FakeModel(saying("Looking.", ToolCall("look")), "Fine.")
    layer = guard("run", lambda said: said)
    await watched(Agent("support", model=model, tools=[look], middleware=[layer]))
    assert (await conversations.messages("ana"))[1].text == "Looking."


@pytest.mark.parametrize("streams", [False, True])
async def test_an_agent_that_model_middleware_consults_is_heard_by_it_alone(streams):
    screen, verdicts = Agent("screen", model=FakeModel(saying(BAD))), []

    class Screen(Middleware):
        async def model(self, ctx, request, proceed):
            reply = await proceed(request)
            verdicts.append((await screen.run(reply.text)).text)
            return reply

    Screen.streams = streams
    run, events = await watched(Agent("support", model=FakeModel("Fine."), middleware=[Screen()]))
    assert (run.text, run.reasoning, verdicts) == ("Fine.", "", [BAD])
    assert ("Fine." in events, BAD in events) == (True, False)
