"""A request as alternating turns of plain text, which any chat template accepts."""

import json
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, Literal, NamedTuple

from tenuto.messages import OUTPUT_TOOL, Attachment, Message, Prompt, Reply, Request, ToolResult
from tenuto.models.backend import CallFailed
from tenuto.models.local.grammar import ANSWER, CALL
from tenuto.values import as_text, clean_text

_TEXT_FORMATS = ("json", "xml", "yaml", "toml", "javascript", "sql")


class Turn(NamedTuple):
    role: Literal["system", "user", "assistant"]
    text: str


def chat_for(request: Request) -> list[Turn]:
    history = [_turn(message, request) for message in request.messages]
    if not history or history[0].role != "user":
        history.insert(0, Turn("user", "Begin."))
    if history[-1].role != "user":
        history.append(Turn("user", "Go on."))
    system = [Turn("system", text) for text in _instructions(request) if text]
    return _merge([*system, *history])


def without_system_turn(chat: list[Turn]) -> list[Turn]:
    return _merge(Turn("user", turn.text) if turn.role == "system" else turn for turn in chat)


def _merge(turns: Iterable[Turn]) -> list[Turn]:
    return [
        Turn(role, clean_text("\n\n".join(turn.text for turn in same)))
        for role, same in groupby(turns, lambda turn: turn.role)
    ]


def _instructions(request: Request) -> Iterator[str]:
    """A grammar only forbids. The model must still be told what the fields and tools mean."""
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
    """A reply, perhaps another model's, in the form that the grammar asks of this one."""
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
