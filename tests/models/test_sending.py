"""Answers and their cost, through each provider's real client."""

import json

import pytest

from tenuto.messages import OUTPUT_TOOL
from tenuto.models.model import Model
from tenuto.pricing.limits import to_usd
from tenuto.pricing.prices import Price
from tenuto.usage import Usage
from tests.support.models import LOOKUP, SCORE, ask, every_format, streamed_or_not, total
from tests.support.provider_server import MODELS, Say


@every_format
@streamed_or_not
async def test_an_answer_costs_what_the_server_bills(server, name, on_delta):
    server.respond = lambda seen: Say("Grüße.", reasoning="Let me think.")
    answer = await Model(name).send(ask(instructions="Be brief.", max_tokens=99), on_delta)

    [seen] = server.requests
    assert (seen.instructions, seen.prompt, seen.max_tokens) == ("Be brief.", "Hello?", 99)
    assert seen.stream == (on_delta is not None)
    assert (answer.reply.text, answer.reply.reasoning) == ("Grüße.", "Let me think.")
    assert answer.reply.finish == "stop"
    assert total(answer) == server.bill > 0


@every_format
async def test_a_stream_delivers_each_piece(server, name):
    server.respond = lambda seen: Say(chunks=["a", "b", "c"], reasoning="hm")
    pieces = []
    await Model(name).send(ask(), lambda *piece: pieces.append(piece))
    assert pieces == [("reasoning", "hm"), ("text", "a"), ("text", "b"), ("text", "c")]


@every_format
@streamed_or_not
async def test_cached_tokens_are_priced_as_cached(server, name, on_delta):
    server.respond = lambda seen: Say("Hi", input_tokens=1000, cached_tokens=900, output_tokens=7)
    answer = await Model(name).send(ask(), on_delta)
    assert answer.reply.usage == Usage(1000, 7, cached_tokens=900, calls=1)
    assert total(answer) == server.bill


@pytest.mark.parametrize(
    ("name", "cache", "billing"),
    [
        ("anthropic:claude-haiku-4-5", True, {"cache_write_tokens": 1000}),
        ("anthropic:claude-opus-4-8", True, {"cache_write_tokens": 1000, "us_region": True}),
        ("openai:gpt-6-sol", False, {"cache_write_tokens": 1000}),
        ("openai:gpt-5.5", False, {"input_tokens": 272_000}),
        ("openai:gpt-5.5", False, {"input_tokens": 272_001}),
    ],
)
@streamed_or_not
async def test_the_dearest_bill_equals_the_worst_case(server, name, cache, billing, on_delta):
    say = Say("Hi", **{"input_tokens": 1000, "output_tokens": 50, **billing})
    server.respond = lambda seen: say
    model = Model(name)
    answer = await model.send(ask(max_tokens=50, cache=cache), on_delta)
    assert total(answer) == server.bill
    assert to_usd(model.worst_case(say.input_tokens, 50, cache=cache)) == server.bill


async def test_the_model_that_answered_sets_the_price(server):
    server.respond = lambda seen: Say("Hi", model="gpt-5.5")
    assert total(await Model(MODELS["responses"]).send(ask())) == server.bill


@every_format
@streamed_or_not
async def test_without_usage_the_cost_is_unknown_not_zero(server, name, on_delta):
    server.respond = lambda seen: Say("Hi", no_usage=True)
    answer = await Model(name).send(ask(), on_delta)
    assert (answer.reply.text, answer.reply.usage, answer.cost) == ("Hi", None, None)


async def test_a_free_model_costs_nothing_even_without_usage(server):
    server.respond = lambda seen: Say("Hi", no_usage=True)
    assert (await Model("ollama:llama3:8b").send(ask())).cost == 0


