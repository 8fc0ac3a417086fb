"""The loop: prompts, answers, re-asks and limits."""

import uuid
from decimal import Decimal
from typing import Literal

import pytest
from pydantic import BaseModel, Field, field_validator

from tenuto import Agent, Attachment, ConfigError, Context, InputError, RunFailed, Workflow, runs
from tenuto.messages import MAX_MESSAGE_BYTES, Reply, Text
from tenuto.testing import call, fail
from tests.support.hub import CHAT_MODEL, skip_without
from tests.support.models import every_format
from tests.support.provider_server import MODELS, Say


class Grade(BaseModel):
    score: int = Field(ge=1, le=10)


def lookup(order: int) -> str:
    """Fetch an order."""
    return f"Order {order} has shipped."


@every_format
async def test_a_tool_then_a_typed_answer_on_each_provider(server, name):
    server.respond = lambda seen: (
        Say(calls=[("lookup", {"order": 7})]) if seen.turn == 1 else Say(output={"score": 9})
    )
    agent = Agent("grader", instructions="Be fair.", model=name, tools=[lookup], output=Grade)
    run = await agent.run("Order 7?")
    assert run.output == Grade(score=9)
    assert run.cost == server.bill > 0
    last = server.requests[-1]
    assert (last.instructions, last.prompt) == ("Be fair.", "Order 7?")
    assert last.max_tokens == (16_384 if "gemini" in name else 4096)  # That one reasons.
    assert "Order 7 has shipped." in last.tool_results[0].content


@every_format
async def test_images_and_documents_reach_the_model(server, name):
    files = [("image/png", b"\x89PNG\xff\xfe"), ("application/pdf", b"%PDF /Page")]
    attachments = [Attachment(data, kind) for kind, data in files]
    run = await Agent("reader", model=name).run(["Compare these.", *attachments])
    assert server.requests[0].messages[0].files == files
    assert not run.tree.over_hold


async def test_caching_is_asked_for_only_where_the_prefix_will_be_sent_again(server):
    for tools in [], [lookup]:
        await Agent("a", instructions="Help.", model=MODELS["anthropic"], tools=tools).run("Hi")
    assert ["cache_control" in str(seen.body) for seen in server.requests] == [False, True]


async def test_instructions_can_be_a_function_of_the_deps(fake):
    def instructions(ctx: Context[str]) -> str:
        return f"You serve {ctx.deps}."

    model = fake("clerk", "Hello.")
    await Agent("clerk", instructions=instructions).run("Hi", deps="Ana")
    assert model.requests[0].instructions == "You serve Ana."


@pytest.mark.parametrize(
    ("output", "answer"),
    [
        (int, 3),
        (bool, False),
        (Decimal, Decimal("0.10")),
        (list[Grade], [Grade(score=1)]),
        (list[str], []),
        (Literal["a", "b"], "b"),
        (Grade | None, None),
        (dict[str, int], {"a": 1}),
    ],
)
async def test_any_type_can_be_the_output(fake, output, answer):
    agent = Agent("typed", output=output)
    fake(agent, answer)
    run = await agent.run("Go")
    assert run.output == answer == (await agent.load(run.id)).output


class Converted(BaseModel):
    percent: float
    tags: list[str]
    total: int = Field(serialization_alias="Total")
    scratch: str = Field(exclude=True)

    @field_validator("percent")
    @classmethod
    def from_fraction(cls, value):
        return value * 100

    @field_validator("tags", mode="before")
    @classmethod
    def split(cls, value):
        return value.split(",")


async def test_validators_and_aliases_apply_to_an_answer_once(fake):
    agent = Agent("typed", output=Converted)
    said = {"percent": 0.5, "tags": "a,b", "total": 3, "scratch": "1 + 2"}
    fake(agent, said)
    run = await agent.run("Go")
    assert run.output == Converted(**said) == (await agent.load(run.id)).output


async def test_a_generated_default_is_the_same_on_every_read(fake):
    class Ticket(BaseModel):
        id: uuid.UUID = Field(default_factory=uuid.uuid4)

    agent = Agent("typed", output=Ticket)
    fake(agent, {})
    run = await agent.run("Go")
    assert run.output == (await agent.load(run.id)).output


@pytest.mark.parametrize(
    ("bad", "told"),
    [({"score": 11}, "less than or equal to 10"), ("Nine, I think.", "not JSON"), ("", "empty")],
)
async def test_an_unusable_answer_is_sent_back(fake, bad, told):
    model = fake("grader", bad, '```json\n{"score": 10}\n```')
    run = await Agent("grader", output=Grade).run("Grade it.")
    assert run.output.score == 10
    assert told in str(model.requests[1].messages[-1])


@pytest.mark.parametrize(("limits", "calls"), [({}, 3), ({"max_steps": 2}, 2)])
async def test_reasks_are_bounded_and_retry_asks_afresh(fake, limits, calls):
    model = fake("grader", *[{"score": 11}] * calls, {"score": 5})
    with pytest.raises(RunFailed, match="without a usable answer") as failed:
        await Agent("grader", output=Grade, **limits).run("Grade it.")
    assert len(model.requests) == calls
    assert (await failed.value.run.retry()).output.score == 5
    assert len(model.requests) == calls + 1


