"""An agent's calls to its models: what is stored of each request, and what is held for it."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, Literal

from tenuto.agents.middleware import Middleware, call_through
from tenuto.errors import ModelError
from tenuto.events import ReasoningDelta, TextDelta
from tenuto.execution import Runnable, Scope
from tenuto.execution.executor import execute
from tenuto.execution.metering import MeteredResult, send_metered
from tenuto.journal.queries import history
from tenuto.messages import (
    MESSAGES,
    OUTPUT_TOOL,
    REPLIES,
    Attachment,
    Message,
    Prompt,
    Reply,
    Request,
)
from tenuto.models.backend import CallFailed, OnDelta, sanitize
from tenuto.models.model import Model
from tenuto.nodes import Blob, Node, kinds, paths
from tenuto.nodes.details import ModelCallDetail
from tenuto.pricing.bounds import Anchor, is_text
from tenuto.pricing.margins import TokenBound
from tenuto.values import Saved, clean_text, jsonable

_FILE_LEFT_OUT = "A file in these results cannot be shown to you: your provider refused it."


@dataclass(frozen=True)
class _Stored:
    """A request as blobs."""

    request: Request
    link: Blob
    preamble: dict[str, Blob]

    @property
    def refs(self) -> dict[str, str]:
        return {name: blob.hash for name, blob in self.preamble.items()}


class ModelCalls:
    """The model calls of one invocation of an agent.

    Each request is stored and measured as the last one plus its new messages, so the work per call
    does not grow.
    """

    def __init__(self, agent: str, models: Sequence[Model]) -> None:
        self._agent = agent
        self._models = models
        self._last: _Stored | None = None
        self._anchors: dict[str | None, Anchor] = {}
        self._known: dict[int, tuple[Message, Blob]] = {}
        self._unsaved: set[Blob] = set()
        self._refused: list[Message] = []

    def reuse_output(self, message: Message, node: Node | None) -> None:
        """Note that this message is already stored as that node's output."""
        if node and node.output:
            self._known[id(message)] = message, node.output

    async def call(self, scope: Scope, path: str, request: Request) -> Reply:
        """If a provider refuses a request that has files from tools, it is sent without them."""
        try:
            return await self._call(scope, path, self._without_refused(request))
        except ModelError as error:
            files = [m for m in request.messages if _is_tool_files(m) and m not in self._refused]
            if not (files and isinstance(error.__cause__, CallFailed)):
                raise
        self._refused += files
        return await self._call(scope, path, self._without_refused(request))

    def _without_refused(self, request: Request) -> Request:
        if not self._refused:
            return request
        messages = (_without_media(m) if m in self._refused else m for m in request.messages)
        return replace(request, messages=tuple(messages))

    async def _call(self, scope: Scope, path: str, request: Request) -> Reply:
        stored = self._store(request)
        unsaved = list(self._unsaved)
        node = scope.tree.get(path)
        if node is None or node.status != "completed" or node.reopened:
            node = await self._send(scope, path, stored, unsaved)
        reply = REPLIES.load(node.result)
        self.reuse_output(reply, node)
        # A replayed call may have been sent by other code, with another prompt.
        if node.input == stored.link and node.refs == stored.refs:
            self._unsaved.difference_update(unsaved)
            if reply.usage:
                sent, tokens = len(request.messages), reply.usage.input_tokens
                self._anchors[node.model] = Anchor(sent, tokens, request.allow_tools)
        return reply

    def _store(self, request: Request) -> _Stored:
        last = self._last
        sent = len(last.request.messages) if last else 0
        extends = last is not None and request.messages[:sent] == last.request.messages
        if last and _preamble_of(request) == _preamble_of(last.request):
            preamble = last.preamble
        else:
            parts = _preamble_of(request).items()
            preamble = {name: Blob.of(jsonable(part), f"The {name}") for name, part in parts}
            self._unsaved.update(preamble.values())
        if not (last and extends and preamble is last.preamble):
            self._anchors.clear()
        added = [self._blob(message) for message in request.messages[sent if extends else 0 :]]
        link = history.link(last.link if last and extends else None, added)
        self._unsaved.add(link)
        self._last = _Stored(request, link, preamble)
        return self._last

    def _blob(self, message: Message) -> Blob:
        if id(message) not in self._known:
            blob = Blob.of(MESSAGES.dump(message), "A message")
            self._known[id(message)] = message, blob
            self._unsaved.add(blob)
        return self._known[id(message)][1]

    async def _send(self, scope: Scope, path: str, stored: _Stored, unsaved: list[Blob]) -> Node:
        request = stored.request

        def describe(call: Node) -> None:
            call.input, call.refs = stored.link, stored.refs
            call.detail.update(
                ModelCallDetail(
                    allow_tools=request.allow_tools,
                    max_tokens=request.max_tokens,
                    timeout=request.timeout,
                    cache=request.cache,
                )
            )
            if not request.cache_messages:
                call.detail.cache_messages = False

        def on_delta(kind: Literal["text", "reasoning"], text: str) -> None:
            event = TextDelta if kind == "text" else ReasoningDelta
            scope.emit(event(path=path, agent=self._agent, text=clean_text(text)))

        listener = on_delta if scope.is_watched and not scope.is_muted else None
        candidates = [
            _ChatRequest(m, request, self._anchors.get(m.name), listener) for m in self._models
        ]
        return await send_metered(
            scope, path, candidates, describe, caller=self._agent, content=unsaved, request=request
        )


