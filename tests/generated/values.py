"""Awkward values, made to order, and a way to compare them that tells every type apart."""

import hashlib
import math
from dataclasses import dataclass, fields, is_dataclass
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum
from random import Random
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import BaseModel


class Approve(BaseModel):
    reason: str


class Deny(BaseModel):
    reason: str


class Case(BaseModel):
    verdicts: list[Approve | Deny]
    fee: Decimal


@dataclass(frozen=True)
class Credit:
    amount: int


@dataclass(frozen=True)
class Debit:
    amount: int


@dataclass
class Booking:
    entry: Credit | Debit
    at: datetime
    note: Any


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


@dataclass(frozen=True)
class Caller:
    name: str


@dataclass
class Race:
    """Results in the order in which they came. Any order is right, if it is the one announced."""

    key: str
    results: list[Any]


_BERLIN = ZoneInfo("Europe/Berlin")
_SAMPLES = {
    NoneType: [None],
    bool: [True, False],
    int: [0, 1, -7, 2**70],
    float: [1.0, -0.0, 0.1, math.nan, math.inf],
    str: ["", "10", "NaN", "2027-03-27T09:00:00", '{"a": 1}', "née 🎻"],
    bytes: [b"", b"text", b"\xff\x00"],
    Decimal: [Decimal("10"), Decimal("0.10"), Decimal("1E+3")],
    date: [date(2027, 3, 27)],
    timedelta: [timedelta(days=400, microseconds=1), timedelta(seconds=-1)],
    UUID: [UUID(int=7)],
    Colour: list(Colour),
    datetime: [
        datetime(2027, 3, 27, 9),
        datetime(2027, 3, 27, 9, tzinfo=UTC),
        datetime(2027, 3, 27, 9, tzinfo=_BERLIN),
        datetime(2027, 10, 31, 2, 30, fold=1, tzinfo=_BERLIN),
        datetime(2027, 3, 27, 9, tzinfo=timezone(timedelta(hours=5.5))),
    ],
}
_UNTYPED = [Decimal, datetime, Deny, tuple[int, bytes], dict[int, str], set[Colour], str]

_KEYS = ["int", "str", "date", "Colour", "UUID", "Decimal", "tuple[int, str]"]
_UNIONS = ["Approve | Deny", "Credit | Debit", "str | datetime", "float | Decimal", "int | bool"]
_LEAVES = [*_KEYS, *_UNIONS, "float", "bytes", "datetime", "timedelta", "Case", "Booking", "Any"]
_CONTAINERS = [
    "list[{a}]",
    "tuple[{a}, {b}]",
    "tuple[{a}, ...]",
    "list[{a}] | tuple[{a}, ...]",
    "list[{a}] | None",
    "dict[{key}, {a}]",
    "set[{key}]",
    "frozenset[Credit | Debit]",
]
MODEL_OUTPUTS = ["Approve | Deny", "list[Credit | Debit]", "Case", "Colour", "Decimal", "list[int]"]


def random_type(random: Random, depth: int = 2) -> str:
    """An annotation, as source code."""
    if depth == 0 or random.random() < 0.4:
        return random.choice(_LEAVES)
    a, b = random_type(random, depth - 1), random_type(random, depth - 1)
    return random.choice(_CONTAINERS).format(a=a, b=b, key=random.choice(_KEYS))


def make(kind: Any, key: str) -> Any:
    """A value of this type. The same key gives the same value."""
    random, origin, parts = Random(key), get_origin(kind), get_args(kind)
    keys = [f"{key}.{n}" for n in range(random.choice([0, 1, 2, 2, 3]))]
    if kind is Any or origin is UnionType:
        return make(random.choice(parts or _UNTYPED), f"{key}.")
    if origin is dict:
        return {make(parts[0], each): make(parts[1], each) for each in keys}
    if origin is tuple and parts[-1] is not ...:
        return tuple(make(part, f"{key}.{n}") for n, part in enumerate(parts))
    if origin:
        return origin(make(parts[0], each) for each in keys)
    if kind in _SAMPLES:
        return random.choice(_SAMPLES[kind])
    hints = get_type_hints(kind)
    names = [field.name for field in fields(kind)] if is_dataclass(kind) else kind.model_fields
    return kind(**{name: make(hints[name], f"{key}.{name}") for name in names})


def fields_of(value: Any) -> dict[str, Any] | None:
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return dict(value) if isinstance(value, BaseModel) else None


def show(value: Any, races: list[Race] | None = None) -> str:
    """Like `repr`, but blind to the order of a set or a `Race`. Adds each `Race` to `races`."""
    if isinstance(value, Race):
        if races is not None:
            races.append(value)
        parts = [value.key, *sorted(show(each, races) for each in value.results)]
    elif (named := fields_of(value)) is not None:
        parts = [f"{name}={show(each, races)}" for name, each in named.items()]
    elif isinstance(value, dict):
        parts = [f"{show(key)}: {show(each, races)}" for key, each in value.items()]
    elif isinstance(value, set | frozenset):
        parts = sorted(map(show, value))
    elif isinstance(value, list | tuple):
        parts = [show(each, races) for each in value]
    elif isinstance(value, datetime):  # A fixed offset is the same zone, whatever its class.
        parts = [value.isoformat(), f"fold={value.fold}", getattr(value.tzinfo, "key", "no zone")]
    else:
        return repr(value)
    return f"{type(value).__name__}({', '.join(parts)})"


def digest(*values: Any) -> str:
    return hashlib.sha256(show(values).encode()).hexdigest()[:8]


def pick(value: Any, among: int) -> int:
    """A number below `among` that depends on every detail of the value."""
    return int(digest(value), 16) % among
