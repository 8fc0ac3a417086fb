"""Whether a value that was read back is the one that was saved."""

from collections import deque
from collections.abc import Iterable, Mapping
from datetime import datetime, time, timezone
from decimal import Decimal
from typing import Any

from pydantic import BaseModel

from tenuto.values.classes import attributes_of, declared_fields, is_record


def difference(value: Any, copy: Any) -> str | None:
    """The first field that differs in type or value. It is empty where the whole does."""
    kind = type(value)
    if value is copy:
        return None
    if kind is not type(copy):
        return ""
    if is_record(value):
        mine, theirs = _state(value), _state(copy)
        pairs = ((f".{name}", item, theirs.get(name)) for name, item in mine.items())
        return _first(pair for pair in pairs if not _is_rebuilt(kind, *pair))
    if isinstance(value, Mapping | list | tuple | deque):
        if len(value) != len(copy):
            return ""
        if not isinstance(value, Mapping):
            return _first((f"[{n}]", *pair) for n, pair in enumerate(zip(value, copy, strict=True)))
        pairs = (
            (f"[{k[0]!r:.40}]", k, c) for k, c in zip(value.items(), copy.items(), strict=True)
        )
        return next((field for field, k, c in pairs if difference(k, c) is not None), None)
    return None if _is_equal(value, copy) else ""


def _state(record: Any) -> dict[str, Any]:
    if not isinstance(record, BaseModel):
        return attributes_of(record)
    return attributes_of(record) | (record.model_extra or {}) | (record.__pydantic_private__ or {})


def _is_rebuilt(kind: Any, field: str, item: Any, copy: Any) -> bool:
    """A record makes its own lock or client afresh, and no two of those are equal."""
    own: Any = type(item).__eq__
    has_no_equality = own is object.__eq__
    return has_no_equality and type(item) is type(copy) and field[1:] not in declared_fields(kind)


def _first(pairs: Iterable[tuple[str, Any, Any]]) -> str | None:
    for field, item, copy in pairs:
        if (below := difference(item, copy)) is not None:
            return field + below
    return None


def _is_equal(value: Any, copy: Any) -> bool:
    if isinstance(value, float | complex | Decimal):  # NaN is not equal to itself.
        return str(value) == str(copy)
    if isinstance(value, datetime | time):
        return _moment(value) == _moment(copy)
    if hasattr(type(value), "dtype"):
        return value.dtype == copy.dtype and difference(value.tolist(), copy.tolist()) is None
    return (value == copy) is True


def _moment(value: datetime | time) -> tuple[Any, ...]:
    zone = value.tzinfo
    offset = zone.utcoffset(None) if zone else None
    return value.isoformat(), zone if offset is None else timezone(offset)
