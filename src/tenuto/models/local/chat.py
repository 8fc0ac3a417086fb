"""The plain-text format in which a local model is prompted, constrained and read.

A request becomes alternating turns of text, which any chat template accepts. Where tools are
listed, a grammar makes the reply one call or an answer, and its first word says which:

    Tool: lookup_order {"order_id": 4471}
    Answer: It shipped on Monday.

That needs nothing from the model's chat template, and an answer streams with no unescaping.
"""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, Literal, NamedTuple
from uuid import uuid4

from tenuto.messages import (
    OUTPUT_TOOL,
    Attachment,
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
from tenuto.usage import Usage
from tenuto.values import as_text, clean_text

CALL = "Tool:"
ANSWER = "Answer:"

# Fixed separators leave no whitespace to spend tokens on. `lenient` passes over the keywords that
# a grammar cannot express, which validation still checks afterwards.
_JSON_STYLE = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,
    "lenient": True,
}
_LARGEST_INTEGER = 2**53 - 1
_UNSUPPORTED_PATTERN = re.compile(r"\(\?<?[=!]|\\[1-9bB]")  # Look-around and back-references.
_SUBSCHEMA_KEYS = {"items", "prefixItems", "additionalProperties", "anyOf", "oneOf"}
_NAMED_SUBSCHEMA_KEYS = {"properties", "patternProperties", "$defs", "definitions"}
_TEXT_FORMATS = ("json", "xml", "yaml", "toml", "javascript", "sql")


class Turn(NamedTuple):
    """One message of a chat, as plain text."""

    role: Literal["system", "user", "assistant"]
    text: str


def chat_for(request: Request) -> list[Turn]:
    """The request as turns that alternate, and that begin and end with the user's."""
    history = [_turn(message, request) for message in request.messages]
    if not history or history[0].role != "user":
        history.insert(0, Turn("user", "Begin."))
    if history[-1].role != "user":
        history.append(Turn("user", "Go on."))
    system = [Turn("system", text) for text in _instructions(request) if text]
    return _merge([*system, *history])


def without_system_turn(chat: list[Turn]) -> list[Turn]:
    """Fold the system turn into the user's first, for a template that refuses one."""
    return _merge(Turn("user", turn.text) if turn.role == "system" else turn for turn in chat)


def _merge(turns: Iterable[Turn]) -> list[Turn]:
    return [
        Turn(role, clean_text("\n\n".join(turn.text for turn in same)))
        for role, same in groupby(turns, lambda turn: turn.role)
    ]


def _instructions(request: Request) -> Iterator[str]:
    """The system prompt. A grammar only forbids, so the tools and schema are described too."""
    yield request.instructions
    if request.tools:
        yield "You have these tools:\n" + "\n".join(
            f"- {tool.name}: {tool.description} Arguments: {_compact(tool.parameters)}"
            for tool in request.tools
        )
        # In words, because a small model copies a <placeholder> into its reply.
        yield (
            f'To use a tool, write "{CALL}", its name and its JSON arguments. '
            f'To reply to the user, write "{ANSWER}" and your reply.'
        )
        if not request.allow_tools:
            yield "You cannot use a tool now. Answer with what you have."
    if request.output is not None:
        yield f"Give your answer as JSON that fits this schema: {_compact(request.output)}"


def _compact(schema: dict[str, Any]) -> str:
    return json.dumps(schema, ensure_ascii=False, separators=(",", ":"))


def _turn(message: Message, request: Request) -> Turn:
    match message:
        case Prompt():
            items = (item if isinstance(item, str) else _inline(item) for item in message.content)
            return Turn("user", "\n\n".join(items))
        case Reply():
            return Turn("assistant", _as_written(message, f"{ANSWER} " if request.tools else ""))
        case ToolResult():
            verb = "failed" if message.is_error else "returned"
            return Turn("user", f"{message.name} {verb}: {as_text(message.content)}")


def _as_written(reply: Reply, answer_prefix: str) -> str:
    """Write an earlier reply, perhaps another model's, in the form that the grammar demands."""
    if not reply.tool_calls:
        return answer_prefix + reply.text
    calls = (
        answer_prefix + call.arguments
        if call.name == OUTPUT_TOOL
        else f"{CALL} {call.name} {call.arguments or '{}'}"
        for call in reply.tool_calls
    )
    return "\n".join(filter(None, [reply.text, *calls]))


def _inline(attachment: Attachment) -> str:
    media_type = attachment.media_type.partition(";")[0].strip().lower()
    kind = media_type.partition("/")[0]
    if kind == "text" or (kind == "application" and media_type.endswith(_TEXT_FORMATS)):
        return f"Attached file ({media_type}):\n{attachment.data.decode('utf-8-sig', 'replace')}"
    raise CallFailed(
        f"A local: model reads only text, and the prompt has an attachment of type {media_type}. "
        "Pass its text instead, or choose a model that reads such files.",
        "unsent",
        retryable=False,
    )


def grammar_for(request: Request) -> str | None:
    """The grammar for the reply, in llguidance's dialect of Lark. None if any text will do."""
    answer = r"/\S(?s:.*)/" if request.output is None else _json_rule(request.output)
    if not request.tools:
        return None if request.output is None else f"start: {answer}"
    forced = request.forced_tool
    choices = {} if forced else {"answer": (ANSWER, answer)}
    for index, tool in enumerate(request.tools if request.allow_tools else ()):
        if forced in (None, tool.name):
            choices[f"tool{index}"] = (f"{CALL} {tool.name}", _json_rule(tool.parameters))
    start = " | ".join(f"{json.dumps(head + ' ')} {rule}" for rule, (head, _) in choices.items())
    return "\n".join([f"start: {start}", *(f"{r}: {body}" for r, (_, body) in choices.items())])


def _json_rule(schema: dict[str, Any]) -> str:
    return "%json " + json.dumps({**_tighten(schema), "x-guidance": _JSON_STYLE})


def _tighten(schema: Any) -> Any:
    """Forbid the extra keys and endless digits that a weak model runs on with.

    Patterns that no grammar can express are dropped.
    """
    if isinstance(schema, list):
        return [_tighten(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    tight = dict(schema)
    for key, value in schema.items():
        if key in _SUBSCHEMA_KEYS:
            tight[key] = _tighten(value)
        elif key in _NAMED_SUBSCHEMA_KEYS:
            tight[key] = {name: _tighten(item) for name, item in value.items()}
    if "properties" in schema and "allOf" not in schema:
        tight.setdefault("additionalProperties", False)
    if schema.get("type") == "integer" and not schema.keys() & {"enum", "const"}:
        tight.setdefault("minimum", -_LARGEST_INTEGER)
        tight.setdefault("maximum", _LARGEST_INTEGER)
    if _UNSUPPORTED_PATTERN.search(schema.get("pattern", "")):
        del tight["pattern"]
    return tight


class ReplyReader:
    """Collects what the model writes into a `Reply`, and streams the answer as it comes."""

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
