"""`validate=`, final tools, `first_tool` and `with_`."""

import inspect
import os
import signal
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path

import pytest
from pydantic import BaseModel

from tenuto import (
    Agent,
    ConfigError,
    Deferred,
    Delegate,
    Middleware,
    Model,
    Reask,
    RunFailed,
    ToolError,
    Workflow,
    configure,
    conversations,
    tool,
)
from tenuto.agents.agent import Changes
from tenuto.evals.fingerprint import fingerprint
from tenuto.events import PartialOutput, Retracted, TextDelta
from tenuto.messages import Request, ToolSpec
from tenuto.models.local.chat import grammar_for
from tenuto.testing import FakeModel, call
from tests.support import generic
from tests.support.clouds import cloud_model, every_route
from tests.support.processes import spawned
from tests.support.provider_server import MODELS, Reject
from tests.support.provider_server.dialects import DIALECTS


class Grade(BaseModel):
    score: int


@dataclass
class Paid:
    amount: Decimal


@dataclass
class Refunded:
    amount: Decimal


@tool(approval=True)
def confirm() -> str:
    return "confirmed"


def no_drafts(ctx, text):
    if "draft" in text:
        raise Reask("No drafts.")


async def events_of(agent, *kinds):
    async with agent.stream("Go.") as events:
        return [event async for event in events if isinstance(event, kinds)]


@pytest.mark.both_databases
async def test_a_verdict_is_reached_once_though_the_run_waits_after_it():
    seen = []

    def check(ctx, grade):
        seen.append((ctx.deps, grade.score))
        if grade.score > 10:
            raise Reask("Ten at most.")

    model = FakeModel(Grade(score=11), call("confirm"), Grade(score=9))
    agent = Agent("a", model=model, tools=[confirm], output=Grade, validate=check)
    run = await (await agent.run("Grade.", deps="acme")).approve()

    assert (run.output, seen) == (Grade(score=9), [("acme", 11), ("acme", 9)])
    assert model.requests[1].messages[-1].content.endswith("Ten at most.")
    verdicts = [node.output for node in run.tree.children if node.name == "validate"]
    assert verdicts == [{"sent_back": "Ten at most."}, {"score": 9}]


async def test_a_validator_may_call_agents_and_wait():
    judge = Agent("judge", model=(judging := FakeModel("fine")))

    async def check(ctx, text):
        return f"{text}, {(await judge.run(text)).output}, {await confirm.acall()}"

    agent = Agent("a", model=FakeModel("hello"), validate=check)
    run = await (await agent.run("Go.")).approve()
    assert (run.output, len(judging.requests)) == ("hello, fine, confirmed", 1)
    assert "refers to 'judge'" in agent.estimate().unseen[0]


async def test_a_change_in_place_is_saved_with_the_verdict():
    def clamp(ctx, grade):
        grade.score = 10

    class Ask(Middleware):
        async def run(self, ctx, prompt, proceed):
            answer = await proceed(prompt)
            await confirm.acall()
            return answer

    model = FakeModel(Grade(score=11))
    agent = Agent("a", model=model, output=Grade, validate=clamp, middleware=[Ask()])
    assert (await (await agent.run("Go.")).approve()).output == Grade(score=10)


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (lambda ctx, text: 1 / 0, "ZeroDivisionError"),
        (lambda ctx, text: False, "Raise Reask"),
        (lambda ctx, text: 5, "not of its declared type"),
    ],
)
async def test_a_validator_that_fails_is_retried_without_a_new_reply(broken, message):
    agent = Agent("a", model=FakeModel("hello"), validate=broken)
    with pytest.raises(RunFailed, match=message) as failed:
        await agent.run("Go.")
    run = await (await agent.with_(validate=no_drafts).load(failed.value.run.id)).retry()
    assert (run.output, run.usage.calls) == ("hello", 1)


@pytest.mark.parametrize("limit", [{"max_reasks": 1}, {"max_steps": 2}])
async def test_each_retry_after_too_many_rejections_gives_one_more_try(limit):
    model = FakeModel("draft 1", "draft 2", "draft 3", "done")
    with pytest.raises(RunFailed, match=f"{next(iter(limit))}.*No drafts") as failed:
        await Agent("a", model=model, validate=no_drafts, **limit).run("Go.")
    with pytest.raises(RunFailed):
        await failed.value.run.retry()
    assert len(model.requests) == 3
    assert (await failed.value.run.retry()).output == "done"


def logging_agent(log, *replies):
    def check(ctx, text):
        with Path(log).open("a") as file:
            file.write(f"{text}\n")
        no_drafts(ctx, text)

    return Agent("a", model=FakeModel(*replies), validate=check)


async def die_after_a_rejection(log):
    await logging_agent(log, "draft", lambda _: os.kill(os.getpid(), signal.SIGKILL)).run(
        "Go.", id="r"
    )


