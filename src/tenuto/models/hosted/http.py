"""The HTTP client that a provider's SDK is given. It sends one request per attempt.

Requests go through httpx-aiohttp, the transport that OpenAI's and Anthropic's SDKs offer as an
option. Their default pool takes more CPU per call the more calls are in flight.
"""

import asyncio
import os
import urllib.request
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any

import aiohttp
import httpx2
from httpx_aiohttp.httpx2.transport import AiohttpTransport

from tenuto import forks

_RECORDED_BYTES = 4096
# Only connecting has a limit of its own. The caller's deadline covers the rest.
_TIMEOUTS = {"connect": 10}
# A request on a connection that the server is just closing would be booked as possibly billed.
_IDLE_SECONDS = 5
# The transport's own `ConnectError` also covers a connection that dropped after the request left.
_NEVER_SENT = (
    aiohttp.ClientConnectorError,
    aiohttp.ClientHttpProxyError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.InvalidURL,
)
_tls = cache(httpx2.create_ssl_context)


class SecondSend(Exception):
    """An SDK tried to retry or continue by itself, which no hold would cover."""


@dataclass
class Attempt:
    """What became of one request on the connection."""

    keep_body: bool
    started: bool = False
    connect_error: Exception | None = None
    """Set only if it is certain that nothing was sent."""
    response: httpx2.Response | None = None
    body: bytes = b""
    """With `keep_body`, the response's raw body, or the start of a streamed one."""


_attempt: ContextVar[Attempt] = ContextVar("tenuto_attempt")


class OneSendClient(httpx2.AsyncClient):
    """The client that an SDK holds. It has no connections, so it belongs to no event loop."""

    def __init__(self) -> None:
        super().__init__(verify=_tls(), timeout=600, trust_env=False)

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        current = _attempt.get()
        transport = await _transport_for(request.url)
        if current.started:
            raise SecondSend("The provider's client tried to send a second request.")
        current.started = True
        if current.keep_body and options.get("stream"):
            request.headers["accept-encoding"] = "identity"
        request.extensions["timeout"] = _TIMEOUTS
        try:
            response = current.response = await transport.handle_async_request(request)
        except Exception as error:
            if isinstance(error, _NEVER_SENT) or isinstance(error.__cause__, _NEVER_SENT):
                current.connect_error = error
            elif isinstance(error, aiohttp.ClientResponseError):  # Its status is made up.
                raise httpx2.RemoteProtocolError(error.message) from None
            raise
        if not options.get("stream"):
            await response.aread()
        if current.keep_body and response.is_closed:
            current.body = response.content
        elif current.keep_body and isinstance(response.stream, httpx2.AsyncByteStream):
            response.stream = _RecordedStream(response.stream, current)
        return response


class _RecordedStream(httpx2.AsyncByteStream):
    """Passes a streamed body on, and copies its start to the attempt."""

    def __init__(self, stream: httpx2.AsyncByteStream, current: Attempt) -> None:
        self._stream, self._attempt = stream, current

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._stream:
            if len(self._attempt.body) < _RECORDED_BYTES:
                self._attempt.body += chunk
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


@asynccontextmanager
async def attempt(*, keep_body: bool = False) -> AsyncIterator[Attempt]:
    """Allow one request inside the block, and release its connection however the block ends."""
    current = Attempt(keep_body)
    token = _attempt.set(current)
    try:
        yield current
    finally:
        _attempt.reset(token)
        if current.response is not None and not current.response.is_closed:
            await current.response.aclose()


@cache
def _proxy_for(scheme: str, host: bytes) -> str | None:
    """The proxy that the environment names for this host, if any."""
    proxies = {} if urllib.request.proxy_bypass(host.decode()) else urllib.request.getproxies()
    proxy = proxies.get(scheme) or proxies.get("all")
    # As curl reads it. An error about an address with no scheme would quote its password.
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


_Route = tuple[asyncio.AbstractEventLoop, str | None]
_transports: dict[_Route, tuple[AiohttpTransport, AsyncGenerator[None]]] = {}


def _leave_transports_to_parent() -> None:
    if _transports:
        forks.leave_to_parent(dict(_transports))
        _transports.clear()


forks.register(in_child=_leave_transports_to_parent)


async def _transport_for(url: httpx2.URL) -> AiohttpTransport:
    """Connections belong to an event loop, so each loop has its own transport for each proxy."""
    proxy = _proxy_for(url.scheme, url.netloc)
    route = asyncio.get_running_loop(), proxy
    if route not in _transports:
        for other in list(_transports):
            if other[0].is_closed():
                _transports.pop(other, None)
        through = httpx2.Proxy(proxy) if proxy else None
        transport = AiohttpTransport(verify=_tls(), proxy=through, client=_new_session)
        closer = _close_at_shutdown(route, transport)
        _transports[route] = transport, closer
        await anext(closer)
    return _transports[route][0]


def _new_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, ssl=_tls(), keepalive_timeout=_IDLE_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        middlewares=[_drop_reason],
    )


async def _drop_reason(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """The transport fails on a status line that is not UTF-8, which would lose the response."""
    response = await send(request)
    response.reason = None
    return response


async def _close_at_shutdown(route: _Route, transport: AiohttpTransport) -> AsyncGenerator[None]:
    """A loop has no exit hook, but `asyncio.run` closes every suspended generator as it ends."""
    pid = os.getpid()
    try:
        yield
    finally:
        if pid == os.getpid():
            _transports.pop(route, None)
            await transport.aclose()
