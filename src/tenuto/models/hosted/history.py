"""Tenuto's messages as the model layer's."""

import re
from collections.abc import Iterable

from pydantic_ai import messages as layer

from tenuto.errors import InputError
from tenuto.messages import (
    Attachment,
    Message,
    Prompt,
    Reasoning,
    Reply,
    Text,
    ToolCall,
    ToolResult,
)
from tenuto.models.memo import per_object
from tenuto.pricing.bounds import is_text
from tenuto.values import as_text, clean_text

_BINARY_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")
_UNPORTABLE = re.compile(r"[^A-Za-z0-9_-]")
_BLANK = "(empty)"  # Providers reject blank text.


class History:
    """Converts for one model, each message once."""

    def __init__(self, model: str, layer_model: str, system: str) -> None:
        self._model, self._layer_model, self._system = model, layer_model, system
        self._response = per_object(self._convert_reply)

    def convert(self, messages: Iterable[Message]) -> list[layer.ModelMessage]:
        converted: list[layer.ModelMessage] = []
        pending: list[layer.ModelRequestPart] = []
        for message in messages:
            if not isinstance(message, Reply):
                pending.append(_request_part(message))
            elif response := self._response(message):
                converted += [*_grouped(pending), response]
                pending = []
        return converted + _grouped(pending)

    def _convert_reply(self, reply: Reply) -> layer.ModelResponse | None:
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
        return layer.ModelResponse(
            [self._convert_part(part, own) for part in parts],
            model_name=self._layer_model if own else None,
            provider_name=self._system if own else None,
        )

    def _convert_part(
        self, part: Text | Reasoning | ToolCall, own: bool
    ) -> layer.ModelResponsePart:
        native = {**part.native, "provider_name": self._system} if own and part.native else {}
        if isinstance(part, ToolCall):
            arguments = clean_text(part.arguments).strip()
            return layer.ToolCallPart(_portable(part.name), arguments, part.id, **native)
        if isinstance(part, Reasoning):
            return layer.ThinkingPart(clean_text(part.text), **native)
        return layer.TextPart(clean_text(part.text), **native)


def _grouped(parts: list[layer.ModelRequestPart]) -> list[layer.ModelMessage]:
    """One turn, with results first: they must directly follow their calls."""
    ordered = sorted(parts, key=lambda part: isinstance(part, layer.UserPromptPart))
    return [layer.ModelRequest(ordered)] if parts else []


@per_object
def _request_part(message: Prompt | ToolResult) -> layer.ModelRequestPart:
    if isinstance(message, ToolResult):
        text = as_text(message.content)
        return layer.ToolReturnPart(
            _portable(message.name),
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
    return layer.UserPromptPart(str(content[0]) if only_text else content)


def _file(attachment: Attachment) -> layer.BinaryContent:
    if attachment.media_type in _BINARY_TYPES:
        return layer.BinaryContent(attachment.data, media_type=attachment.media_type)
    if not is_text(attachment):
        raise InputError(
            f"an attachment of type {attachment.media_type} is not supported. "
            "Attach PNG, JPEG, GIF, WebP, PDF or text."
        )
    try:
        attachment.data.decode()
    except UnicodeDecodeError:
        raise InputError("a text attachment must be encoded as UTF-8.") from None
    return layer.BinaryContent(attachment.data, media_type="text/plain")


def _portable(name: str) -> str:
    """A model can invent a tool name that no provider accepts back."""
    return _UNPORTABLE.sub("_", name)[:64] or "_"