async def test_the_tenth_step_forbids_tools_so_that_the_agent_answers(fake):
    fake("looper", lambda request: call(lookup, order=1) if request.allow_tools else "So far.")
    run = await Agent("looper", tools=[lookup]).run("Go")
    assert (run.output, run.usage.calls, run.limits_reached) == ("So far.", 10, {"": "max_steps"})


async def test_a_tool_called_on_the_last_step_is_not_run(fake):
    fake("looper", lambda request: call(lookup, order=1))
    with pytest.raises(RunFailed, match="max_steps=2") as failed:
        await Agent("looper", tools=[lookup], max_steps=2).run("Go")
    assert len(failed.value.run.tool_calls) == 1


async def test_text_that_was_cut_off_is_kept_and_flagged(fake):
    fake("writer", Reply((Text("Once upon"),), finish="length"))
    run = await Agent("writer").run("Go")
    assert (run.output, run.limits_reached) == ("Once upon", {"": "max_tokens"})


async def test_a_tool_call_that_was_cut_off_is_not_run(fake):
    fake("clerk", Reply((call(lookup, order=1),), finish="length"), "Sorry.")
    assert (await Agent("clerk", tools=[lookup]).run("Go")).tool_calls == []


async def test_a_filtered_reply_fails_the_run_and_is_not_replayed(fake):
    fake("writer", Reply((), finish="filtered"), "Fine.")
    with pytest.raises(RunFailed, match="content filter") as failed:
        await Agent("writer").run("Go")
    assert (await failed.value.run.retry()).output == "Fine."


async def test_a_prompt_that_got_no_answer_can_be_mended_before_a_retry(fake):
    writer = Agent("writer")
    model = fake(writer, fail("Too long.", retryable=False), "Fine.")
    with pytest.raises(RunFailed):
        await Workflow("flow").step(writer, "Old.").run(id="r")
    await (await Workflow("flow").step(writer, "New.").load("r")).retry()
    assert model.prompts == ["Old.", "New."]


async def test_an_invented_call_from_an_agent_without_tools_counts_as_a_reask(fake):
    model = fake("writer", lambda request: call("search"))
    with pytest.raises(RunFailed, match="max_reasks=2"):
        await Agent("writer").run("Go")
    assert len(model.requests) == 3


def untyped(order):
    return order


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tools": [untyped]}, "'order' of untyped needs a type"),
        ({"tools": [lookup, lookup]}, "two tools named 'lookup'"),
        ({"tools": ["lookup"]}, "must be a function"),
        ({"tools": lookup}, r"must be a list, as in tools=\[search\]"),
        ({"budget": -1}, "number of dollars"),
        ({"budget": float("nan")}, "number of dollars"),
        ({"max_steps": 0}, "max_steps must be a whole number"),
        ({"timeout": 0}, "above 0"),
        ({"output": type("Opaque", (), {})}, "a type that Pydantic can read"),
        ({"deps": object()}, "Pass the object to run"),
    ],
)
def test_a_mistake_shows_where_the_agent_is_defined(arguments, message):
    with pytest.raises(ConfigError, match=message):
        Agent("clerk", **arguments)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (None, "set TENUTO_MODEL"),
        ("my-finetune", r"price=Price\("),
        ("openai:my-finetune", r"price=Price\("),
        (MODELS["anthropic"], "ANTHROPIC_API_KEY"),
        ([MODELS["chat"], "openai:my-finetune"], "No price"),
    ],
)
async def test_a_bad_model_anywhere_in_the_tree_is_refused_before_any_call(
    server, monkeypatch, model, message
):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    parent = Agent("parent", model=MODELS["chat"], tools=[Agent("child", model=model)])
    with pytest.raises(ConfigError, match=message):
        await parent.run("Go")
    assert server.requests == await runs.list() == []


async def test_bad_input_to_a_run_is_refused_before_it_is_saved(fake):
    agent = Agent("clerk")
    with pytest.raises(InputError, match="needs an input"):
        await agent.run()
    with pytest.raises(InputError, match="limit is 32,000,000"):
        await agent.run("x" * MAX_MESSAGE_BYTES)
    with pytest.raises(InputError, match="no option 'buget'"):
        await agent.run("Go", buget=1)
    with pytest.raises(InputError, match="score: Input should be less"):
        await Agent("typed", input=Grade).run({"score": 11})
    assert await runs.list() == []


@pytest.mark.allow_model_requests
async def test_a_real_local_model_gives_a_typed_answer():
    skip_without(CHAT_MODEL)

    model = "local:HuggingFaceTB/SmolLM2-135M-Instruct"
    agent = Agent("sorter", model=model, output=Literal["billing", "technical"], max_tokens=32)
    run = await agent.run("I was charged twice.")
    assert run.output in ("billing", "technical")
    assert run.usage.output_tokens > run.cost == 0
