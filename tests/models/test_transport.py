"""Proxies, compression and handshakes."""

import asyncio
import base64
import gzip
import json
import os
import socket
from contextlib import asynccontextmanager, suppress

import pytest

from tenuto import Model, Price
from tenuto.models.hosted.bodies import BodyReader
from tenuto.models.hosted.http import _proxy_for
from tests.support.models import ask, failure_of, keep_connections, streamed_or_not, total
from tests.support.provider_server import MODELS, Say

COMPLETION = {
    "id": "1",
    "object": "chat.completion",
    "created": 0,
    "model": "mine",
    "choices": [
        {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "Hi."}}
    ],
    "usage": {"prompt_tokens": 3, "completion_tokens": 2, "total_tokens": 5},
}
END_OF_BODY = b"0\r\n\r\n"

openais_formats = pytest.mark.parametrize("name", [MODELS["chat"], MODELS["responses"]])


def model_at(url):
    return Model("mine", base_url=url, price=Price(input=1, output=1))


@pytest.fixture(autouse=True)
def forget_proxies():
    """The proxy for an address is looked up once, and another test may get the same port."""
    _proxy_for.cache_clear()
    yield
    _proxy_for.cache_clear()


@pytest.fixture
async def proxy(monkeypatch):
    """Answers plain requests itself, compressed, and refuses to tunnel. Yields their heads."""
    heads = []

    async def serve(reader, writer):
        heads.append((await reader.readuntil(b"\r\n\r\n")).decode())
        body = gzip.compress(json.dumps(COMPLETION).encode())
        status = "403 No" if heads[-1].startswith("CONNECT") else "200 OK"
        headers = "content-type: application/json\r\ncontent-encoding: gzip\r\nconnection: close"
        writer.write(
            f"HTTP/1.1 {status}\r\n{headers}\r\ncontent-length: {len(body)}\r\n\r\n".encode() + body
        )
        await reader.read()
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        address = f"http://user:proxy-password@127.0.0.1:{server.sockets[0].getsockname()[1]}"
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, address)
        monkeypatch.setenv("no_proxy", "")
        yield heads


async def test_a_proxy_from_the_environment_is_used_and_a_compressed_reply_is_read(proxy):
    answer = await model_at("http://127.0.0.1:1/v1").send(ask())

    assert answer.reply.text == "Hi."
    assert proxy[0].startswith("POST http://127.0.0.1:1/v1/chat/completions ")
    assert base64.b64encode(b"user:proxy-password").decode() in proxy[0]


async def test_a_proxys_refusal_costs_nothing_and_shows_no_password(proxy):
    failure = await failure_of(model_at("https://127.0.0.1:2/v1").send(ask()))

    assert (failure.outcome, proxy[0].split()[0]) == ("unsent", "CONNECT")
    assert "proxy-password" not in str(failure)


async def test_a_proxy_with_no_scheme_is_used_and_shows_no_password(proxy, monkeypatch):
    monkeypatch.setenv("https_proxy", os.environ["https_proxy"].removeprefix("http://"))

    failure = await failure_of(model_at("https://127.0.0.1:4/v1").send(ask()))

    assert "proxy-password" not in str(failure)
    assert proxy[0].startswith("CONNECT 127.0.0.1:4 ")


async def test_an_unusable_proxy_costs_nothing_and_shows_no_password(monkeypatch):
    monkeypatch.setenv("http_proxy", "ftp://user:proxy-password@127.0.0.1:1")
    monkeypatch.setenv("no_proxy", "")

    failure = await failure_of(model_at("http://127.0.0.1:3/v1").send(ask()))

    assert failure.outcome == "unsent"
    assert "proxy-password" not in str(failure)


async def test_no_proxy_is_honoured(proxy, server, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    await model_at(f"{server.url}/v1").send(ask())

    assert (proxy, len(server.requests)) == ([], 1)


async def test_a_failed_handshake_costs_nothing():
    async with await asyncio.start_server(
        lambda _, writer: writer.close(), "127.0.0.1", 0
    ) as plain:
        url = f"https://127.0.0.1:{plain.sockets[0].getsockname()[1]}/v1"

        assert (await failure_of(model_at(url).send(ask()))).outcome == "unsent"


@asynccontextmanager
async def relay(server, end_body):
    """Relays to `server`, but leaves the end of each chunked body to `end_body(writer)`."""
    tasks = []

    async def forward(reader, writer, last=None):
        with suppress(ConnectionError):
            while data := await reader.read(65536):
                is_last = last and data.endswith(last)
                writer.write(data.removesuffix(last) if is_last else data)
                if is_last:
                    await end_body(writer)
        writer.close()

    async def serve(reader, writer):
        tasks.append(asyncio.current_task())
        answers, requests = await asyncio.open_connection(*server.url[7:].split(":"))
        with suppress(asyncio.CancelledError):
            await asyncio.gather(forward(reader, requests), forward(answers, writer, END_OF_BODY))
        requests.close()
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as listener:
        yield f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}/v1"
        for task in tasks:
            task.cancel()


