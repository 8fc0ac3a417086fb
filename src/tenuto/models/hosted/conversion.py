"""Converts Tenuto's messages to Pydantic AI's, and its responses and stream events back."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from pydantic_ai import messages as ai
from pydantic_ai.usage import RequestUsage

from tenuto.errors import InputError
from tenuto.messages import (
    OUTPUT_TOOL,
    Attachment,
    Citation,
    Message,
    Prompt,
    Reasoning,
    Reply,
    Text,
    ToolCall,
    ToolResult,
)
from tenuto.models.backend import OnDelta, per_object
from tenuto.pricing.bounds import BINARY_TYPES, is_text
from tenuto.usage import Usage
from tenuto.values import as_text, clean_text, jsonable

_UNPORTABLE = re.compile(r"[^A-Za-z0-9_-]")
_BLANK = "(empty)"  # Providers reject blank text.
_FINISHES: dict[str | None, Literal["length", "filtered"]] = {
    "length": "length",
    "content_filter": "filtered",
}


class HistoryConverter:
    """Converts histories for one model, and remembers each message that it has converted.

    Args:
        model: Tenuto's name for the model, which its replies carry.
        model_name: Pydantic AI's name for the model.
        system: Pydantic AI's name for the provider.
    """

    def __init__(self, model: str, model_name: str, system: str) -> None:
        self._model, self._model_name, self._system = model, model_name, system
        self._response = per_object(self._convert_reply)

    def convert(self, messages: Iterable[Message]) -> list[ai.ModelMessage]:
        converted: list[ai.ModelMessage] = []
        pending: list[ai.ModelRequestPart] = []
        for message in messages:
            if not isinstance(message, Reply):
                pending.append(_request_part(message))
            elif response := self._response(message):
                converted += [*_user_turn(pending), response]
                pending = []
        return converted + _user_turn(pending)

    def _convert_reply(self, reply: Reply) -> ai.ModelResponse | None:
        # Reasoning, signatures and item ids are valid only for the model that made them.
        own = reply.native is not None and reply.native.get("model") == self._model
        parts = [
            part
            for part in reply.parts
            if not (isinstance(part, Text) and not part.text.strip())
            and (not isinstance(part, Reasoning) or (own and part.native))
        ]
        while parts and isinstance(parts[-1], Reasoning):  # Reasoning must lead to something.
            parts.pop()
        if not parts:
            return None
        return ai.ModelResponse(
            [self._convert_part(part, own) for part in parts],
            model_name=self._model_name if own else None,
            provider_name=self._system if own else None,
        )

    def _convert_part(self, part: Text | Reasoning | ToolCall, own: bool) -> ai.ModelResponsePart:
        native = {**part.native, "provider_name": self._system} if own and part.native else {}
        if isinstance(part, ToolCall):
            arguments = clean_text(part.arguments).strip()
            return ai.ToolCallPart(_portable_name(part.name), arguments, part.id, **native)
        if isinstance(part, Reasoning):
            return ai.ThinkingPart(clean_text(part.text), **native)
        return ai.TextPart(clean_text(part.text), **native)


def _user_turn(parts: list[ai.ModelRequestPart]) -> list[ai.ModelMessage]:
    """Join parts into one turn, tool results first: they must directly follow their calls."""
    ordered = sorted(parts, key=lambda part: isinstance(part, ai.UserPromptPart))
    return [ai.ModelRequest(ordered)] if parts else []


@per_object
def _request_part(message: Prompt | ToolResult) -> ai.ModelRequestPart:
    if isinstance(message, ToolResult):
        text = as_text(message.content)
        return ai.ToolReturnPart(
            _portable_name(message.name),
            text if text.strip() else _BLANK,
            message.call_id,
            outcome="failed" if message.is_error else "success",
        )
    content = [
        clean_text(item) if isinstance(item, str) else _file(item)
        for item in message.content
        if not isinstance(item, str) or item.strip()
    ] or [_BLANK]
    only_text = len(content) == 1 and isinstance(content[0], str)
    return ai.UserPromptPart(str(content[0]) if only_text else content)


def _file(attachment: Attachment) -> ai.BinaryContent:
    if attachment.media_type in BINARY_TYPES:
        return ai.BinaryContent(attachment.data, media_type=attachment.media_type)
    if not is_text(attachment):
        raise InputError(
            f"an attachment of type {attachment.media_type} is not supported. "
            "Attach PNG, JPEG, GIF, WebP, PDF or text."
        )
    try:
        attachment.data.decode()
    except UnicodeDecodeError:
        raise InputError("a text attachment must be encoded as UTF-8.") from None
    return ai.BinaryContent(attachment.data, media_type="text/plain")


def _portable_name(name: str) -> str:
    """Repair a tool name, since a model can invent one that no provider accepts back."""
    return _UNPORTABLE.sub("_", name)[:64] or "_"


def read_reply(response: ai.ModelResponse, native: dict[str, Any]) -> Reply:
    """Convert a whole response. `native` is kept with the reply, to say which model wrote it."""
    finish = _FINISHES.get(response.finish_reason)
    return Reply(tuple(_parts(response)), finish or "stop", _usage(response.usage), native)


def keep_reasoning_details(response: ai.ModelResponse, details: list[dict[str, Any]]) -> None:
    """Attach a Chat Completions reply's `reasoning_details` to its first reasoning part."""
    if not details:
        return
    part = next((part for part in response.parts if isinstance(part, ai.ThinkingPart)), None)
    if part is None:
        readable = (detail.get("text") or detail.get("summary") for detail in details)
        part = ai.ThinkingPart("\n\n".join(text for text in readable if isinstance(text, str)))
        response.parts = [part, *response.parts]
    # Pydantic AI's model for OpenRouter demands a type of any reasoning that has details.
    part.provider_details = {"type": "reasoning.text", "reasoning_details": details}


