"""Turns what the model writes into a `Reply`, passing the answer on as it comes."""

from typing import Literal
from uuid import uuid4

from tenuto.messages import Reasoning, Reply, Request, Text, ToolCall
from tenuto.models.backend import OnDelta
from tenuto.models.local.grammar import ANSWER, CALL
from tenuto.usage import Usage


class ReplyReader:
    def __init__(self, request: Request, on_delta: OnDelta | None) -> None:
        self._has_tools = bool(request.tools)
        self._on_delta = on_delta
        self._written = ""
        self._reasoning = ""

    def add(self, text: str, reasoning: str) -> None:
        shown = len(self._answer)
        self._written += text
        self._reasoning += reasoning
        if self._on_delta is None:
            return
        if reasoning:
            self._on_delta("reasoning", reasoning)
        if fresh := self._answer[shown:]:
            self._on_delta("text", fresh)

    def reply(self, finish: Literal["stop", "length"], usage: Usage) -> Reply:
        parts: list[Text | Reasoning | ToolCall] = []
        if self._reasoning:
            parts.append(Reasoning(self._reasoning))
        if self._answer:
            parts.append(Text(self._answer))
        # Half a call is left out: only whole ones are known to fit their tool.
        elif finish == "stop" and self._written.startswith(CALL):
            _, name, arguments = self._written.split(" ", 2)
            parts.append(ToolCall(name, arguments, f"call_{uuid4().hex}"))
        return Reply(tuple(parts), finish, usage)

    @property
    def _answer(self) -> str:
        if not self._has_tools:
            return self._written
        return self._written[len(ANSWER) + 1 :] if self._written.startswith(ANSWER) else ""
