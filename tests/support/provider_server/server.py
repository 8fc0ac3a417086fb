"""The HTTP side: plain asyncio streams, so that a test can cut a connection at any point."""

import asyncio
import inspect
import json
import threading
from collections.abc import Callable
from concurrent.futures import Future
from decimal import Decimal
from typing import Any, Self

from . import anthropic, chat, clouds, dialects, embeddings, gemini, responses
from .billing import Outcome, input_tokens, settle
from .cache import PrefixCache
from .ollama import Ollama
from .rules import Event, check_history
from .script import BadRequest, Reject, Say, Seen
from .window import Window, refusal

_FORMATS = {"/messages": anthropic, "/responses": responses, "/chat/": chat, "/models/": gemini}
_COUNTERS = ("/count_tokens", "/input_tokens", ":countTokens")
_STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\ntransfer-encoding: chunked\r\n\r\n"
_STREAM_END = b"0\r\n\r\n"


class ProviderServer:
    """Answers each request with `respond(seen)`: a string, a `Say` or a `Reject`.

    `respond` runs on the server's event loop, so one that waits must be async. If it raises, the
    client gets a 400 and the `with` block raises the error on exit. An answer is billed in full
    as soon as `respond` returns it, whether or not the client stays to read it. One that needs
    more than the request's output limit is cut there.

    Args:
        respond: The script.
        window: A longer request is refused, and `respond` does not see it.
        cache: Whether to keep a prefix cache, and bill its reads and writes.
        ollama: Answer Ollama's own routes, and drop messages as it does.
        bytes_per_token: How text is counted.
        record: Whether to fill `requests`, which for long histories takes much memory.
    """

    def __init__(
        self,
        respond: Callable[[Seen], Any] = lambda seen: "Hello.",
        *,
        window: Window | None = None,
        cache: bool = False,
        ollama: Ollama | None = None,
        bytes_per_token: float = 4,
        record: bool = True,
    ) -> None:
        self.respond, self.window, self.ollama = respond, window, ollama
        self.cache = PrefixCache() if cache else None
        self.bytes_per_token, self.record = bytes_per_token, record
        self.overflows = 0
        """How many requests were refused as too long."""
        self.requests: list[Seen] = []
        """Every valid request for an answer, rejected ones included."""
        self.counted: list[Seen] = []
        """Requests to count tokens, which are free."""
        self.embed: Callable[[embeddings.ToEmbed], Any] = embeddings.vectors_for
        """Like `respond`, for embeddings: returns the vectors or a `Reject`."""
        self.embedded: list[embeddings.ToEmbed] = []
        """Every valid request for embeddings, rejected ones included."""
        self.bill = Decimal(0)
        """For everything, embeddings included."""
        self.embeddings_bill = Decimal(0)
        self.has_flex = True
        """Whether a request for OpenAI's flex tier is served in it, at half price."""
        self.connections = 0
        self.abandoned = threading.Event()
        """Set once a client has closed a hanging connection."""
        self._errors: list[Exception] = []

    @property
    def env(self) -> dict[str, str]:
        return {
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_API_KEY": "dummy-anthropic-key",
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "OPENAI_API_KEY": "dummy-openai-key",
            "GOOGLE_GEMINI_BASE_URL": self.url,
            "GOOGLE_API_KEY": "dummy-google-key",
            "OLLAMA_BASE_URL": f"{self.url}/v1",
            **dialects.environment(self.url),
        }

    def __enter__(self) -> Self:
        started: Future[int] = Future()
        self._thread = threading.Thread(target=asyncio.run, args=[self._run(started)], daemon=True)
        self._thread.start()
        self.url = f"http://127.0.0.1:{started.result(timeout=30)}"
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()
        if self._errors:
            raise self._errors[0]

    async def _run(self, started: Future[int]) -> None:
        self._loop, self._stopping = asyncio.get_running_loop(), asyncio.Event()
        listener = await asyncio.start_server(self._converse, "127.0.0.1", 0, backlog=4096)
        started.set_result(listener.sockets[0].getsockname()[1])
        await self._stopping.wait()
        listener.close()

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.connections += 1
        try:
            while await self._answer(reader, writer):
                await writer.drain()
        except (asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            pass  # The client left, or the server is stopping.
        except Exception as error:
            self._errors.append(error)
        finally:
            writer.close()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bool:
        """Serve one request, and say whether the connection stays open."""
        target, headers, body = await _read_request(reader)
        path = target.partition("?")[0]
        if path == clouds.TOKEN_ROUTE:
            return _send_json(writer, 200, clouds.ENTRA_TOKEN)
        if self.ollama and path.startswith("/api/"):
            answer = self.ollama.answer(path.removeprefix("/api/"), json.loads(body or "{}"))
            return _send_json(writer, 503 if self.ollama.is_busy else 200, answer)
        if path.endswith(embeddings.ROUTES):
            return await self._answer_embeddings(writer, path, headers, body)
        wire = next((module for mark, module in _FORMATS.items() if mark in path), None)
        if (wire := clouds.wire_for(path) or wire) is None:
            return _send_json(writer, 404, {"error": {"message": f"No route for {path}."}})
        try:
            seen = wire.read(path, json.loads(body))
            seen.headers, seen.target = headers, target
            seen.bytes_per_token = self.bytes_per_token
            seen.model = clouds.DEPLOYMENTS.get(seen.model, seen.model)
            check_history(seen)
        except (BadRequest, KeyError, ValueError) as error:
            return _send_json(writer, 400, wire.error(400, repr(error), None))
        if path.endswith(_COUNTERS):
            self.counted += [seen] if self.record else []
            return _send_json(writer, 200, wire.counted(input_tokens(seen)))

        self.requests += [seen] if self.record else []
        if self.ollama:
            self.ollama.trim(seen)
        too_long = self.window and refusal(seen, self.window)
        self.overflows += bool(too_long)
        if too_long and seen.stream and self.window.in_stream:
            return _stream_rejection(writer, wire, too_long)
        said = too_long or await self._ask_script(self.respond, seen)
        if isinstance(said, Reject):
            return _send_rejection(writer, wire, said)
        outcome = settle(seen, said, self.cache.use(seen) if self.cache else (0, 0))
        outcome.factor *= clouds.surcharge(path)
        if self.has_flex and seen.body.get("service_tier") == "flex":
            wire, outcome.factor = clouds.in_flex_tier(wire), outcome.factor / 2
        self.bill += outcome.price
        if said.delay:
            await asyncio.sleep(said.delay)
        if seen.stream:
            await _stream(writer, wire, outcome)
        elif not (said.cut or said.hang):
            _send_json(writer, 200, wire.write(outcome))
        if said.hang:
            try:
                await reader.read()
            finally:
                self.abandoned.set()
        return not (said.cut or said.hang)

    async def _answer_embeddings(
        self, writer: asyncio.StreamWriter, path: str, headers: dict[str, str], body: bytes
    ) -> bool:
        wire = gemini if "/models/" in path else chat
        try:
            asked = embeddings.read(path, json.loads(body))
        except (BadRequest, KeyError, ValueError) as error:
            return _send_json(writer, 400, wire.error(400, repr(error), None))
        asked.headers = headers
        self.embedded.append(asked)
        said = await self._ask_script(self.embed, asked)
        if isinstance(said, Reject):
            return _send_rejection(writer, wire, said)
        self.bill += asked.price
        self.embeddings_bill += asked.price
        return _send_json(writer, 200, embeddings.write(asked, said))

    async def _ask_script(self, script: Callable[[Any], Any], seen: Any) -> Any:
        try:
            said = script(seen)
            said = await said if inspect.isawaitable(said) else said
        except Exception as error:
            self._errors.append(error)
            return Reject(400, message=f"The test's respond() raised {error!r}")
        return Say(said) if isinstance(said, str) else said


async def _read_request(reader: asyncio.StreamReader) -> tuple[str, dict[str, str], bytes]:
    first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").strip().split("\r\n")
    headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}
    body = await reader.readexactly(int(headers.get("content-length", 0)))
    return first.split()[1], headers, body


