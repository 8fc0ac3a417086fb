"""Holds and costs where a name, a file or an option hides what a call will be billed for."""

from decimal import Decimal
from io import BytesIO

import pytest
from pypdf import PdfWriter

from tenuto import Agent, Attachment, BudgetExceeded, ConfigError, Model, Price
from tenuto.messages import Prompt
from tenuto.pricing import to_usd
from tests.support.models import ask, streamed_or_not, total
from tests.support.provider_server import MODELS, Say


def pdf(pages):
    writer, file = PdfWriter(), BytesIO()
    for _ in range(pages):
        writer.add_blank_page(100, 100)
    writer.write(file)
    return Attachment(file.getvalue(), "application/pdf")


def hold_of(run):
    return to_usd(run.tree.children[0].node.hold)


async def test_a_prompt_beyond_the_stated_window_is_held_in_full(server):
    agent = Agent("a", model=Model(MODELS["chat"], context_window=8000), max_tokens=100)
    with pytest.raises(BudgetExceeded):
        await agent.run("word " * 100_000, budget="0.005")
    assert server.requests == []


async def test_a_pdf_is_held_by_its_pages_where_no_counter_exists(server):
    agent = Agent("a", model="openai-chat:gpt-5.5", max_tokens=100)
    one, three = [await agent.run(pdf(pages), budget="0.3") for pages in (1, 3)]
    assert one.cost < hold_of(one) < hold_of(three) / 2


def test_an_unreadable_pdf_is_held_for_the_whole_window_whatever_window_is_stated():
    request = ask(Prompt((Attachment(b"%PDF", "application/pdf"),)))
    assert 1_000_000 < Model("openai-chat:gpt-5.5", context_window=8000).bound(request) < 1_100_000


@pytest.mark.parametrize("sentences", [1, 500])
async def test_claudes_prompt_for_citations_is_held(server, sentences):
    model = Model(MODELS["anthropic"], options={"citations": True})
    request = ask(Prompt(("Why?", Attachment(b"No. " * sentences, "text/plain"))))
    server.respond = lambda seen: Say("No.", input_tokens=600 + 12 * sentences)
    answer = await model.send(request)
    assert server.requests[0].body["messages"][0]["content"][1]["citations"]["enabled"]
    assert answer.reply.usage.input_tokens <= model.bound(request)


async def test_an_alias_is_held_for_a_dearer_model_and_booked_as_the_one_that_served(server):
    server.respond = lambda seen: Say("Hi.", output_tokens=2000, model="gemini-3.5-flash")
    run = await Agent("a", model="google:gemini-flash-latest", max_tokens=2000).run("Hi.")
    assert run.cost == server.bill <= hold_of(run)


@pytest.mark.parametrize("name", ["google:gemini-flash-latest", MODELS["gemini"]])
async def test_a_reply_from_an_unlisted_model_is_booked_as_an_estimate(server, name):
    server.respond = lambda seen: Say("Hi.", model="gemini-9-flash")
    run = await Agent("a", model=name).run("Hi.")
    assert run.cost == run.estimated_cost == hold_of(run)


@pytest.mark.parametrize("served", ["gpt-4.1-mini-2031-01-01", "azure/gpt-4.1-mini"])
async def test_another_spelling_of_the_model_has_its_price(server, served):
    model = Model(MODELS["chat"])
    usual = await model.send(ask())
    server.respond = lambda seen: Say("Hello.", model=served)
    assert (await model.send(ask())).cost == usual.cost


async def test_a_higher_level_thinks_more_and_leaves_room_for_the_answer(server):
    for level in "minimal", "low", "medium", "high":
        await Agent("a", model=Model(MODELS["anthropic"], options={"thinking": level})).run("Hi.")
    budgets = [seen.body["thinking"]["budget_tokens"] for seen in server.requests]
    assert budgets == [1024, 2048, 10_000, 12_288]


async def test_a_gateways_name_takes_the_price_and_window_of_its_base_model(server):
    model = Model("prod-chat", base_url=f"{server.url}/v1", base_model="openai:gpt-5.4-mini")
    assert total(await model.send(ask())) == server.bill
    assert server.requests[0].body["model"] == "prod-chat"
    assert model.within_window(10**9) == Model(MODELS["responses"]).within_window(10**9) < 10**9


def test_a_fine_tune_on_openai_never_has_its_base_models_lower_price():
    listed = Model("openai:ft:gpt-4o-mini-2024-07-18:acme::x1", base_model="gpt-4o-mini")
    assert listed.worst_case(1000, 100) == 2 * Model("openai:gpt-4o-mini").worst_case(1000, 100)
    name = "openai:ft:o4-mini-2025-04-16:acme::x1"
    with pytest.raises(ConfigError, match="No price is known"):
        Model(name, base_model="o4-mini").worst_case(1, 1)
    priced = Model(name, base_model="o4-mini", price=Price(input=4, output=16))
    assert priced.within_window(10**9) < 10**9


@streamed_or_not
@pytest.mark.parametrize("name", ["openai:gpt-5.4-mini", "openai-chat:gpt-5.4-mini"])
async def test_flex_is_booked_by_the_tier_that_served_it(server, name, on_delta):
    model = Model(name, options={"service_tier": "flex"})
    flex = await model.send(ask(), on_delta)
    server.has_flex = False
    standard = await model.send(ask(), on_delta)
    assert (2 * flex.cost, total(flex, standard)) == (standard.cost, server.bill)


