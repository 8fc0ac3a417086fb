"""Sends the SDKs' requests through aiohttp, which takes less CPU than their own stack."""

import asyncio
import contextlib
import os
import ssl
import urllib.request
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from functools import cache

import aiohttp
import httpx2
from yarl import URL

from tenuto import forks

# Only connecting has a limit of its own. The caller's deadline covers the rest.
_TIMEOUT = aiohttp.ClientTimeout(total=None, connect=10)
# A request on a connection that the server is just closing would be booked as possibly billed.
_IDLE_SECONDS = 5
_NEVER_SENT = (
    aiohttp.ClientConnectorError,
    aiohttp.ClientHttpProxyError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.InvalidURL,
)


@cache
def tls() -> ssl.SSLContext:
    return httpx2.create_ssl_context()


async def send(request: httpx2.Request) -> httpx2.Response:
    """Returns once the headers are in. Raises `ConnectError` only if nothing was sent."""
    url, session = URL(str(request.url), encoded=True), await _session_of_this_loop()
    with _as_httpx_errors():
        response = await session.request(
            request.method,
            url,
            headers=[(name.decode(), value.decode()) for name, value in request.headers.raw],
            data=await request.aread(),
            proxy=_proxy_for(url.scheme, url.host_port_subcomponent or ""),
            allow_redirects=False,
        )
    return httpx2.Response(
        response.status, headers=response.raw_headers, stream=_Body(response), request=request
    )


class _Body(httpx2.AsyncByteStream):
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with _as_httpx_errors():
            async for chunk in self._response.content.iter_any():
                yield chunk

    async def aclose(self) -> None:
        self._response.release()  # A connection with unread data is closed, not kept.


@contextlib.contextmanager
def _as_httpx_errors() -> Iterator[None]:
    try:
        yield
    except _NEVER_SENT as error:
        # A proxy's refusal would otherwise quote its address, password included.
        refused = isinstance(error, aiohttp.ClientHttpProxyError)
        raise httpx2.ConnectError("the proxy refused" if refused else str(error)) from None
    except aiohttp.ClientError as error:
        raise httpx2.ReadError(str(error) or type(error).__name__) from None


@cache
def _proxy_for(scheme: str, host: str) -> str | None:
    """aiohttp can look this up itself, but does so in a thread for every request."""
    proxies = {} if urllib.request.proxy_bypass(host) else urllib.request.getproxies()
    return proxies.get(scheme) or proxies.get("all")


_sessions: dict[
    asyncio.AbstractEventLoop, tuple[aiohttp.ClientSession, AsyncGenerator[None, None]]
] = {}


def _leave_sessions_to_parent() -> None:
    if _sessions:
        forks.leave_to_parent(dict(_sessions))
        _sessions.clear()


forks.register(in_child=_leave_sessions_to_parent)


async def _session_of_this_loop() -> aiohttp.ClientSession:
    loop = asyncio.get_running_loop()
    if loop not in _sessions:
        for other in list(_sessions):
            if other.is_closed():
                _sessions.pop(other, None)
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=tls(), keepalive_timeout=_IDLE_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=_TIMEOUT,
            auto_decompress=False,
        )
        closer = _close_at_shutdown(session)
        _sessions[loop] = session, closer
        await anext(closer)
    return _sessions[loop][0]


async def _close_at_shutdown(session: aiohttp.ClientSession) -> AsyncGenerator[None, None]:
    """A loop has no exit hook, but `asyncio.run` closes every suspended generator as it ends."""
    loop, pid = asyncio.get_running_loop(), os.getpid()
    try:
        yield
    finally:
        if pid == os.getpid():
            _sessions.pop(loop, None)
            await session.close()