def _send_json(
    writer: asyncio.StreamWriter, status: int, data: dict, retry_after: float | None = None
) -> bool:
    body = json.dumps(data).encode()
    head = f"HTTP/1.1 {status} -\r\ncontent-type: application/json\r\ncontent-length: {len(body)}"
    if retry_after is not None:
        head += f"\r\nretry-after: {retry_after:g}"
    writer.write(f"{head}\r\n\r\n".encode() + body)
    return True


def _send_rejection(writer: asyncio.StreamWriter, wire: Any, said: Reject) -> bool:
    error = wire.error(said.status, said.message, said.code)
    return _send_json(writer, said.status, error, said.retry_after)


def _stream_rejection(writer: asyncio.StreamWriter, wire: Any, said: Reject) -> bool:
    error = wire.error(said.status, said.message, said.code)
    events = [Event(error, "error" if wire is anthropic else None)]
    if wire is responses:
        events = responses.failed(error)
    data = b"".join(map(_frame, events))
    writer.write(_STREAM_HEAD % b"text/event-stream" + b"%x\r\n%b\r\n" % (len(data), data))
    writer.write(_STREAM_END)
    return True


async def _stream(writer: asyncio.StreamWriter, wire: Any, outcome: Outcome) -> None:
    say, events = outcome.say, list(wire.stream(outcome))
    if stop_after := say.cut or say.hang:
        ends = [n + 1 for n, event in enumerate(events) if event.is_text][:stop_after]
        events = events[: ends[-1] if ends else min(1, len(events) - 1)]
    binary = b"application/vnd.amazon.eventstream"
    writer.write(_STREAM_HEAD % (binary if hasattr(wire, "frame") else b"text/event-stream"))
    for event in events:
        if event.is_text and say.chunk_delay:
            await asyncio.sleep(say.chunk_delay)
        data = getattr(wire, "frame", _frame)(event)
        writer.write(b"%x\r\n%b\r\n" % (len(data), data))
        await writer.drain()
    if not stop_after or say.end_cleanly:
        writer.write(_STREAM_END)


def _frame(event: Event) -> bytes:
    data = event.data if isinstance(event.data, str) else json.dumps(event.data)
    return ((f"event: {event.name}\n" if event.name else "") + f"data: {data}\n\n").encode()
