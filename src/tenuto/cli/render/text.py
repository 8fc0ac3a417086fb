"""Keeps users' and models' text from acting on a terminal, and keys from showing on it."""

import json
import re
from typing import Any

from tenuto.redaction import redact_keys

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_text(text: str) -> str:
    """Mask keys and escape control characters. Give the result to Rich as `Text`, not as markup."""
    text = redact_keys(text).replace("\r\n", "\n")
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_json(data: Any, indent: int | None = None) -> str:
    """Data as valid JSON, with keys masked and control characters escaped."""
    text = redact_keys(json.dumps(data, ensure_ascii=False, indent=indent))
    return _CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def text_or_json(data: Any, indent: int | None = 2) -> str:
    """Text as it is, and other JSON data as JSON."""
    return escape_text(data) if isinstance(data, str) else escape_json(data, indent)


def one_line(data: Any, most: int = 100) -> str:
    line = " ".join(text_or_json(data, None).split())
    return line if len(line) <= most else f"{line[: most - 1]}…"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    for unit, length in ("d", 86_400), ("h", 3_600), ("min", 60):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.1f} s"


def database_address() -> str:
    """The database's URL without its password. Imports are late, as `--help` loads this module."""
    from tenuto.journal.database import database
    from tenuto.journal.db.engines import printable

    return printable(database().url)
