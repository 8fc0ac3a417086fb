"""The model layer's responses and stream events as Tenuto's."""

import json
from collections.abc import Iterator
from typing import Any, Literal

from pydantic_ai import messages as layer
from pydantic_ai.usage import RequestUsage

from tenuto.messages import Citation, Reasoning, Reply, Text, ToolCall
from tenuto.models.backend import OnDelta
from tenuto.usage import Usage
from tenuto.values import clean_text, jsonable

_FINISHES: dict[str | None, Literal["length", "filtered"]] = {
    "length": "length",
    "content_filter": "filtered",
}


def read_reply(response: layer.ModelResponse, native: dict[str, Any]) -> Reply:
    finish = _FINISHES.get(response.finish_reason)
    return Reply(tuple(_parts(response)), finish or "stop", _usage(response.usage), native)


def forward(event: layer.ModelResponseStreamEvent, on_delta: OnDelta) -> None:
    match event:
        case layer.PartStartEvent(part=layer.TextPart(content=text)) if text:
            on_delta("text", clean_text(text))
        case layer.PartDeltaEvent(delta=layer.TextPartDelta(content_delta=text)) if text:
            on_delta("text", clean_text(text))
        case layer.PartStartEvent(part=layer.ThinkingPart(content=text)) if text:
            on_delta("reasoning", clean_text(text))
        case layer.PartDeltaEvent(delta=layer.ThinkingPartDelta(content_delta=str(text))) if text:
            on_delta("reasoning", clean_text(text))


def _parts(response: layer.ModelResponse) -> Iterator[Text | Reasoning | ToolCall]:
    for part in response.parts:
        if isinstance(part, layer.TextPart):
            yield Text(part.content, tuple(_citations(part)), _native(part))
        elif isinstance(part, layer.ThinkingPart):
            yield Reasoning(part.content, _native(part))
        elif isinstance(part, layer.ToolCallPart):
            arguments = "" if part.args is None else part.args
            if not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False)
            yield ToolCall(part.tool_name or "", arguments, part.tool_call_id or "", _native(part))


def _native(part: layer.TextPart | layer.ThinkingPart | layer.ToolCallPart) -> Any:
    """Keyed as the part's constructor takes them back."""
    names = ("id", "signature", "provider_details")
    kept = {name: value for name in names if (value := getattr(part, name, None))}
    return jsonable(kept) if kept else None


def _citations(part: layer.TextPart) -> Iterator[Citation]:
    for citation in part.citations or ():
        for cited in citation.sources:
            source = cited.url if isinstance(cited, layer.WebCitationSource) else cited.document_id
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
