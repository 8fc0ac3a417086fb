"""Bedrock's Converse API, with boto's requests sent through Tenuto's own HTTP client.

boto signs and parses in a worker thread. Left to send as well, it would pass by the guard against
a second request, and nobody could tell whether a failed call had left.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

import httpx2
from anyio.to_thread import current_default_thread_limiter
from botocore import UNSIGNED
from botocore.awsrequest import AWSResponse
from botocore.config import Config
from pydantic_ai.messages import ModelResponse
from pydantic_ai.models import StreamedResponse
from pydantic_ai.models.bedrock import BedrockConverseModel
from pydantic_ai.providers.bedrock import BedrockProvider

from tenuto.models.providers.base import Endpoint

T = TypeVar("T")


class _Call:
    """Lets boto's thread use the caller's event loop, for as long as the caller waits."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Future[Any]] = set()
        self._ended = False

    def run(self, work: Callable[[], Awaitable[T]]) -> T:
        return asyncio.run_coroutine_threadsafe(self._run(work), self._loop).result()

    async def _run(self, work: Callable[[], Awaitable[T]]) -> T:
        if self._ended:  # Its hold may be released already, so nothing more can be sent.
            raise ConnectionAbortedError
        task = asyncio.ensure_future(work())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return await task

    def end(self) -> None:
        self._ended = True
        for task in self._tasks:
            task.cancel()


_call: ContextVar[_Call] = ContextVar("tenuto_converse_call")


@contextmanager
def _calling() -> Iterator[None]:
    call = _Call()
    token = _call.set(call)
    # The call takes one of AnyIO's 40 threads, which a web app needs too. Allow one more meanwhile.
    threads = current_default_thread_limiter()
    threads.total_tokens += 1
    try:
        yield
    finally:
        threads.total_tokens -= 1
        call.end()
        _call.reset(token)


class _Body:
    """A response's body, with the methods that boto reads one by."""

    def __init__(self, call: _Call, response: httpx2.Response) -> None:
        self._call, self._chunks = call, response.aiter_bytes()

    def stream(self) -> Iterator[bytes]:
        while (chunk := self._call.run(lambda: anext(self._chunks, None))) is not None:
            yield chunk

    def close(self) -> None:
        """Nothing to do: the attempt releases its own connection."""


def _send(endpoint: Endpoint, request: Any, **_: Any) -> Any:
    call, headers = _call.get(), dict(request.headers)
    if endpoint.key:
        headers["Authorization"] = f"Bearer {endpoint.key}"
    outgoing = httpx2.Request(request.method, request.url, headers=headers, content=request.body)
    response = call.run(partial(endpoint.http.send, outgoing, stream=request.stream_output))
    body = _Body(call, response)
    return AWSResponse(request.url, response.status_code, dict(response.headers), body)


class _ConverseModel(BedrockConverseModel):
    # The caller enforces the timeout, so there is no need for a warning that boto does not.
    unsupported_settings = BedrockConverseModel.unsupported_settings - {"timeout"}

    async def request(self, *arguments: Any, **named: Any) -> ModelResponse:
        with _calling():
            return await super().request(*arguments, **named)

    @asynccontextmanager
    async def request_stream(
        self, *arguments: Any, **named: Any
    ) -> AsyncIterator[StreamedResponse]:
        with _calling():
            async with super().request_stream(*arguments, **named) as stream:
                yield stream


def converse_model(endpoint: Endpoint, session: Any) -> BedrockConverseModel:
    """A model that makes one request per call. `session` is boto3's, and has the credentials."""
    config = Config(
        retries={"total_max_attempts": 1},
        signature_version=UNSIGNED if endpoint.key else "v4",
        defaults_mode="legacy",  # "auto" would ask the instance's metadata service.
    )
    client = session.client(
        "bedrock-runtime", region_name=endpoint.region, endpoint_url=endpoint.url, config=config
    )
    client.meta.events.register("before-send", partial(_send, endpoint))
    return _ConverseModel(endpoint.model, provider=BedrockProvider(bedrock_client=client))
