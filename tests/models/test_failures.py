"""Each failure is one request at most, and says whether it may have been billed."""

import asyncio
import socket
import traceback
from functools import cache

import pytest

from tenuto.messages import Attachment, Prompt
from tenuto.models.hosted.http import OneSendClient, SecondSend, attempt
from tenuto.models.model import Model
from tests.support.clocks import ManualTimeout
from tests.support.models import ask, every_format, failure_of, streamed_or_not
from tests.support.provider_server import MODELS, Reject, Say, gemini


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


@every_format
@streamed_or_not
@pytest.mark.parametrize(
    ("status", "outcome", "retryable"),
    [
        (400, "rejected", False),
        (401, "rejected", False),
        (429, "rejected", True),
        (500, "rejected", True),
        (529, "rejected", True),
        (504, "unknown", True),
    ],
)
async def test_an_http_error(server, name, on_delta, status, outcome, retryable):
    server.respond = lambda seen: Reject(status, retry_after=7, message="Not now.")
    failure = await failure_of(Model(name).send(ask(), on_delta))
    assert (failure.outcome, failure.retryable, failure.retry_after) == (outcome, retryable, 7)
    assert str(failure) == f"{name} answered HTTP {status}: Not now."
    assert len(server.requests) == 1


@pytest.mark.parametrize("name", [MODELS["chat"], MODELS["responses"]])
async def test_an_empty_account_is_not_retried(server, name):
    server.respond = lambda seen: Reject(429, code="insufficient_quota")
    failure = await failure_of(Model(name).send(ask()))
    assert (failure.outcome, failure.retryable) == ("rejected", False)


@every_format
@streamed_or_not
async def test_a_refused_connection_is_unsent(closed_port, name, on_delta):
    model = Model(name, base_url=closed_port, api_key="dummy-key")
    failure = await failure_of(model.send(ask(), on_delta))
    assert (failure.outcome, failure.retryable) == ("unsent", True)


@every_format
@pytest.mark.parametrize("end_cleanly", [False, True])
async def test_a_cut_stream_is_unknown(server, name, end_cleanly):
    server.respond = lambda seen: Say(chunks=["a", "b", "c"], cut=2, end_cleanly=end_cleanly)
    pieces = []
    failure = await failure_of(Model(name).send(ask(), lambda kind, text: pieces.append(text)))
    assert (failure.outcome, failure.retryable) == ("unknown", True)
    assert (pieces, len(server.requests)) == (["a", "b"], 1)


@every_format
async def test_a_connection_dropped_before_any_answer_is_unknown(server, name):
    server.respond = lambda seen: Say("Hi", cut=True)
    failure = await failure_of(Model(name).send(ask()))
    assert (failure.outcome, len(server.requests)) == ("unknown", 1)


@every_format
@pytest.mark.parametrize("streamed", [False, True])
async def test_the_timeout_covers_a_reply_that_keeps_trickling(server, name, streamed, monkeypatch):
    timeout = ManualTimeout(monkeypatch)
    expire_once = cache(timeout.expire)
    endless = Say("x" * 4000, chunks=4000, chunk_delay=0.05, hang=4000)
    server.respond = lambda seen: endless if streamed else expire_once() or endless
    on_delta = (lambda kind, text: expire_once()) if streamed else None
    failure = await failure_of(Model(name).send(ask(timeout=timeout.seconds), on_delta))
    assert (failure.outcome, failure.retryable) == ("unknown", True)
    assert f"{timeout.seconds} seconds" in str(failure)


@every_format
@pytest.mark.parametrize("streamed", [False, True])
async def test_cancelling_closes_the_connection(server, name, streamed):
    loop, under_way = asyncio.get_running_loop(), asyncio.Event()

    def respond(seen):
        if not streamed:
            loop.call_soon_threadsafe(under_way.set)
        return Say("Hello there.", hang=True)

    server.respond = respond
    on_delta = (lambda kind, text: under_way.set()) if streamed else None
    sending = asyncio.create_task(Model(name).send(ask(), on_delta))
    await under_way.wait()
    sending.cancel()
    with pytest.raises(asyncio.CancelledError):
        await sending
    assert await asyncio.to_thread(server.abandoned.wait, 30)


@every_format
async def test_a_key_that_the_provider_quotes_stays_out_of_the_error(server, name):
    key = "sk-" + "private" * 4
    server.respond = lambda seen: Reject(401, message=f"Incorrect API key: {key}")
    failure = await failure_of(Model(name, api_key=key).send(ask()))
    assert "[redacted]" in str(failure)
    assert key not in "".join(traceback.format_exception(failure))
    assert failure.__context__ is None


@every_format
@pytest.mark.parametrize(
    "attachment", [Attachment(b"PK", "application/zip"), Attachment(b"\xff\xfe", "text/plain")]
)
async def test_an_unsupported_attachment_is_never_sent(server, name, attachment):
    failure = await failure_of(Model(name).send(ask(Prompt(("Read this.", attachment)))))
    assert (failure.outcome, failure.retryable, server.requests) == ("unsent", False, [])


@streamed_or_not
async def test_gemini_does_not_continue_a_long_reply_by_itself(server, monkeypatch, on_delta):
    ending = gemini._ending

    def offering_to_continue(outcome, parts):
        data = ending(outcome, parts)
        data["candidates"][0].update(finishReason="CONTINUATION", continuationToken="bW9yZQ==")
        return data

    monkeypatch.setattr(gemini, "_ending", offering_to_continue)
    answer = await Model(MODELS["gemini"]).send(ask(), on_delta)
    assert (answer.reply.finish, len(server.requests)) == ("length", 1)


async def test_an_attempt_allows_one_send(server):
    client = OneSendClient()
    async with attempt():
        await client.post(server.url)
        with pytest.raises(SecondSend):
            await client.post(server.url)
