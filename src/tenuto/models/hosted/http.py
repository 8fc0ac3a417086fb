"""The HTTP client that a provider's SDK is given. It sends one request per attempt."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import httpx2

from tenuto.models.hosted import transport

_RECORDED_BYTES = 4096


class SecondSend(Exception):
    """An SDK tried to retry or continue by itself, which no hold would cover."""


@dataclass
class Attempt:
    """What became of one request on the connection."""

    keep_body: bool
    started: bool = False
    connect_error: Exception | None = None
    response: httpx2.Response | None = None
    body: bytes = b""
    """With `keep_body`, the response's raw body, or the start of a streamed one."""

    @property
    def may_have_arrived(self) -> bool:
        return self.started and self.connect_error is None


_attempt: ContextVar[Attempt] = ContextVar("tenuto_attempt")


class OneSendClient(httpx2.AsyncClient):
    """The client that an SDK holds. It has no connections, so it belongs to no event loop."""

    def __init__(self) -> None:
        super().__init__(verify=transport.tls(), timeout=600, trust_env=False)

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        current = _attempt.get()
        if current.started:
            raise SecondSend("The provider's client tried to send a second request.")
        current.started = True
        if current.keep_body and options.get("stream"):
            request.headers["accept-encoding"] = "identity"
        try:
            response = current.response = await transport.send(request)
        except httpx2.ConnectError as error:
            current.connect_error = error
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
