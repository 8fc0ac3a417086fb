"""Context windows: how each is learnt, and how a request that passes one is refused."""

import asyncio
import socket

import pytest

from tenuto import Agent, Model, Price
from tenuto.messages import Prompt
from tenuto.models.backend import Overflow, Window
from tests.support import provider_server
from tests.support.clouds import cloud_model, every_route
from tests.support.models import ask, every_format, failure_of, streamed_or_not
from tests.support.provider_server import DIALECTS, MODELS, Ollama, Reject, Say

LONG = ask(Prompt(("word " * 2000,)), max_tokens=500)
FREE = Price(input=0, output=0)


def compatible(server, **arguments) -> Model:
    return Model("llama3", base_url=f"{server.url}/v1", price=FREE, **arguments)


def silent(tokens: int) -> Window:
    return Window(tokens, includes_output=True, drops_silently=True)


def assert_overflowed(failure) -> None:
    assert (failure.outcome, failure.retryable) == ("rejected", False)
    assert failure.overflow is not None


@pytest.mark.parametrize(
    ("name", "given", "window"),
    [
        ("openai:gpt-5.4-mini", None, Window(272_000)),
        ("openai:gpt-5.4", None, Window(922_000)),
        ("openai:gpt-5.4", 50_000, Window(50_000)),
        ("openai-chat:gpt-4o", None, Window(128_000, includes_output=True)),
        ("anthropic:claude-haiku-4-5", None, Window(200_000, includes_output=True)),
        ("anthropic:claude-haiku-4-5", 9000, Window(9000, includes_output=True)),
        ("google:gemini-3.5-flash", None, Window(1_000_000)),
        ("groq:qwen/qwen3-32b", None, Window(131_072, includes_output=True)),
        ("openai:unlisted", None, None),
    ],
)
async def test_the_window_is_the_given_or_the_listed_one(server, name, given, window):
    assert await Model(name, context_window=given).window() == window
    assert server.connections == 0


