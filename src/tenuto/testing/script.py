"""A model that follows a script."""

import inspect
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from textwrap import shorten
from typing import Any

from tenuto.agents.output import WRAPPER
from tenuto.agents.tools.base import BaseTool
from tenuto.messages import (
    OUTPUT_TOOL,
    Citation,
    Message,
    Prompt,
    Reasoning,
    Reply,
    Request,
    Text,
    ToolCall,
    ToolResult,
)
from tenuto.models.backend import CallFailed, OnDelta
from tenuto.models.model import Model
from tenuto.pricing.prices import Price
from tenuto.runs.definition import Definition
from tenuto.testing.writing import as_model_writes
from tenuto.usage import Usage
from tenuto.values import as_text, drained

Named = str | Definition[Any] | Callable[..., Any]
"""An agent, workflow, tool or function, or its name."""


def name_of(named: Any) -> str:
    return named if isinstance(named, str) else getattr(named, "name", None) or named.__name__


@dataclass(frozen=True, eq=False)
class _Call(ToolCall):
    """Keeps its arguments as objects, since only the request says how the tool wants them."""

    objects: dict[str, Any] = field(default_factory=dict, repr=False)

    def as_asked(self, request: Request) -> ToolCall:
        schema = next((tool.parameters for tool in request.tools if tool.name == self.name), None)
        text = json.dumps(as_model_writes(self.objects, schema)) if schema else self.arguments
        return ToolCall(self.name, text, self.id, self.native)


def call(tool: Any, /, **arguments: Any) -> ToolCall:
    """A scripted call to a tool, function or sub-agent, or to a name."""
    objects = drained(arguments)
    schema = tool.spec.parameters if isinstance(tool, BaseTool) else {}
    return _Call(name_of(tool), json.dumps(as_model_writes(objects, schema)), objects=objects)


def say(
    text: str = "", *calls: ToolCall, reasoning: str = "", citations: Sequence[Citation] = ()
) -> Reply:
    """A scripted reply with more than text."""
    thought = [Reasoning(reasoning)] if reasoning else []
    return Reply((*thought, *([Text(text, tuple(citations))] if text else []), *calls))


def fail(message: str = "Overloaded.", *, retryable: bool = True) -> CallFailed:
    """A scripted rejection by the provider."""
    return CallFailed(message, "rejected", retryable=retryable)


class FakeModel(Model):
    """Gives its replies in order, and remembers what it was asked.

    A reply is text, a value of the agent's output type, a `call`, a list of calls, a `say`, an
    exception, or a function from the `Request` to one of those. A function in last place answers
    every further request.
    """

    def __init__(
        self, *replies: Any, name: str = "fake", price: Price | None = None, retries: int = 2
    ) -> None:
        super().__init__(name, price=price or Price(input=0, output=0), retries=retries)
        self.requests: list[Request] = []
        self.problems: list[AssertionError] = []
        self._replies = replies
        self.prepare()

    def connect(self) -> "_Scripted":
        return _Scripted(self)

    @property
    def prompts(self) -> list[str]:
        """The input of each invocation."""
        # A retry sends the same message again.
        last = {id(r.messages[-1]): r.messages[-1] for r in self.requests}.values()
        return [m.text for m in last if isinstance(m, Prompt) and not m.is_from_loop]

    @property
    def tool_results(self) -> list[ToolResult]:
        """Those in the latest request."""
        messages = self.requests[-1].messages if self.requests else ()
        return [message for message in messages if isinstance(message, ToolResult)]

    def assert_prompted(self, containing: str = "", *, times: int | None = None) -> None:
        __tracebackhide__ = True
        found = sum(containing in prompt for prompt in self.prompts)
        if not found if times is None else found != times:
            wanted = "at least once" if times is None else f"{times} times"
            raise AssertionError(
                f"Expected {self.name} to be prompted with {containing!r} {wanted}, "
                f"and it was {found} times. Its prompts: {self.prompts}"
            )

    def assert_never_prompted(self, containing: str = "") -> None:
        __tracebackhide__ = True
        self.assert_prompted(containing, times=0)

    def next_reply(self, request: Request) -> Any:
        self.requests.append(request)
        if len(self.requests) <= len(self._replies):
            return self._replies[len(self.requests) - 1]
        if self._replies and callable(self._replies[-1]):
            return self._replies[-1]
        self.problems.append(
            AssertionError(
                f"{self.name} has {len(self._replies)} scripted replies, "
                f"and got request number {len(self.requests)}, "
                f"which ends: {shorten(as_text(_content(request.messages[-1])), 500)}"
            )
        )
        raise self.problems[-1]


class _Scripted:
    def __init__(self, model: FakeModel) -> None:
        self._model = model

    async def send(self, request: Request, on_delta: OnDelta | None) -> Reply:
        scripted = self._model.next_reply(request)
        if callable(scripted):
            scripted = scripted(request)
        if inspect.isawaitable(scripted):
            scripted = await scripted
        if isinstance(scripted, BaseException):
            raise scripted
        reply = _as_reply(scripted, request)
        parts = (p.as_asked(request) if isinstance(p, _Call) else p for p in reply.parts)
        reply = replace(reply, parts=tuple(parts))
        for part in reply.parts:
            if on_delta and not isinstance(part, ToolCall):
                for word in re.findall(r"\S+\s*|\s+", part.text):
                    on_delta(part.kind, word)
        return replace(reply, usage=reply.usage or _usage(request, reply))


def _as_reply(scripted: Any, request: Request) -> Reply:
    if isinstance(scripted, Reply):
        return scripted
    calls = scripted if isinstance(scripted, list | tuple) else [scripted]
    if calls and all(isinstance(each, ToolCall) for each in calls):
        return Reply(tuple(calls))
    if request.output is None:
        return Reply((Text(as_text(scripted)),))
    is_wrapped = request.output.get("title") == WRAPPER
    if isinstance(scripted, str) and not is_wrapped:
        return Reply((Text(scripted),))
    answer = {"result": scripted} if is_wrapped else scripted
    return Reply((ToolCall(OUTPUT_TOOL, as_text(as_model_writes(answer, request.output))),))


def _content(message: Message) -> Any:
    return message.content if isinstance(message, ToolResult) else message.text


def _usage(request: Request, reply: Reply) -> Usage:
    """About four characters to a token."""
    said = list(map(_content, request.messages))
    written = as_text([getattr(part, "text", None) or part for part in reply.parts])
    output = min(len(written) // 4, request.max_tokens)
    return Usage(len(request.instructions + as_text(said)) // 4 + 1, output, calls=1)