async def test_a_verdict_outlasts_a_crash(tmp_path):
    configure(lease_seconds=1)
    log = tmp_path / "log"
    with spawned(die_after_a_rejection, str(log), lease_seconds=1) as process:
        await process.ended()
    assert (await logging_agent(log, "done").run(id="r")).output == "done"
    assert log.read_text() == "draft\ndone\n"


async def test_a_stream_takes_back_an_answer_that_is_rejected_or_replaced():
    def check(ctx, text):
        no_drafts(ctx, text)
        return text.upper()

    agent = Agent("a", model=FakeModel("draft", "done"), validate=check)
    shown = [getattr(e, "text", e.path) for e in await events_of(agent, TextDelta, Retracted)]
    assert shown == ["draft", "turn:1", "done", "turn:2", "DONE"]

    typed = agent.with_(
        model=FakeModel(Grade(score=11)), output=Grade, validate=lambda *_: Grade(score=10)
    )
    values = [event.value for event in await events_of(typed, PartialOutput)]
    assert values[-3:] == [{"score": 11}, None, {"score": 10}]


@tool(final=True)
def refund(amount: Decimal) -> Refunded:
    if amount < 0:
        raise ToolError("No such amount.")
    return Refunded(amount)


@pytest.mark.both_databases
async def test_a_final_tools_result_keeps_its_type_across_a_wait():
    calls = [call("refund", amount="-1"), call("refund", amount="1.10"), call("refund", amount="2")]
    model = FakeModel(calls[0], [*calls, call("confirm")])
    agent = Agent("a", model=model, tools=[refund, confirm], output=Paid | Refunded)
    run = await (await agent.run("Go.")).approve()

    assert run.output == (await agent.load(run.id)).output == Refunded(Decimal("1.10"))
    assert run.usage.calls == 2


async def test_a_final_tools_result_is_streamed_and_is_in_the_conversation():
    quote = tool(name="quote", final=True)(lambda: "Ten dollars.")
    agent = Agent("a", model=FakeModel(lambda _: call("quote")), tools=[quote])
    assert [event.text for event in await events_of(agent, TextDelta)] == ["Ten dollars."]

    await agent.run("How much?", conversation="c")
    assert (await conversations.messages("c"))[-1].text == "Ten dollars."


async def test_a_denied_final_tool_is_no_answer():
    pay = tool(name="pay", final=True, approval=True)(lambda: "Paid.")
    run = await Agent("a", model=FakeModel(call("pay"), "I may not."), tools=[pay]).run("Go.")
    assert (await run.deny()).output == "I may not."


async def test_a_final_result_of_the_wrong_type_fails_the_run_and_is_not_made_again():
    agent = Agent("a", model=FakeModel(call("refund", amount="1")), tools=[refund], output=Grade)
    with pytest.raises(RunFailed, match="not of its agent's output type") as failed:
        await agent.run("Go.")
    run = await (await agent.with_(output=Refunded).load(failed.value.run.id)).retry()
    assert (run.output, len(run.tool_calls)) == (Refunded(Decimal(1)), 1)


async def test_a_final_result_can_be_sent_back():
    said = []

    @tool(final=True)
    def send(text: str) -> str:
        said.append(text)
        return text

    model = FakeModel(*(call("send", text=text) for text in ("draft 1", "draft 2", "done")))
    with pytest.raises(RunFailed, match="max_reasks") as failed:
        await Agent("a", model=model, tools=[send], validate=no_drafts, max_reasks=1).run("Go.")
    assert (await failed.value.run.retry()).output == "done"
    assert said == ["draft 1", "draft 2", "done"]
    assert model.requests[1].messages[-1].text.endswith("No drafts.")


async def test_the_answer_is_what_middleware_makes_of_a_final_result():
    class Cap(Middleware):
        async def tool(self, ctx, call, proceed):
            return await proceed(call) | {"amount": "5"}

    model = FakeModel(call("refund", amount="9"))
    agent = Agent("a", model=model, tools=[refund], output=Refunded, middleware=[Cap()])
    assert (await agent.run("Go.")).output == Refunded(Decimal(5))


async def test_a_sub_agents_answer_can_be_final():
    grader = Agent("grader", model=FakeModel(Grade(score=7)), output=Grade)
    model = FakeModel(call("grader", task="Grade it."))
    agent = Agent("a", model=model, tools=[Delegate(grader, final=True)], output=Grade)
    assert (await Workflow("w").step(agent).run("Go.")).output == Grade(score=7)


def search(query: str) -> str:
    """Search the web."""
    return "found"


def shout(text: str) -> str:
    """A tool with a long description, which a provider may leave out while another is forced."""
    return text.upper()


def obeys(seen):
    said = generic.respond(seen)
    said.calls = [each for each in said.calls if each[0] == "search"]
    return said if said.calls else generic.respond(replace(seen, tools_allowed=False))