@pytest.mark.parametrize("name", [MODELS["chat"], MODELS["responses"], "ollama:llama3"])
async def test_safe_keys_in_extra_body_are_sent(server, name):
    extra = {"min_p": 0.1, "chat_template_kwargs": {"enable_thinking": False}}
    await Model(name, options={"extra_body": extra}).send(ask())
    assert extra.items() <= server.requests[0].body.items()


@pytest.mark.parametrize(
    "options",
    [
        {"service_tier": "flex"},
        {"extra_body": {"max_tokens": 10**6}},
        {"extra_body": {"model": "dearer"}},
        {"extra_body": {"metadata": {"at": object()}}},
        {"extra_body": {"chat_template_kwargs": {"documents": ["word " * 1000]}}},
        {"extra_body": "min_p"},
    ],
)
def test_an_option_that_could_defeat_the_bound_is_refused(options):
    with pytest.raises(ConfigError, match=r"extra_body|service_tier|chat_template_kwargs"):
        Model(MODELS["anthropic"], options=options)


@pytest.mark.parametrize(
    "header",
    [
        "X-Vertex-AI-LLM-Shared-Request-Type",
        "X-Amzn-Bedrock-Service-Tier",
        "X-Amzn-Bedrock-PerformanceConfig-Latency",
        "X-Amzn-Bedrock-GuardrailIdentifier",
        "x-ms-service-tier",
        "x-ms-spillover-deployment",
        "x-anthropic-beta",
        "anthropic_beta",
    ],
)
def test_a_header_that_can_raise_the_price_is_refused(header):
    with pytest.raises(ConfigError, match=f"Remove the {header.lower()} header"):
        Model("house", base_url="http://localhost/v1", options={"extra_headers": {header: "on"}})


async def test_other_headers_are_sent(server):
    headers = {"x-title": "Shop", "x-amzn-bedrock-request-metadata": "{}"}
    await Model(MODELS["chat"], options={"extra_headers": headers}).send(ask())
    assert headers.items() <= {k.lower(): v for k, v in server.requests[0].headers.items()}.items()


@pytest.mark.parametrize("maker", ["anthropic", "openai"])
async def test_such_a_header_is_refused_in_an_sdks_variable(server, monkeypatch, maker):
    monkeypatch.setenv(f"{maker.upper()}_CUSTOM_HEADERS", "x-service-tier: priority")
    with pytest.raises(ConfigError, match="Remove the x-service-tier header"):
        Model(MODELS["anthropic" if maker == "anthropic" else "chat"]).prepare()
    await Model("ollama:llama3").send(ask())


@pytest.mark.parametrize("base_model", ["gpt-4o", "openai:gpt-4o"])
@pytest.mark.parametrize(
    "name",
    [
        "openrouter:openai/gpt-4o:online",
        "openrouter:openrouter/auto",
        "openrouter:perplexity/sonar",
        "groq:groq/compound",
        "xai:grok-4.20-multi-agent",
        "azure:Grok-4.20-Multi-Agent",
        "openai-chat:gpt-4o-search-preview",
    ],
)
def test_a_base_model_does_not_let_an_unbounded_model_through(name, base_model):
    with pytest.raises(ConfigError, match=r"No budget could hold|bills for searches"):
        Model(name, base_model=base_model).worst_case(1, 1)


@pytest.mark.parametrize("name", ["xai:grok-4.3", "openai:gpt-5.5"])
def test_a_base_model_lowers_no_hold_of_the_name_that_is_sent(name):
    plain, based = Model(name), Model(name, base_model="openai:gpt-4o-mini")
    assert based.worst_case(1000, 100) == plain.worst_case(1000, 100)
    assert based.bound(ask()) == plain.bound(ask())


@pytest.mark.parametrize("name", ["prod", "openai-chat:prod"])
@pytest.mark.parametrize(
    ("base_model", "region", "rate"),
    [
        ("azure:gpt-4o", None, "14"),
        ("azure:gpt-4o", "global", "10"),
        ("bedrock:us.anthropic.claude-haiku-4-5-20251001-v1:0", "us-east-1", "5.5"),
        ("vertex:gemini-3.5-flash", "europe-west4", "9.9"),
    ],
)
async def test_a_gateway_to_a_cloud_has_the_clouds_price(server, name, base_model, region, rate):
    model = Model(name, base_url=f"{server.url}/v1", base_model=base_model, region=region)
    answer = await model.send(ask())
    usage = answer.reply.usage
    assert to_usd(model.worst_case(0, 10**6)) == Decimal(rate)
    assert model.worst_case(0, usage.output_tokens) < answer.cost
    assert answer.cost <= model.worst_case(usage.input_tokens, usage.output_tokens)


def test_a_gateway_to_a_cloud_does_not_take_the_local_region(monkeypatch):
    monkeypatch.setenv("GOOGLE_CLOUD_LOCATION", "global")
    model = Model("prod", base_url="http://localhost/v1", base_model="vertex:gemini-3.5-flash")
    with pytest.raises(ConfigError, match="Pass region="):
        model.worst_case(1, 1)


@pytest.mark.parametrize(
    ("name", "rate"), [("vertex:claude-opus-4-1@20250805", 75), ("vertex:gemini-2.5-pro", 10)]
)
def test_vertex_has_its_own_price(name, rate):
    assert to_usd(Model(name, region="global").worst_case(0, 10**6)) == rate


def test_an_alias_is_not_held_for_models_that_only_transcribe():
    held = Model("google:gemini-flash-lite-latest").worst_case(0, 1000)
    assert held < Model("google:gemini-3.5-transcribe-live").worst_case(0, 1000)
