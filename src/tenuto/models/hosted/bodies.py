"""Reads a response's body on its way to an SDK, for its bill and for errors sent as successes."""

import json
from collections.abc import AsyncIterator, Callable
from typing import Any

import httpx2

from tenuto.models.hosted.billing import Bill
from tenuto.models.hosted.completions import CompletionReader, Json, is_failed_generation

_JSON = "application/json"
_LONGEST_ERROR = 16_384
_ERROR_STATUSES = {"rate_limit_exceeded": 429, "rate_limit_error": 429, "insufficient_quota": 429}
_ABOUT_THE_BODY = (b"content-encoding", b"content-length", b"content-type", b"transfer-encoding")


class BodyReader:
    """Reads the response to one request.

    Args:
        max_tokens: The request's output cap, if it has one.
    """

    def __init__(self, max_tokens: int | None = None) -> None:
        self.bill = Bill()
        """Filled in for OpenAI's two formats only."""
        self.completion = CompletionReader(self.bill, max_tokens)

    async def read(self, response: httpx2.Response, *, streamed: bool) -> httpx2.Response:
        """Return the response that the SDK is to see."""
        path = response.request.url.path
        is_chat, is_responses = path.endswith("/chat/completions"), path.endswith("/responses")
        if not (is_chat or is_responses):  # Anthropic's SDK asks for every body as a stream.
            if streamed and not response.headers.get("content-type", "").startswith(_JSON):
                return response
        elif streamed and response.is_success:
            events = _Events(response, self._chat_event if is_chat else self._responses_event)
            return _copy(response, 200, "text/event-stream", stream=events)
        content = await response.aread()
        if not (is_chat or is_responses or len(content) < _LONGEST_ERROR):
            return response
        data = _parse(content)
        if is_chat and streamed and is_failed_generation(data):
            return _copy(response, 200, "text/event-stream", content=self._chat_event(content))
        if is_chat and data and (response.is_success or is_failed_generation(data)):
            data = self.completion.whole(data)
            if not data.get("error"):
                return _copy(response, 200, _JSON, content=_encode(data))
        elif is_responses and response.is_success:
            self.bill.read(data.get("usage"))
        if response.is_success and not self.bill.is_reported and (status := _error_status(data)):
            return _copy(response, status, _JSON, content=content)
        return response

    def _chat_event(self, payload: bytes) -> bytes:
        if payload.startswith(b"[DONE]"):
            last = self.completion.last_chunk()
            return (_event(_encode(last)) if last else b"") + _event(payload)
        if not (data := _parse(payload)):
            return _event(payload)
        choices = data.get("choices")
        first = choices[0] if isinstance(choices, list) and choices else None
        if isinstance(first, dict) and "message" in first and "delta" not in first:
            data = self.completion.whole(data)  # The server does not stream.
            data["object"] = "chat.completion.chunk"
            for choice in data["choices"]:
                choice["delta"] = choice.pop("message")
                for index, call in enumerate(choice["delta"].get("tool_calls") or ()):
                    call["index"] = index
            return _event(_encode(data))
        return _event(_encode(self.completion.chunk(data)))

    def _responses_event(self, payload: bytes) -> bytes:
        if b'"usage"' in payload and isinstance(whole := _parse(payload).get("response"), dict):
            self.bill.read(whole.get("usage"))
        return _event(payload)


class _Events(httpx2.AsyncByteStream):
    """Passes the data of each server-sent event through `rewrite`."""

    def __init__(self, response: httpx2.Response, rewrite: Callable[[bytes], bytes]) -> None:
        self._response, self._rewrite = response, rewrite

    async def __aiter__(self) -> AsyncIterator[bytes]:
        data: list[bytes] = []
        is_plain_json = False  # Such as an error, sent in place of a stream.
        async for line in self._lines():
            is_plain_json = is_plain_json or line.startswith(b"{")
            if is_plain_json or line.startswith(b"data:"):
                data.append(line.removeprefix(b"data:").strip())
            elif data and not line:
                yield self._rewrite(b" ".join(data))
                data = []
        rest = b" ".join(data)
        if rest.startswith(b"[DONE]") or _parse(rest):
            yield self._rewrite(rest)

    async def _lines(self) -> AsyncIterator[bytes]:
        """Split as bytes, since text would also split at separators that JSON leaves unescaped."""
        pending = b""
        async for chunk in self._response.aiter_bytes():
            lines = (pending + chunk).splitlines(keepends=True)
            pending = lines.pop() if lines and not lines[-1].endswith(b"\n") else b""
            for line in lines:
                yield line.rstrip(b"\r\n")
        yield pending

    async def aclose(self) -> None:
        await self._response.aclose()


def _error_status(data: Json) -> int | None:
    """The status that an error belongs under, if the body is an error and nothing else."""
    error = data.get("error")
    if not isinstance(error, dict) or any(map(data.get, ("choices", "output", "candidates"))):
        return None
    for mark in (str(error.get(key)) for key in ("code", "status", "type")):
        status = int(mark) if mark.isdecimal() else _ERROR_STATUSES.get(mark)
        if status and is_refusal(status):
            return status
    return None


def is_refusal(status: int) -> bool:
    """Whether a status inside a successful response means that the model never began."""
    return (400 <= status < 500 and status != 408) or status in (503, 529)


def _copy(response: httpx2.Response, status: int, kind: str, **body: Any) -> httpx2.Response:
    headers = [pair for pair in response.headers.raw if pair[0].lower() not in _ABOUT_THE_BODY]
    return httpx2.Response(
        status,
        headers=[*headers, (b"content-type", kind.encode())],
        request=response.request,
        extensions=response.extensions,
        **body,
    )


def _parse(content: bytes) -> Json:
    try:
        data = json.loads(content.decode(errors="replace"), strict=False)
    except (ValueError, RecursionError):
        return {}
    return data if isinstance(data, dict) else {}


def _encode(data: Json) -> bytes:
    return json.dumps(data).encode()


def _event(payload: bytes) -> bytes:
    return b"data: " + payload + b"\n\n" if payload else b""