def choice_in(seen):
    return str(seen.body.get("tool_choice") or seen.body.get("toolConfig"))


@pytest.mark.parametrize("output", [str, Grade])
@pytest.mark.parametrize("name", MODELS.values())
async def test_the_first_tool_is_forced_once_and_every_bill_is_within_its_hold(
    name, output, server
):
    server.respond = obeys
    tools = [search, tool(description="long " * 2000)(shout)]
    agent = Agent("a", model=name, tools=tools, first_tool=search, output=output)
    run = await agent.run("Go.")

    first, second = server.requests
    assert "search" in choice_in(first) or first.tools == ["search"]
    assert ("search" in choice_in(second), len(second.tools)) == (False, 2)
    assert not any(node.over_hold for node in run.tree.children)
    assert agent.estimate().usd >= server.bill


@every_route
async def test_the_first_tool_is_forced_on_every_cloud(route, server, clouds):
    server.respond = obeys
    agent = Agent("a", model=cloud_model(route), tools=[search, shout], first_tool=search)
    run = await agent.run("Go.")

    first = server.requests[0]
    forced = first.body.get("toolConfig", {}).get("toolChoice") or choice_in(first)
    assert "search" in str(forced) or first.tools == ["search"]
    assert not any(node.over_hold for node in run.tree.children)


@pytest.mark.parametrize("output", [str, Grade])
@pytest.mark.parametrize("name", [*DIALECTS.values(), "ollama:qwen3"])
async def test_the_first_tool_needs_no_retry_on_other_providers(name, output, server):
    server.respond = obeys
    model = Model(name, retries=0)
    agent = Agent("a", model=model, tools=[search, shout], first_tool=search, output=output)
    assert [use.name for use in (await agent.run("Go.")).tool_calls] == ["search"]


async def test_claude_is_only_told_while_it_thinks(server):
    server.respond = obeys
    model = Model(MODELS["anthropic"], options={"thinking": "low"}, retries=0)
    await Agent("a", model=model, tools=[search, shout], first_tool="search").run("Go.")

    first, second = server.requests
    assert ("search" in choice_in(first), first.body["thinking"]["type"]) == (False, "enabled")
    assert first.instructions == second.instructions
    assert "call search first" in first.instructions


async def test_a_server_that_refuses_to_force_a_tool_is_asked_again_without(server, monkeypatch):
    def respond(seen):
        is_forced = "search" in choice_in(seen)
        return Reject(400, message="tool_choice is not supported") if is_forced else obeys(seen)

    server.respond = respond
    agent = Agent("a", model=Model(MODELS["chat"]), tools=[search, shout], first_tool=search)
    assert [use.name for use in (await agent.run("Go.")).tool_calls] == ["search"]


async def test_a_reply_that_skips_the_first_tool_is_sent_back():
    model = FakeModel("I know.", call("shout", text="x"), call("search", query="x"), "Found.")
    run = await Agent("a", model=model, tools=[search, shout], first_tool=search).run("Go.")
    assert (run.output, [use.name for use in run.tool_calls]) == ("Found.", ["search"])
    assert [request.required_tool for request in model.requests] == [*["search"] * 3, None]


def test_a_local_models_grammar_allows_only_the_first_tool():
    tools = tuple(ToolSpec(name, "", {"type": "object"}) for name in ("search", "shout"))
    start = grammar_for(Request((), tools=tools, required_tool="shout")).splitlines()[0]
    assert ("shout" in start, "|" in start) == (True, False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [shout], "first_tool": search}, "not among its tools"),
        ({"tools": [Deferred(search)], "first_tool": search}, "Deferred"),
        ({"tools": [search], "first_tool": search, "max_steps": 1}, "max_steps=1"),
        ({"first_tool": 5}, "one of its tools"),
        ({"validate": lambda output: None}, r"function of \(ctx, output\)"),
    ],
)
def test_mistakes_show_where_the_agent_is_defined(options, message):
    with pytest.raises(ConfigError, match=message):
        Agent("a", **options)


async def test_with_gives_a_changed_copy_of_the_same_class():
    class Greeter(Agent):
        def __init__(self):
            super().__init__("greeter", model=FakeModel("hi"), tools=iter([search]), max_steps=3)

    original = Greeter()
    copy = original.with_(name="loud", model=FakeModel("HI"))

    assert (type(copy), copy.max_steps, list(copy.parts())) == (Greeter, 3, ["search"])
    assert [(await each.run("?")).output for each in (original, copy)] == ["hi", "HI"]
    assert fingerprint(original) == fingerprint(original.with_(hooks=[print]))
    assert fingerprint(original) != fingerprint(original.with_(validate=no_drafts))
    with pytest.raises(TypeError, match="modle"):
        original.with_(modle="x")


def test_with_has_a_type_for_every_argument():
    typed = {*Changes.__annotations__, "input", "output", "deps", "deps_type"}
    assert typed == set(inspect.signature(Agent).parameters)
