"""Any stored value, cut to a size that a page can hold."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from tenuto.redaction import redact_keys
from tenuto.web.dashboard.formats import visible

RASTER_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
"""The images shown in the page. Any other file, even SVG, could run a script and is downloaded."""

_MOST_CHARACTERS = 12_000
_MOST_PARTS = 24
_LEAST_PER_PART = 1_500
_DEEPEST = 2


@dataclass(frozen=True)
class Shown:
    """A value, or its beginning, as a template displays it."""

    kind: Literal["text", "json", "fields", "image", "file"]
    source: Mapping[str, Any]
    """The query with which `/value` serves the whole value."""
    text: str = ""
    left_out: int = 0
    """How many characters were cut off."""
    parts: tuple[tuple[str, "Shown"], ...] = ()


def is_attachment(data: Any) -> bool:
    return (
        isinstance(data, dict)
        and data.keys() == {"data", "media_type", "kind"}
        and data["kind"] == "attachment"
        and all(isinstance(value, str) for value in data.values())
    )


def in_full(data: Any) -> str:
    text = data if isinstance(data, str) else json.dumps(data, ensure_ascii=False, indent=2)
    return redact_keys(text)


def present(data: Any, *at: str | int, **source: Any) -> Shown:
    """Cut `data` to size. The keys `at` lead to it inside the stored value that `source` names."""
    return _present(data, at, source, _MOST_CHARACTERS, 0)


def _present(
    data: Any, at: tuple[str | int, ...], origin: Mapping[str, Any], room: int, depth: int
) -> Shown:
    source = {**origin, "at": json.dumps(at) if at else None}
    if is_attachment(data):
        kind: Literal["image", "file"] = "image" if data["media_type"] in RASTER_TYPES else "file"
        return Shown(
            kind, source, f"{data['media_type']:.80}, {len(data['data']) * 3 // 4:,} bytes"
        )
    if parts := _parts(data, depth):
        each = max(room // len(parts), _LEAST_PER_PART)
        shown = (
            (_label(key), _present(part, (*at, key), origin, each, depth + 1))
            for key, part in parts
        )
        return Shown("fields", source, parts=tuple(shown))
    text = in_full(data)
    is_text = isinstance(data, str) and data.strip()
    text = text if is_text or not isinstance(data, str) else json.dumps(data)
    return Shown(
        "text" if is_text else "json", source, visible(text[:room]), max(len(text) - room, 0)
    )


def _parts(data: Any, depth: int) -> list[tuple[Any, Any]]:
    """The items of a small object or list, which reads better as labelled parts than as JSON."""
    if not isinstance(data, dict | list) or len(data) > _MOST_PARTS or depth >= _DEEPEST:
        return []
    return list(data.items() if isinstance(data, dict) else enumerate(data))


def _label(key: str | int) -> str:
    return str(key + 1) if isinstance(key, int) else visible(key[:200])