def forward_delta(event: ai.ModelResponseStreamEvent, on_delta: OnDelta) -> None:
    """Pass the text or reasoning in a stream event to `on_delta`."""
    match event:
        case ai.PartStartEvent(part=ai.TextPart(content=text)) if text:
            on_delta("text", clean_text(text))
        case ai.PartDeltaEvent(delta=ai.TextPartDelta(content_delta=text)) if text:
            on_delta("text", clean_text(text))
        case ai.PartStartEvent(part=ai.ThinkingPart(content=text)) if text:
            on_delta("reasoning", clean_text(text))
        case ai.PartDeltaEvent(delta=ai.ThinkingPartDelta(content_delta=str(text))) if text:
            on_delta("reasoning", clean_text(text))


class AnswerPieces:
    """Picks the arguments of the first call to the output tool out of a stream's events."""

    def __init__(self) -> None:
        self._index: int | None = None

    def of(self, event: ai.ModelResponseStreamEvent) -> str:
        """What this event adds to them. Arguments that come whole, as Gemini's do, add nothing."""
        match event:
            case ai.PartStartEvent(part=ai.ToolCallPart(tool_name=name, args=arguments)):
                if name == OUTPUT_TOOL and self._index is None:
                    self._index = event.index
                    return arguments if isinstance(arguments, str) else ""
            case ai.PartDeltaEvent(delta=ai.ToolCallPartDelta(args_delta=str(text))):
                return text if event.index == self._index else ""
        return ""


def _parts(response: ai.ModelResponse) -> Iterator[Text | Reasoning | ToolCall]:
    for part in response.parts:
        if isinstance(part, ai.TextPart):
            yield Text(part.content, tuple(_citations(part)), _native(part))
        elif isinstance(part, ai.ThinkingPart):
            yield Reasoning(part.content, _native(part))
        elif isinstance(part, ai.ToolCallPart):
            arguments = "" if part.args is None else part.args
            if not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False)
            yield ToolCall(part.tool_name or "", arguments, part.tool_call_id or "", _native(part))


def _native(part: ai.TextPart | ai.ThinkingPart | ai.ToolCallPart) -> Any:
    """The provider's own fields of a part, under the names that its constructor takes."""
    names = ("id", "signature", "provider_details")
    kept = {name: value for name in names if (value := getattr(part, name, None))}
    return jsonable(kept) if kept else None


def _citations(part: ai.TextPart) -> Iterator[Citation]:
    for citation in part.citations or ():
        for cited in citation.sources:
            source = cited.url if isinstance(cited, ai.WebCitationSource) else cited.document_id
            yield Citation(source, cited.title, "\n".join(cited.excerpts) or None)


def _usage(usage: RequestUsage) -> Usage | None:
    if usage.unmeasured_requests or usage.input_tokens <= 0:
        return None
    return Usage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cached_tokens=usage.cache_read_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        reasoning_tokens=usage.output_reasoning_tokens,
    )