async def test_the_window_needs_no_key(monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
    assert (await Model("anthropic:claude-haiku-4-5").window()).tokens == 200_000


async def test_ollama_is_asked_once_for_the_window_that_it_loads_a_model_with(server):
    server.ollama = Ollama(num_ctx=8192, loaded={"llama3:latest": 65_536})
    model = Model("ollama:llama3")
    assert set(await asyncio.gather(*(model.window() for _ in range(20)))) == {silent(8192)}
    assert await model.window() == silent(8192)
    assert server.ollama.asked == ["show", "generate", "ps"]


@pytest.mark.parametrize(
    ("settings", "given", "tokens"),
    [
        ({"num_ctx": 32_768, "trained": 8192}, None, 8192),
        ({"num_ctx": 8192}, 131_072, 8192),
        ({"num_ctx": 8192}, 6000, 6000),
        ({"num_ctx": 2048, "is_old": True, "in_modelfile": True}, None, 2048),
        ({"num_ctx": 32_768, "is_old": True}, 32_768, 32_768),
    ],
)
async def test_the_smallest_known_window_applies_on_ollama(server, settings, given, tokens):
    server.ollama = Ollama(**settings)
    assert await Model("ollama:llama3:8b", context_window=given).window() == silent(tokens)


async def test_a_model_in_ollamas_cloud_has_its_whole_window(server):
    server.ollama = Ollama(is_remote=True)
    assert await Model("ollama:kimi:cloud").window() == Window(131_072, includes_output=True)


async def test_an_ollama_that_does_not_tell_has_a_small_window_and_one_warning(server, caplog):
    model = Model("ollama:llama3")
    assert [await model.window(), await model.window()] == [silent(4096)] * 2
    assert caplog.text.count("context_window=") == 1


async def test_an_ollama_that_is_down_has_a_small_window():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        model = Model("ollama:llama3", base_url=f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert await model.window() == silent(4096)


async def test_ollama_is_asked_again_later_and_an_outage_keeps_its_answer(server, monkeypatch):
    monkeypatch.setattr("tenuto.models.hosted.ollama_window._KEPT_SECONDS", 0)
    server.ollama, model = Ollama(num_ctx=8192), Model("ollama:llama3")
    assert await model.window() == silent(8192)
    server.ollama.num_ctx = 16_384
    assert await model.window() == silent(16_384)
    server.ollama.is_busy = True
    assert await model.window() == silent(16_384)


async def test_ollama_is_recognised_as_a_compatible_server(server):
    assert await compatible(server).window() is None
    server.ollama = Ollama(num_ctx=1000)
    assert await compatible(server).window() == silent(1000)

    reply = (await compatible(server).send(ask())).reply
    await compatible(server).send(ask(*LONG.messages, reply, Prompt(("And?",))))
    assert server.ollama.dropped == 1


async def test_openrouter_is_told_not_to_drop_messages(server):
    await Model(DIALECTS["openrouter"]).send(ask())
    assert {"id": "context-compression", "enabled": False} in server.requests[0].body["plugins"]


@streamed_or_not
@pytest.mark.parametrize("name", [*MODELS.values(), *DIALECTS.values()])
async def test_each_providers_refusal_is_an_overflow(server, name, on_delta):
    server.window = provider_server.Window(1000)
    assert_overflowed(failure := await failure_of(Model(name).send(LONG, on_delta)))
    is_terse = name in (MODELS["responses"], DIALECTS["groq"])
    assert failure.overflow == (Overflow(None, None) if is_terse else Overflow(1000, 2507))
    assert server.bill == 0


@streamed_or_not
@every_route
async def test_each_clouds_refusal_is_an_overflow(clouds, route, on_delta):
    clouds.window = provider_server.Window(1000)
    assert_overflowed(await failure_of(cloud_model(route).send(LONG, on_delta)))


@pytest.mark.parametrize("name", [MODELS["anthropic"], MODELS["chat"], DIALECTS["openrouter"]])
async def test_an_overflow_says_that_the_output_limit_counted(server, name):
    server.window = provider_server.Window(3000, shared=True)
    assert (await failure_of(Model(name).send(LONG))).overflow == Overflow(3000, 2507, True)


@pytest.mark.parametrize(
    ("status", "message", "overflow"),
    [
        (
            400,
            "Input tokens exceed the configured limit of 800 tokens. "
            "Your messages resulted in 900 tokens.",
            Overflow(800, 900),
        ),
        (
            400,
            "maximum context length is 800 tokens. However, you requested 1000 tokens "
            "(850 in the messages, 50 in the functions, and 100 in the completion)",
            Overflow(800, 900, True),
        ),
        (
            400,
            "maximum context length is 800 tokens. However, you requested 900 tokens "
            "(900 in the messages, 0 in the completion)",
            Overflow(800, 900),
        ),
        (
            400,
            "maximum context length is 800 tokens. However, you requested about 1000 tokens "
            "(850 of text input, 50 of tool input, 100 in the output)",
            Overflow(800, 900, True),
        ),
        (
            400,
            "'max_tokens' or 'max_completion_tokens' is too large: 500. This model's maximum "
            "context length is 800 tokens and your request has 700 input tokens (500 > 800 - 700).",
            Overflow(800, 700, True),
        ),
        (
            400,
            "maximum context length is 800 tokens. However, you requested 500 output tokens and "
            "your prompt contains at least 301 input tokens",
            Overflow(800, None, True),
        ),
        (
            400,
            "The decoder prompt (length 900) is longer than the maximum model length of 800.",
            Overflow(800, 900),
        ),
        (
            400,
            "The input (900 tokens) is longer than the model's context length (800 tokens).",
            Overflow(800, 900),
        ),
        (
            400,
            "request (900 tokens) exceeds the available context size (800 tokens)",
            Overflow(800, 900),
        ),
        (
            400,
            "Trying to keep the first 900 tokens when context the overflows. However, the model "
            "is loaded with context length of only 800 tokens",
            Overflow(800, 900),
        ),
        (
            400,
            "litellm.ContextWindowExceededError: Max Input Tokens=800, Got=900",
            Overflow(800, 900),
        ),
        (
            400,
            "the input token count is 900 but model only supports up to 800",
            Overflow(800, 900),
        ),
        (
            400,
            "Input length 131,393 exceeds the maximum allowed input length of 131,040 tokens.",
            Overflow(131_040, 131_393),
        ),
        (
            422,
            "`inputs` tokens + `max_new_tokens` must be <= 800. Given: 700 `inputs` tokens",
            Overflow(800, 700, True),
        ),
        (400, "exceeded model token limit: 800 (requested: 900)", Overflow(800, None)),
        (500, "prompt too long; exceeded max context length by 100 tokens", Overflow(None, None)),
        (413, "Request Entity Too Large", Overflow(None, None)),
        (413, "Request too large on tokens per minute (TPM): Limit 800, Requested 900", None),
        (429, "Request too large: reduce the length of the messages, or wait.", None),
        (400, "Too many input tokens per minute.", None),
        (400, "max_tokens must be at most 8192, which is less than the context_window", None),
        (400, "max_tokens: 90000 > 64000, which is the maximum number of output tokens", None),
        (400, "Invalid 'messages[1].name': string too long.", None),
        (500, "rpc error: context deadline exceeded", None),
        (500, "Retries exceeded while waiting: context canceled", None),
    ],
)
async def test_other_servers_wordings(server, status, message, overflow):
    server.respond = lambda seen: Reject(status, message=message)
    failure = await failure_of(compatible(server).send(ask()))
    assert failure.overflow == overflow
    if overflow:
        assert_overflowed(failure)


@streamed_or_not
async def test_an_overflow_inside_a_success(server, on_delta):
    error = {"error": {"message": "Context size has been exceeded.", "n_ctx": 800}}

    def refuse(body):
        body.clear()
        body.append(error) if on_delta else body.update(error)

    server.respond = lambda seen: Say(edit=refuse)
    assert_overflowed(failure := await failure_of(compatible(server).send(ask(), on_delta)))
    assert failure.overflow.window == 800


@pytest.mark.parametrize("name", [MODELS["responses"], MODELS["anthropic"], MODELS["gemini"]])
async def test_an_overflow_as_a_streams_first_event(server, name):
    server.window = provider_server.Window(1000, in_stream=True)
    assert_overflowed(await failure_of(Model(name).send(LONG, lambda kind, text: None)))


async def test_an_overflow_after_some_output_may_be_billed(server):
    def break_off(chunks):
        chunks[2:] = [{"error": {"message": "Context size has been exceeded."}}]

    server.respond = lambda seen: Say("One, two, three.", edit=break_off)
    failure = await failure_of(compatible(server).send(ask(), lambda kind, text: None))
    assert (failure.outcome, failure.overflow) == ("unknown", None)


@streamed_or_not
@pytest.mark.parametrize("route", ["azure-claude", "bedrock-claude", "bedrock-nova"])
async def test_a_reply_that_fills_the_window_is_cut(clouds, route, on_delta):
    clouds.respond = lambda seen: Say("It begins", fills_window=True)
    assert (await cloud_model(route).send(ask(), on_delta)).reply.finish == "length"


@every_format
async def test_a_longer_request_reads_the_last_one_from_the_servers_cache(server, name):
    server.cache, model = provider_server.PrefixCache(), Model(name)
    first = (await model.send(ask(*LONG.messages, cache=True))).reply
    later = first, Prompt(("And?",))
    second = (await model.send(ask(*LONG.messages, *later, cache=True))).reply
    edited = (await model.send(ask(Prompt(("ward " * 2000,)), *later, cache=True))).reply
    assert first.usage.cached_tokens == edited.usage.cached_tokens == 0
    assert 0 <= first.usage.input_tokens - second.usage.cached_tokens < 128
    assert first.usage.cache_write_tokens == (2507 if "claude" in name else 0)


@pytest.mark.parametrize("prefixed", [True, False], ids=["ollama", "compatible"])
async def test_a_long_job_on_ollama_has_no_message_dropped(server, prefixed):
    pages = []

    def read_page() -> str:
        """Read the next page."""
        pages.append("word " * 400)
        return pages[-1]

    def respond(seen):
        return Say(calls=[("read_page",)]) if seen.tools_allowed and len(pages) < 15 else "Done."

    server.ollama, server.respond = Ollama(), respond
    model = Model("ollama:llama3") if prefixed else compatible(server)
    run = await Agent("reader", model=model, tools=[read_page], max_steps=None).run("Read it all.")
    assert (run.output, len(pages), server.ollama.dropped) == ("Done.", 15, 0)
