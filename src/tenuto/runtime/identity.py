"""What tells one nested call from another: its name, its input, its deps and its definition.

Only digests are saved, and only of the parts that are the same in every process. The other parts
are compared in memory, so that two calls which differ only there can be refused.
"""

import contextvars
import functools
import json
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import Enum
from pathlib import PurePath
from types import FunctionType, MethodType
from typing import Any
from uuid import UUID

from tenuto.journal.blobs import digest
from tenuto.redaction import is_secret_name
from tenuto.runtime.runnable import Runnable
from tenuto.values.classes import attributes_of, is_record

_NAMES = (str, UUID, Enum, PurePath)
_DEEPEST_DEPS = 3
_DEEPEST_DEFINITION = 12
_DIGITS = 8
"""Enough to tell callers apart, and too few to stand for what they hold."""
_CLOCK = re.compile(
    r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d[\d:.]*)?|\d\d:\d\d(?::\d\d[\d.]*)?|\d[\d.]{4,}"
)
_RECENT_SECONDS = 120


@dataclass(frozen=True)
class Traits:
    digest: str = ""
    others: tuple[Any, ...] = ()
    """What the digest leaves out."""

    @classmethod
    def of(cls, parts: Iterator[tuple[bool, Any]]) -> "Traits":
        """Each part comes with whether it is the same in every process."""
        found = list(parts)
        stable = [ascii(str(part)) for is_stable, part in found if is_stable]
        others = tuple(part for is_stable, part in found if not is_stable)
        return cls(digest("\n".join(stable))[:_DIGITS], others)


@dataclass(frozen=True)
class Identity:
    name: str
    input: str
    deps: str
    definition: str
    timeless: str
    """The input's digest without its clock readings, where those may differ on a replay."""
    others: tuple[Any, ...]
    context: Mapping[Any, Any]

    @property
    def saved(self) -> list[str]:
        return [self.input, self.deps, self.definition, self.timeless]

    def is_like(self, other: "Identity") -> bool:
        """For two calls that are saved alike: whether either could take the other's result."""
        shared = self.context.keys() & other.context.keys()
        return (
            len(self.others) == len(other.others)
            and all(map(_is_same, self.others, other.others))
            and all(self.context[variable] == other.context[variable] for variable in shared)
        )


def identify(runnable: Runnable, input: Any, deps: Traits, definition: Traits) -> Identity:
    data, hidden = runnable.compared_input(input)
    text = json.dumps(data)
    timeless = _CLOCK.sub(_without_clock, text) if runnable.allows_clock else text
    context = {k: v for k, v in contextvars.copy_context().items() if isinstance(v, _NAMES)}
    others = (*hidden, *deps.others, *definition.others)
    return Identity(
        runnable.name,
        digest(text),
        deps.digest,
        definition.digest,
        digest(timeless),
        others,
        context,
    )


def traits_of_deps(deps: Any) -> Traits:
    """Its names and ids say whose they are. Counters, lists and keys change as a run goes on."""
    return Traits.of(_deps_parts(deps, "id", 0))


def traits_of(definition: Any) -> Traits:
    return Traits.of(_definition_parts(definition, {}, 0))


def _deps_parts(value: Any, field: str, depth: int) -> Iterator[tuple[bool, Any]]:
    is_private = field.startswith("_") or is_secret_name(field)
    is_id = type(value) is int and field.lower().endswith("id")
    if is_private or depth > _DEEPEST_DEPS:
        yield False, value
    elif is_id or isinstance(value, _NAMES):
        yield True, value
    elif type(value) is tuple:
        for item in value:
            yield from _deps_parts(item, field, depth + 1)
    elif fields := _fields_of(value, is_top=not depth):
        yield False, type(value)
        for name in sorted(fields):
            yield False, name
            yield from _deps_parts(fields[name], name, depth + 1)
    else:
        yield False, value


def _fields_of(value: Any, *, is_top: bool) -> Mapping[str, Any]:
    if type(value) is dict:
        return value if is_top and all(type(key) is str for key in value) else {}
    return attributes_of(value) if is_top or is_record(value) else {}


def _definition_parts(value: Any, seen: dict[int, Any], depth: int) -> Iterator[tuple[bool, Any]]:
    if isinstance(value, _NAMES):
        yield True, value
        return
    if id(value) in seen:
        return
    parts = _parts_of(value) if depth < _DEEPEST_DEFINITION else None
    if parts is None:
        yield False, value
        return
    if isinstance(value, Runnable | FunctionType):  # Agents may name each other.
        seen[id(value)] = value
    for part in parts:
        yield from _definition_parts(part, seen, depth + 1)


def _parts_of(value: Any) -> Any:
    if hasattr(type(value), "traits") and not isinstance(value, type):
        return value.traits()
    if type(value) is tuple:
        return value
    if type(value) is FunctionType:
        return value.__code__, value.__defaults__, *map(_content, value.__closure__ or ())
    if type(value) is MethodType:
        return value.__func__, traits_of_deps(value.__self__)
    if type(value) is functools.partial:
        return value.func, *value.args, *value.keywords.values()
    return (value.digest, _Opaque(value.others)) if type(value) is Traits else None


@dataclass(frozen=True, eq=False)
class _Opaque:
    parts: tuple[Any, ...]

    def __eq__(self, other: Any) -> bool:
        is_as_long = type(other) is _Opaque and len(self.parts) == len(other.parts)
        return is_as_long and all(map(_is_same, self.parts, other.parts))


def _content(cell: Any) -> Any:
    """A function or an agent that it closes over is compared, and not looked into."""
    with suppress(ValueError):  # The variable is not assigned yet.
        content = cell.cell_contents
        return content if isinstance(content, _NAMES) else _Opaque((content,))
    return None


def _is_same(mine: Any, theirs: Any) -> bool:
    with suppress(Exception):  # An array's `==` has no truth, and a user's may raise.
        return mine is theirs or bool(mine == theirs)
    return False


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
