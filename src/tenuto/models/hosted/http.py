"""Connections for the provider SDKs: pooled per event loop, and good for one send per attempt."""

import asyncio
import ssl
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any

import httpx2

# An httpx pool inspects each of its connections on every request, so many small pools are faster.
_POOL_SIZE = 16
_OPENING_BYTES = 4096
# Only connecting has a limit of its own. The caller's deadline covers the rest.
_TIMEOUTS = httpx2.Timeout(None, connect=10).as_dict()
_NEVER_SENT = (
    httpx2.ConnectError,
    httpx2.ConnectTimeout,
    httpx2.ProxyError,
    httpx2.UnsupportedProtocol,
)


class SecondSend(Exception):
    """An SDK tried to retry or continue by itself, which no hold would cover."""


@dataclass
class Attempt:
    """What became of one request on the wire."""

    pool: httpx2.AsyncClient
    started: bool = False
    connect_error: Exception | None = None
    response: httpx2.Response | None = None
    body: bytes = b""
    """Kept only if the client asks, and of a stream only the opening."""

    @property
    def may_have_arrived(self) -> bool:
        return self.started and self.connect_error is None


_attempt: ContextVar[Attempt] = ContextVar("tenuto_attempt")


class OneSendClient(httpx2.AsyncClient):
    """The client that an SDK holds. It has no connections, so it belongs to no event loop."""

    def __init__(self, *, keep_body: bool = False) -> None:
        super().__init__(verify=_tls(), timeout=600, trust_env=False)
        self._keep_body = keep_body

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        current = _attempt.get()
        if current.started:
            raise SecondSend("The provider's client tried to send a second request.")
        current.started = True
        request.extensions["timeout"] = _TIMEOUTS
        options["follow_redirects"] = False
        if self._keep_body and options.get("stream"):
            request.headers["accept-encoding"] = "identity"
        try:
            response = current.response = await current.pool.send(request, **options)
        except _NEVER_SENT as error:
            current.connect_error = error
            raise
        if self._keep_body and response.is_closed:
            current.body = response.content
        elif self._keep_body and isinstance(response.stream, httpx2.AsyncByteStream):
            response.stream = _KeepOpening(response.stream, current)
        return response


class _KeepOpening(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream, current: Attempt) -> None:
        self._stream, self._attempt = stream, current

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._stream:
            if len(self._attempt.body) < _OPENING_BYTES:
                self._attempt.body += chunk
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


@asynccontextmanager
async def attempt() -> AsyncIterator[Attempt]:
    """Allow one send, and release its connection however the block ends."""
    in_use = await _pools_of_this_loop()
    pool = next((pool for pool, users in in_use.items() if users < _POOL_SIZE), None)
    pool = pool or httpx2.AsyncClient(verify=_tls())
    in_use[pool] = in_use.get(pool, 0) + 1
    current = Attempt(pool)
    token = _attempt.set(current)
    try:
        yield current
    finally:
        in_use[pool] -= 1
        _attempt.reset(token)
        if current.response is not None and not current.response.is_closed:
            await current.response.aclose()


_Pools = dict[httpx2.AsyncClient, int]
_by_loop: dict[asyncio.AbstractEventLoop, tuple[_Pools, AsyncGenerator[None, None]]] = {}


async def _pools_of_this_loop() -> _Pools:
    loop = asyncio.get_running_loop()
    if loop not in _by_loop:
        for other in list(_by_loop):
            if other.is_closed():
                _by_loop.pop(other, None)
        pools: _Pools = {}
        closer = _close_at_shutdown(pools)
        _by_loop[loop] = pools, closer
        await anext(closer)
    return _by_loop[loop][0]


async def _close_at_shutdown(pools: _Pools) -> AsyncGenerator[None, None]:
    """A loop has no exit hook, but `asyncio.run` closes every suspended generator as it ends."""
    loop = asyncio.get_running_loop()
    try:
        yield
    finally:
        _by_loop.pop(loop, None)
        for pool in list(pools):
            await pool.aclose()


@cache
def _tls() -> ssl.SSLContext:
    return httpx2.create_ssl_context()
