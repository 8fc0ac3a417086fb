"""OpenRouter, Groq, Mistral, DeepSeek and xAI: what each is sent, and what is held and booked."""

from datetime import UTC, datetime

import pytest
from pydantic import BaseModel

from tenuto import Agent, Attachment, BudgetExceeded, ConfigError, Model, Price
from tenuto.messages import Prompt, ToolResult
from tenuto.models import catalog
from tenuto.pricing.limits import to_usd
from tests.support.models import HELLO, LOOKUP, ask, failure_of, streamed_or_not, total
from tests.support.provider_server import DIALECTS, Reject, Say

pytestmark = pytest.mark.sqlite_only
every_dialect = pytest.mark.parametrize("name", DIALECTS.values(), ids=DIALECTS)


class Weight(BaseModel):
    kilos: int


def weigh(parcel: str) -> int:
    """Weigh a parcel."""
    return 3


@every_dialect
@streamed_or_not
async def test_a_reply_is_booked_as_billed_and_its_reasoning_goes_back(server, name, on_delta):
    server.respond = lambda seen: Say(
        "Looking.", calls=[("lookup", {"id": 1})], reasoning="Which order?", cached_tokens=20
    )
    model = Model(name, options={"seed": 7})
    first = await model.send(ask(tools=(LOOKUP,), max_tokens=99), on_delta)
    [call] = first.reply.tool_calls
    history = HELLO, first.reply, ToolResult(call.id, call.name, "Sent."), Prompt(("And?",))
    second = await model.send(ask(*history, tools=(LOOKUP,)), on_delta)

    asked, followed = server.requests
    assert (first.reply.text, first.reply.reasoning) == ("Looking.", "Which order?")
    assert (asked.max_tokens, total(first, second)) == (99, server.bill)
    assert asked.headers["authorization"] == f"Bearer dummy-{asked.dialect}-key"
    assert str(followed.body["messages"][1]).count("Which order?") == 1
    assert followed.messages[1].text == "Looking."
    assert len(followed.messages[1].signatures) == (asked.dialect == "openrouter")


@every_dialect
async def test_an_agent_uses_a_tool_and_gives_a_typed_answer(server, name):
    server.respond = lambda seen: (
        Say(output={"kilos": 3}) if seen.tool_results else Say(calls=[("weigh", {"parcel": "a"})])
    )
    run = await Agent("scales", model=name, tools=[weigh], output=Weight, max_steps=2).run("a?")
    assert (run.output, run.cost) == (Weight(kilos=3), server.bill)


@every_dialect
@streamed_or_not
async def test_an_error_is_one_request_and_costs_nothing(server, name, on_delta):
    server.respond = lambda seen: Reject(500)
    failure = await failure_of(Model(name).send(ask(), on_delta))
    assert (failure.outcome, len(server.requests)) == ("rejected", 1)


@every_dialect
def test_a_missing_key_is_named(monkeypatch, name):
    variable = f"{name.partition(':')[0].upper()}_API_KEY"
    monkeypatch.delenv(variable, raising=False)
    with pytest.raises(ConfigError, match=variable):
        Model(name).prepare()


@pytest.mark.parametrize(
    ("name", "thinking", "sent"),
    [
        ("groq:openai/gpt-oss-120b", "low", "low"),
        ("groq:qwen/qwen3-32b", "high", None),
        ("groq:qwen/qwen3-32b", False, "none"),
        ("mistral:mistral-small-2603", "low", "high"),
        ("mistral:magistral-small-2509", "low", None),
        ("xai:grok-4.3", "low", "low"),
        ("xai:grok-code-fast-1", "low", None),
    ],
)
async def test_thinking_is_asked_for_in_a_form_that_the_model_takes(server, name, thinking, sent):
    await Model(name, price=Price(input=1, output=1), options={"thinking": thinking}).send(ask())
    assert server.requests[0].body.get("reasoning_effort") == sent


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("openrouter:anthropic/claude-haiku-4.5:online", "search"),
        ("openrouter:openrouter/auto", "choice of model"),
        ("openrouter:@preset/mine", "choice of model"),
        ("openrouter:perplexity/sonar", "per_request"),
        ("groq:groq/compound", "paid tools"),
        ("xai:grok-4.20-multi-agent-0309", "several agents"),
        ("xai:grok-unlisted", "context_window"),
    ],
)
async def test_a_model_with_no_bound_is_refused_even_with_a_price(server, name, reason):
    with pytest.raises(ConfigError, match=reason):
        await Agent("a", model=Model(name, price=Price(input=1, output=1))).run("Hi.")
    assert not server.requests


async def test_xai_is_held_for_reasoning_beyond_the_cap(server):
    server.respond = lambda seen: Say("Four.", hidden_reasoning=200_000)
    agent = Agent("a", model=DIALECTS["xai"], max_tokens=10)
    with pytest.raises(BudgetExceeded):
        await agent.run("Two and two?", budget="0.05")
    run = await agent.run("Two and two?", budget=1)

    assert (len(server.requests), run.output) == (1, "Four.")
    assert 0.3 < server.bill == run.cost <= to_usd(run.tree.children[0].node.hold)


async def test_xais_own_prompt_is_inside_the_bound(server):
    model = Model(DIALECTS["xai"])
    assert 190 < (await model.send(ask())).reply.usage.input_tokens <= model.bound(ask())


async def test_a_smaller_context_window_does_not_lower_the_hold_for_grok():
    for name in (DIALECTS["xai"], "openrouter:x-ai/grok-4.3"):
        assert to_usd(Model(name, context_window=1000).worst_case(10, 10)) > 0.3


async def test_openrouter_is_kept_to_the_price_that_is_held(server):
    listed = await Model(DIALECTS["openrouter"]).send(ask())
    halved = await Model(DIALECTS["openrouter"], price=Price(input=0.5, output=3)).send(ask())

    body = server.requests[0].body
    assert body["provider"]["max_price"] == {"prompt": 1, "completion": 5, "request": 0}
    assert {"id": "web", "enabled": False} in body["plugins"]
    assert (halved.cost * 2, total(listed, halved)) == (listed.cost, server.bill)


async def test_openrouter_may_bill_a_request_that_timed_out(server):
    server.respond = lambda seen: Reject(408)
    assert (await failure_of(Model(DIALECTS["openrouter"]).send(ask()))).outcome == "unknown"


@pytest.mark.parametrize(
    ("began", "ended", "factor"), [(12, 12, 1), (2, 2, 2), (0, 1, 2), (3, 4, 2)]
)
async def test_deepseek_is_held_at_its_peak_rate_and_booked_by_the_hour(
    server, monkeypatch, began, ended, factor
):
    hours = [began]
    monkeypatch.setattr(catalog, "now", lambda: datetime.now(UTC).replace(hour=hours[-1]))
    server.respond = lambda seen: hours.append(ended) or Say("Hi", input_tokens=9, output_tokens=9)
    model = Model(DIALECTS["deepseek"])

    assert model.worst_case(9, 9) == 2 * 9 * 750
    assert (await model.send(ask())).cost == factor * 9 * 750


async def test_mistral_gets_a_pdf_in_its_own_form(server):
    await Model(DIALECTS["mistral"]).send(ask(Prompt((Attachment(b"%PDF", "application/pdf"),))))
    [seen] = server.requests
    assert seen.body["messages"][0]["content"][0]["type"] == "document_url"
    assert seen.messages[0].files == [("application/pdf", b"%PDF")]