@openais_formats
async def test_a_connection_is_reused_though_the_body_ends_after_the_last_event(
    server, name, monkeypatch
):
    async def end_late(writer):
        await asyncio.sleep(0.15)
        writer.write(END_OF_BODY)

    keep_connections(monkeypatch)
    async with relay(server, end_late) as url:
        for _ in range(2):
            await Model(name, base_url=url).send(ask(), lambda *_: None)

    assert server.connections == 1


@openais_formats
@pytest.mark.parametrize("is_dropped", [False, True], ids=["left open", "dropped"])
async def test_a_finished_reply_stands_though_its_body_never_ends(
    server, name, is_dropped, monkeypatch
):
    is_read, drain = asyncio.Event(), BodyReader.drain
    monkeypatch.setattr(BodyReader, "drain", lambda reader: is_read.set() or drain(reader))

    async def never_end(writer):
        await is_read.wait()
        if is_dropped:
            writer.close()

    async with relay(server, never_end) as url:
        answer = await Model(name, base_url=url).send(ask(), lambda *_: None)

    assert (answer.reply.text, total(answer)) == ("Hello.", server.bill)


async def failure_on_hearing(response: bytes):
    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(response)
        await reader.read()
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as gateway:
        url = f"http://127.0.0.1:{gateway.sockets[0].getsockname()[1]}/v1"
        return await failure_of(model_at(url).send(ask()))


async def test_a_reply_that_is_not_http_is_not_reported_as_a_400():
    failure = await failure_on_hearing(b"nonsense\r\n\r\n")

    assert failure.outcome == "unknown"
    assert "400," not in str(failure)


async def test_a_refusal_whose_status_line_is_in_latin_1_costs_nothing():
    failure = await failure_on_hearing(
        b"HTTP/1.1 401 Refus\xe9\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"
    )

    assert (failure.outcome, failure.retryable) == ("rejected", False)


@pytest.mark.parametrize("name", MODELS.values(), ids=MODELS)
async def test_a_password_in_the_address_is_sent_as_basic_authentication(server, name):
    url = server.url.replace("//", "//ana:long%40password@")

    await Model(name, base_url=url).send(ask())

    login = base64.b64encode(b"ana:long@password").decode()
    assert server.requests[0].headers["authorization"] == f"Basic {login}"


async def test_a_query_in_the_address_stays_a_query(proxy):
    await model_at("http://127.0.0.1:5/deployments/d?api-version=2024-10-21").send(ask())

    assert proxy[0].split()[1].endswith("/deployments/d/chat/completions?api-version=2024-10-21")


async def test_a_header_that_cannot_be_sent_costs_nothing(server):
    model = Model(MODELS["chat"], options={"extra_headers": {"x-team": "two\nlines"}})

    assert ((await failure_of(model.send(ask()))).outcome, server.requests) == ("unsent", [])


async def test_a_timeout_during_the_handshake_costs_nothing():
    async def stay_silent(reader, writer):
        await reader.read()
        writer.close()

    async with await asyncio.start_server(stay_silent, "127.0.0.1", 0) as silent:
        url = f"https://127.0.0.1:{silent.sockets[0].getsockname()[1]}/v1"

        failure = await failure_of(model_at(url).send(ask(timeout=0.1)))

    assert (failure.outcome, failure.retryable) == ("unsent", True)


@pytest.fixture
async def socks(monkeypatch):
    """A SOCKS5 proxy to loopback ports. Yields the ports that it was asked for."""
    pytest.importorskip("socksio", reason="Needs the socks extra.")
    ports, writers = [], []

    async def copy(reader, writer):
        writers.append(writer)
        while data := await reader.read(65536):
            writer.write(data)
        writer.close()

    async def serve(reader, writer):
        await reader.readexactly(3)
        writer.write(b"\5\0")
        ports.append(int.from_bytes((await reader.readexactly(10))[-2:]))
        try:
            answers, requests = await asyncio.open_connection("127.0.0.1", ports[-1])
        except OSError:
            writer.write(b"\5\5\0\1" + bytes(6))
            writer.close()
            return
        writer.write(b"\5\0\0\1" + bytes(6))
        await asyncio.gather(copy(reader, requests), copy(answers, writer))

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        monkeypatch.setenv("http_proxy", f"socks5://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        yield ports
        for writer in writers:
            writer.close()


@streamed_or_not
async def test_a_socks_proxy_is_used(socks, server, on_delta):
    model = model_at(f"{server.url}/v1")
    assert (await model.send(ask(), on_delta)).reply.text == "Hello."
    assert server.url.endswith(f":{socks[0]}")

    server.respond = lambda seen: Say("Hello.", cut=True)
    assert (await failure_of(model.send(ask(), on_delta))).outcome == "unknown"


async def test_a_socks_proxy_that_cannot_connect_costs_nothing(socks):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]

        failure = await failure_of(model_at(f"http://127.0.0.1:{port}/v1").send(ask()))

    assert (failure.outcome, socks) == ("unsent", [port])
