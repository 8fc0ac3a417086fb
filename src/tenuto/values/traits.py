"""Digests by which one caller's objects are told from another's, without storing them.

Each field has one digest, or two if it holds a reading of the clock: with it and without it. A
field is firm if it names somebody or something, and loose if it is data that may change over time.
"""

import hashlib
import re
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from pathlib import PurePath
from typing import Any
from uuid import UUID

from tenuto.redaction import is_secret_name
from tenuto.values.classes import attributes_of, is_record

Digests = Mapping[str, str]

NAMES = (str, UUID, Enum, PurePath, date)
CLOCK = re.compile(
    r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d[\d:.]*)?|\d\d:\d\d(?::\d\d[\d.]*)?|\d[\d.]{4,}"
)
_SCALARS = (*NAMES, int, float, Decimal, type(None))
_LOOSE = "~"
_DEEPEST = 3
_MOST_ITEMS = 100
_RECENT_SECONDS = 120

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_CALLER = re.compile(
    r"\b(user|username|tenant|customer|account|org|organization|owner|team|workspace|role|admin"
    r"|email|login|who)\b|^(id|pk|name)$"
)
_IDENTIFIER = re.compile(r"\b(id|pk|uuid|name|slug|number|no)$")
_TRANSIENT = re.compile(
    r"\b(request|trace|span|correlation|session|delivery|log) id$|^(traceparent|now|nonce)$"
    r"|\b(at|time|timestamp|count|counter|calls|attempt|attempts|tries|retries)$"
)


@dataclass
class Traits:
    digests: dict[str, str] = field(default_factory=dict)
    others: list[Any] = field(default_factory=list)
    """The parts that have no firm digest, for comparing in memory."""


def of_deps(deps: Any) -> Traits:
    traits = Traits()
    for path, is_firm, part in _parts(deps, "deps", "", 0, is_named=True):
        if is_firm:
            traits.digests[path] = digests_of(str(part))
            continue
        traits.others.append(part)
        if is_firm is not None and (text := _as_text(part)):
            traits.digests[path] = _LOOSE + _digest(text)[:4]  # Too short to reveal a password.
    return traits


def of_caller(deps: Any) -> dict[str, str]:
    """Only the fields of these deps that say who is calling."""
    return {
        path: digests_of(str(part))
        for path, is_firm, part in _parts(deps, "deps", "", 0, is_named=True)
        if is_firm and (path == "deps" or _CALLER.search(_words(path.removeprefix("deps."))))
    }


def parts_of(value: Any, name: str) -> Iterator[tuple[bool | None, Any]]:
    """Of the variable with this name, each part and whether it is firm."""
    is_name = isinstance(value, NAMES) or type(value) is int
    if is_name and not is_transient(name) and not _is_temporary(value):
        yield not is_secret_name(name), value
    else:
        yield from (part[1:] for part in _parts(value, name, name, 0, is_named=False))


def digests_of(text: str, length: int = 8) -> str:
    timeless = CLOCK.sub(_without_clock, text)
    return " ".join(_digest(each)[:length] for each in dict.fromkeys([text, timeless]))


def differing(saved: Digests, now: Digests) -> list[str]:
    """The fields that both have, with other values."""
    return [
        name
        for name, digests in saved.items()
        if now.get(name, digests) != digests and set(digests.split()).isdisjoint(now[name].split())
    ]


def is_loose(name: str, *all_digests: Digests) -> bool:
    return all(digests[name].startswith(_LOOSE) for digests in all_digests)


def loosened(digests: str) -> str:
    return _LOOSE + digests


def is_transient(name: str) -> bool:
    """Whether a field of this name is new on each try, as a request's id or a time is."""
    return bool(_TRANSIENT.search(_words(name)))


def _parts(
    value: Any, path: str, name: str, depth: int, *, is_named: bool
) -> Iterator[tuple[str, bool | None, Any]]:
    """Each part is firm, loose, or None for neither. Where `is_named`, any text is firm."""
    is_hidden = name.startswith("_") or is_secret_name(name)
    if depth > _DEEPEST or is_transient(name) or _is_temporary(value):
        yield path, None, value
    elif is_hidden:
        yield path, False if is_secret_name(name) else None, value
    elif isinstance(value, _SCALARS):
        is_name = isinstance(value, NAMES)
        is_id = not name or (_is_identifier(name) and (is_name or isinstance(value, int)))
        yield path, is_id or (is_named and is_name), value
    elif type(value) is tuple and len(value) <= _MOST_ITEMS:
        for index, item in enumerate(value):
            yield from _parts(item, f"{path}[{index}]", name, depth + 1, is_named=is_named)
    elif fields := _fields_of(value, is_top=not depth):
        # A row of a database is known by its id, since its other columns change.
        is_whole = not depth or is_record(value)
        is_named = is_named and is_whole and not fields.keys() & {"id", "pk"}
        yield path, False, type(value) if is_whole else value
        for key in sorted(fields):
            yield from _parts(fields[key], f"{path}.{key}", key, depth + 1, is_named=is_named)
    else:
        yield path, False, value


def _fields_of(value: Any, *, is_top: bool) -> Mapping[str, Any]:
    """Of a client, a cache or another object that is no record, only those that identify it."""
    if isinstance(value, type) or callable(value):
        return {}
    fields = value if type(value) is dict else attributes_of(value)
    if len(fields) > _MOST_ITEMS or not all(type(key) is str for key in fields):
        return {}
    if is_top or is_record(value):
        return fields
    return {k: v for k, v in fields.items() if _is_identifier(k) and isinstance(v, _SCALARS)}


def _is_identifier(name: str) -> bool:
    return bool(_CALLER.search(_words(name)) or _IDENTIFIER.search(_words(name)))


def _as_text(value: Any) -> str | None:
    if isinstance(value, _SCALARS):
        return repr(value)
    if isinstance(value, list | set | frozenset | dict) and len(value) <= _MOST_ITEMS:
        items = [*value, *value.values()] if isinstance(value, dict) else list(value)
        if all(isinstance(item, _SCALARS) for item in items):
            return str(sorted(map(repr, items)))
    return (value if isinstance(value, type) else type(value)).__name__


def _is_temporary(value: Any) -> bool:
    return isinstance(value, str | PurePath) and str(value).startswith(tempfile.gettempdir())


@lru_cache(4096)
def _words(name: str) -> str:
    return " ".join(_WORD.findall(name)).lower()


def _digest(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()


def _without_clock(match: re.Match[str]) -> str:
    """Masks a date, a time or a number that is a reading of a clock just now."""
    text, now = match[0].rstrip("."), time.time()
    with suppress(ValueError):
        if ":" not in text and "-" not in text:
            readings = [float(text) / scale for scale in (1, 1e3, 1e6, 1e9)]
            clocks = (now, time.monotonic()) if "." in text else (now,)
            is_now = any(abs(r - clock) < _RECENT_SECONDS for r in readings for clock in clocks)
            return "<now>" if is_now else match[0]
        for clock in (datetime.now(), datetime.now(UTC).replace(tzinfo=None)):
            moment = datetime.fromisoformat(text if "-" in text else f"{clock.date()} {text}")
            is_today = ":" not in text and moment.date() == clock.date()
            if is_today or abs((moment - clock).total_seconds()) < _RECENT_SECONDS:
                return "<now>"
    return match[0]
