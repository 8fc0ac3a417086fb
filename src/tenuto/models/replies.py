"""Makes any backend's reply safe to store and to send to any provider."""

import re
from dataclasses import replace
from itertools import count

from tenuto.messages import Citation, Message, Reasoning, Reply, Text, ToolCall
from tenuto.values import clean_text

_PORTABLE_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")


def sanitize(reply: Reply, history: tuple[Message, ...]) -> Reply:
    """Clean the reply's text, and give each tool call an id that is valid and new in `history`."""
    parts = [_cleaned(part) for part in reply.parts]
    if reply.tool_calls:
        _give_unique_ids(parts, history)
    usage = reply.usage and replace(reply.usage, calls=1)
    return replace(reply, parts=tuple(parts), usage=usage)


def _cleaned(part: Text | Reasoning | ToolCall) -> Text | Reasoning | ToolCall:
    if isinstance(part, ToolCall):
        return replace(part, name=clean_text(part.name), arguments=clean_text(part.arguments))
    if isinstance(part, Reasoning):
        return replace(part, text=clean_text(part.text))
    citations = tuple(
        Citation(*(text and clean_text(text) for text in (c.source, c.title, c.text)))
        for c in part.citations
    )
    return replace(part, text=clean_text(part.text), citations=citations)


def _give_unique_ids(
    parts: list[Text | Reasoning | ToolCall], history: tuple[Message, ...]
) -> None:
    taken = {p.id for m in history if m.kind == "reply" for p in m.parts if p.kind == "tool_call"}
    spare = (name for n in count(len(taken) + 1) if (name := f"call_{n}") not in taken)
    for position, part in enumerate(parts):
        if isinstance(part, ToolCall):
            if part.id in taken or not _PORTABLE_ID.fullmatch(part.id):
                part = parts[position] = replace(part, id=next(spare))
            taken.add(part.id)
