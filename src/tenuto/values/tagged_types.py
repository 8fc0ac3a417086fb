"""The types of the standard library, NumPy and pandas that are saved as a tag and simpler parts."""

import importlib
import ipaddress
import pathlib
import re
import sys
from base64 import b64decode, b64encode
from collections import ChainMap, Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from fractions import Fraction
from time import struct_time
from types import MappingProxyType, SimpleNamespace
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo


class Form(NamedTuple):
    """How one type is stored. Tags are part of the stored format, and never change."""

    tag: str
    kind: type
    take_apart: Callable[[Any], Any]
    """May raise `ValueError`, whose message is the fix."""
    put_together: Callable[[Any], Any]


_PANDAS_SCALARS = ("NaTType", "NAType", "Timestamp", "Timedelta")
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str, Counter, Decimal)}


def _pairs(mapping: Any) -> list[list[Any]]:
    return [[key, item] for key, item in mapping.items()]


def _factory_of(mapping: defaultdict[Any, Any]) -> str | None:
    if mapping.default_factory not in (None, *_FACTORIES.values()):
        raise ValueError("Turn it into a dict, since its default_factory is code.")
    return mapping.default_factory and mapping.default_factory.__name__


def _clock(value: datetime | time) -> list[Any]:
    return [value.replace(tzinfo=None).isoformat(), portable_zone(value.tzinfo), value.fold]


def portable_zone(zone: tzinfo | None) -> tzinfo | None:
    """A time zone that can be saved. Another library's fixed offset becomes a `timezone`."""
    if zone is None or isinstance(zone, ZoneInfo | timezone):
        return zone
    if (offset := zone.utcoffset(None)) is None:
        raise ValueError("Give it a zoneinfo.ZoneInfo as its time zone.")
    return timezone(offset)


def _key_of(zone: ZoneInfo) -> str:
    if zone.key is None:
        raise ValueError("Make the zone from its name, as in ZoneInfo('Europe/Berlin').")
    return zone.key


def _offset(zone: timezone) -> list[Any]:
    offset, name = zone.utcoffset(None), zone.tzname(None)
    return [offset] if name == timezone(offset).tzname(None) else [offset, name]


def _as_text(tag: str, kind: type) -> Form:
    return Form(tag, kind, str, kind)


def _as_fields(tag: str, kind: type, *names: str) -> Form:
    return Form(tag, kind, lambda v: [getattr(v, name) for name in names], lambda s: kind(*s))


def _with_zone(tag: str, kind: type[datetime] | type[time]) -> Form:
    return Form(
        tag, kind, _clock, lambda s: kind.fromisoformat(s[0]).replace(tzinfo=s[1], fold=s[2])
    )


_FORMS = [
    Form("int", int, hex, lambda text: int(text, 16)),
    _as_text("float", float),
    _as_fields("complex", complex, "real", "imag"),
    _as_text("decimal", Decimal),
    _as_fields("fraction", Fraction, "numerator", "denominator"),
    Form("bytes", bytes, lambda v: b64encode(v).decode(), b64decode),
    Form("bytearray", bytearray, bytes, bytearray),
    Form("tuple", tuple, list, tuple),
    Form("set", set, list, set),
    Form("frozenset", frozenset, list, frozenset),
    _as_fields("range", range, "start", "stop", "step"),
    _as_fields("slice", slice, "start", "stop", "step"),
    Form("chain_map", ChainMap, lambda v: v.maps, lambda s: ChainMap(*s)),
    Form("deque", deque, lambda v: [list(v), v.maxlen], lambda s: deque(*s)),
    Form("dict", dict, _pairs, dict),
    Form("ordered_dict", OrderedDict, _pairs, OrderedDict),
    Form("counter", Counter, dict, Counter),
    Form("mapping_proxy", MappingProxyType, dict, MappingProxyType),
    Form(
        "defaultdict",
        defaultdict,
        lambda v: [_factory_of(v), dict(v)],
        lambda s: defaultdict(_FACTORIES.get(s[0]), s[1]),
    ),
    Form("namespace", SimpleNamespace, vars, lambda s: SimpleNamespace(**s)),
    _with_zone("datetime", datetime),
    _with_zone("time", time),
    Form("date", date, date.isoformat, date.fromisoformat),
    _as_fields("timedelta", timedelta, "days", "seconds", "microseconds"),
    Form(
        "iso_calendar",
        type(date.min.isocalendar()),
        list,
        lambda s: date.fromisocalendar(*s).isocalendar(),
    ),
    Form("struct_time", struct_time, lambda v: [*v, v.tm_zone, v.tm_gmtoff], struct_time),
    Form("zone", ZoneInfo, _key_of, ZoneInfo),
    Form("offset", timezone, _offset, lambda s: timezone(*s)),
    _as_text("uuid", UUID),
    _as_text("path", type(pathlib.Path())),
    _as_text("posix_path", pathlib.PurePosixPath),
    _as_text("windows_path", pathlib.PureWindowsPath),
    Form("pattern", re.Pattern, lambda v: [v.pattern, v.flags], lambda s: re.compile(*s)),
    *(
        _as_text(name.lower(), getattr(ipaddress, name))
        for part in ("Address", "Network", "Interface")
        for name in (f"IPv4{part}", f"IPv6{part}")
    ),
]