def _is_tool_files(message: Message) -> bool:
    if not (isinstance(message, Prompt) and message.is_from_loop):
        return False
    return any(map(_is_media, message.content))


def _is_media(item: str | Attachment) -> bool:
    return isinstance(item, Attachment) and not is_text(item)


def _without_media(message: Message) -> Message:
    assert isinstance(message, Prompt)
    content = tuple(_FILE_LEFT_OUT if _is_media(item) else item for item in message.content)
    return replace(message, content=content)


def _preamble_of(request: Request) -> dict[str, object]:
    return {"instructions": request.instructions, "tools": request.tools, "output": request.output}


@dataclass(eq=False)
class _ChatRequest:
    model: Model
    request: Request
    anchor: Anchor | None
    on_delta: OnDelta | None

    @property
    def timeout(self) -> float:
        return self.request.timeout

    async def bound(self, *, exact: bool) -> TokenBound:
        await self.model._prepare_in_thread()  # That settles its address.
        request, anchor = self.request, self.anchor
        tokens = self.model.bound(request, anchor)
        if exact or any(map(_has_document, request.messages[anchor.messages if anchor else 0 :])):
            tokens = min(tokens, await self.model.count(request) or tokens)
        return TokenBound(tokens, request.max_tokens, anchor.input_tokens if anchor else 0)

    def price(self, input_tokens: int, output_tokens: int) -> int:
        return self.model.worst_case(input_tokens, output_tokens, cache=self.request.cache)

    @property
    def price_sample(self) -> int:
        return self.model.worst_case(1000, 1)

    async def send(self) -> MeteredResult:
        answer = await self.model.send(self.request, self.on_delta)
        reply = answer.reply
        starts_tools = any(call.name != OUTPUT_TOOL for call in reply.tool_calls)
        return MeteredResult(Blob.of(REPLIES.dump(reply)), reply.usage, answer.cost, starts_tools)


def _has_document(message: Message) -> bool:
    """A PDF's size says nothing about its tokens."""
    return isinstance(message, Prompt) and any(
        isinstance(item, Attachment) and not (is_text(item) or item.media_type.startswith("image/"))
        for item in message.content
    )


async def take_turn(
    scope: Scope, path: str, request: Request, calls: ModelCalls, middleware: Sequence[Middleware]
) -> Reply:
    """The model's reply to this request, after any middleware."""
    saved = scope.tree.get(path)
    # A turn that has begun keeps its form, even if a deploy has added or removed middleware.
    keeps_form = saved and (saved.kind == kinds.TURN or (saved.is_settled and saved.output))
    is_wrapped = saved.kind == kinds.TURN if saved and keeps_form else bool(middleware)
    if not is_wrapped:
        return await calls.call(scope, path, request)
    reply: Reply = await execute(scope, path, _WrappedTurn(calls, middleware), request)
    return reply


class _WrappedTurn(Runnable):
    """Saves the reply as the middleware left it, so that a replay need not run that again."""

    kind = name = kinds.TURN
    output_codec = REPLIES

    def __init__(self, calls: ModelCalls, middleware: Sequence[Middleware]) -> None:
        self._calls = calls
        self._middleware = middleware

    def accept(self, input: Any) -> Saved:
        return Saved(None)  # Each call stores the request that it sent.

    async def execute(self, scope: Scope, input: Request) -> Reply:
        numbers = count(1)
        # The agent's own calls may stream. Those of an agent that middleware consults never do.
        own, scope.is_muted = copy(scope), True
        exchanges: list[tuple[Request, Reply]] = []

        async def call(request: Request) -> Reply:
            path = scope.path_to(paths.numbered("call", next(numbers)))
            exchanges.append((request, reply := await self._calls.call(own, path, request)))
            return reply

        reply = await call_through(scope, self._middleware, "model", input, call)
        chosen = (request for request, each in exchanges if each.tool_calls == reply.tool_calls)
        sent = next(chosen, exchanges[-1][0] if exchanges else input)
        scope.node.detail.offered = [tool.name for tool in sent.tools if sent.allow_tools]
        return sanitize(reply, input.messages)