@every_format
@streamed_or_not
async def test_the_output_cap_ends_a_long_answer(server, name, on_delta):
    server.respond = lambda seen: "word " * 1000
    answer = await Model(name).send(ask(max_tokens=20), on_delta)
    assert (answer.reply.finish, answer.reply.usage.output_tokens) == ("length", 20)
    assert len(server.requests) == 1


@every_format
@streamed_or_not
async def test_a_filtered_answer_is_marked_and_priced(server, name, on_delta):
    server.respond = lambda seen: Say(filtered=True)
    answer = await Model(name).send(ask(), on_delta)
    assert (answer.reply.finish, total(answer)) == ("filtered", server.bill)


@every_format
@streamed_or_not
async def test_citations_are_kept(server, name, on_delta):
    server.respond = lambda seen: Say("It is so.", citations=[("https://example.com/a", "A")])
    [citation] = (await Model(name).send(ask(), on_delta)).reply.citations
    assert (citation.source, citation.title) == ("https://example.com/a", "A")


@pytest.mark.parametrize(
    "name", [*MODELS.values(), "anthropic:claude-opus-5-5", "openai:gpt-6-sol", "ollama:qwen3"]
)
@pytest.mark.parametrize("allow_tools", [True, False])
@streamed_or_not
async def test_structured_output_with_tools_allowed_or_not(server, name, allow_tools, on_delta):
    server.respond = lambda seen: Say(output={"score": 7})
    request = ask(tools=(LOOKUP,), output=SCORE, allow_tools=allow_tools, cache=True)
    reply = (await Model(name).send(request, on_delta)).reply

    [seen] = server.requests
    assert "score" in seen.output_schema["properties"]
    assert seen.tools_allowed == allow_tools
    given = {call.name: call.arguments for call in reply.tool_calls}.get(OUTPUT_TOOL, reply.text)
    assert json.loads(given) == {"score": 7}


@every_format
async def test_forbidden_tools_stay_listed(server, name):
    await Model(name).send(ask(tools=(LOOKUP,), allow_tools=False))
    assert (server.requests[0].tools, server.requests[0].tools_allowed) == (["lookup"], False)


@pytest.mark.parametrize("cache", [True, False])
async def test_caching_is_asked_for_only_on_request(server, cache):
    await Model(MODELS["anthropic"]).send(ask(instructions="Be brief.", cache=cache))
    assert ("cache_control" in json.dumps(server.requests[0].body)) == cache


async def test_options_pass_through_and_the_tier_is_pinned(server):
    await Model(MODELS["chat"], options={"temperature": 0.2}).send(ask())
    body = server.requests[0].body
    assert (body["temperature"], body["service_tier"]) == (0.2, "default")


async def test_stale_thinking_is_dropped_by_the_provider_not_by_a_second_request(server):
    await Model("anthropic:claude-opus-5-5", options={"thinking": "low"}).send(ask())
    body = server.requests[0].body
    assert body["thinking"]["block_binding"] == {"prefix_mismatch_behavior": "drop_block"}
    assert body["output_config"]["effort"] == "low"


@pytest.mark.parametrize("name", ["my-finetune", "llama3:8b", "ollama:llama3:8b"])
@streamed_or_not
async def test_other_servers_get_the_cap_and_not_the_openai_key(
    server, monkeypatch, name, on_delta
):
    monkeypatch.setenv("OPENAI_ORG_ID", "private-org")
    monkeypatch.setenv("OPENAI_ADMIN_KEY", "private-admin-key")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Key: private\nauthorization: private")
    server.respond = lambda seen: "word " * 1000
    model = Model(name, base_url=f"{server.url}/v1", price=Price(input=1, output=2))
    answer = await model.send(ask(max_tokens=20), on_delta)

    [seen] = server.requests
    assert seen.model == name.removeprefix("ollama:")
    assert (answer.reply.usage.output_tokens, total(answer)) == (20, server.bill)
    assert server.env["OPENAI_API_KEY"] not in str(seen.headers)
    assert "private" not in str(seen.headers)