_BY_TYPE = {form.kind: form for form in _FORMS}

BASES: dict[type, Callable[[Any], Any]] = {
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
    bytes: bytes,
    tuple: tuple,
    frozenset: frozenset,
    list: list,
    set: set,
    deque: lambda value: deque(value, value.maxlen),
    OrderedDict: OrderedDict,
    defaultdict: lambda value: defaultdict(value.default_factory, value),
    dict: dict,
    Decimal: Decimal,
    datetime: lambda value: datetime.combine(value.date(), value.timetz()),
}
"""The types whose subclasses are saved too, each with its conversion from a subclass."""


def as_subclass(kind: Any, value: Any) -> Any:
    """`value` as an instance of a subclass of its type, without running that one's `__init__`."""
    base: Any = type(value)
    if base is datetime:
        return kind.combine(value.date(), value.timetz())
    instance = base.__new__(kind, value)
    if base is defaultdict:
        base.__init__(instance, value.default_factory, value)
    elif base is deque:
        base.__init__(instance, value, value.maxlen)
    elif base in (list, set, dict, OrderedDict):
        base.__init__(instance, value)
    return instance


def take_apart(value: Any) -> tuple[str, Any] | None:
    """The tag and simpler parts of a value, or None if it has none. `ValueError` gives the fix."""
    kind, numpy = type(value), sys.modules.get("numpy")
    if form := _BY_TYPE.get(kind):
        return f"${form.tag}", form.take_apart(value)
    is_array = numpy and (kind is numpy.ndarray or isinstance(value, numpy.generic))
    if is_array and value.dtype.kind in "biufUOMm":
        shape = list(value.shape) if kind.__name__ == "ndarray" else None
        items = value.astype("int64") if value.dtype.kind in "Mm" else value
        return "$numpy", [value.dtype.str, shape, items.tolist()]
    if not is_pandas_scalar(value):
        return None
    zone = portable_zone(getattr(value, "tzinfo", None))
    return "$pandas", [kind.__name__, None if is_missing(value) else value.asm8, zone]


def is_pandas_scalar(value: Any) -> bool:
    kind = type(value)
    return kind.__name__ in _PANDAS_SCALARS and kind.__module__.startswith("pandas")


def is_missing(value: Any) -> bool:
    """Whether a value is pandas' `NaT` or `NA`."""
    return is_pandas_scalar(value) and type(value).__name__ in ("NaTType", "NAType")


def _from_numpy(parts: list[Any]) -> Any:
    import numpy

    dtype, shape, items = parts
    array = numpy.array(items, dtype)
    return array[()] if shape is None else array.reshape(shape)


def _from_pandas(parts: list[Any]) -> Any:
    name, amount, zone = parts
    pandas = importlib.import_module("pandas")  # It has no types for an import statement.
    if name == "Timedelta":
        return pandas.Timedelta(amount)
    if name == "Timestamp":
        moment = pandas.Timestamp(amount)
        return moment.tz_localize("UTC").tz_convert(zone) if zone else moment
    return pandas.NaT if name == "NaTType" else pandas.NA


PUT_TOGETHER = {f"${form.tag}": form.put_together for form in _FORMS}
"""By tag, the function that undoes `take_apart`."""
PUT_TOGETHER |= {"$numpy": _from_numpy, "$pandas": _from_pandas}
