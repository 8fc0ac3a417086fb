"""Jinja's filters and comparisons, made to read a value as the JSON that it is shown as.

Left alone they would use `str()`, which gives `Status.PAID` and shows a model's hidden fields.
"""

import inspect
import json
import operator
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Set
from enum import Enum, Flag
from functools import wraps
from numbers import Number
from typing import Any

from jinja2 import Undefined, filters, tests
from pydantic import BaseModel, RootModel

from tenuto.values import as_text, jsonable
from tenuto.values.classes import is_record

_ON_TEXT = (
    "capitalize center e escape forceescape format indent lower pprint replace safe string "
    "striptags title trim truncate upper urlencode urlize wordcount wordwrap xmlattr"
)
_ON_NUMBERS = "abs filesizeformat float int round"
_ON_COLLECTIONS = (
    "batch count dictsort first items last length list map reject rejectattr reverse select "
    "selectattr slice sum unique"
)
_ORDERING = "groupby max min sort"
_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)


def plain(value: Any) -> Any:
    """An iterator, such as Jinja's `loop`, would be used up."""
    return value if isinstance(value, Undefined | Iterator) else jsonable(value)


def for_text(value: Any) -> Any:
    """A number stays one, for `%.2f`. A class that has its own `__str__` is left to use it."""
    method = type(value).__str__
    if inspect.isfunction(method) and method not in (BaseModel.__str__, Enum.__str__, Flag.__str__):
        return value
    return _without_enum(value) if isinstance(value, Number) else plain(value)


def as_collection(value: Any) -> Any:
    """A record is a dict, unless its class says how to iterate over it."""
    if getattr(type(value), "__iter__", BaseModel.__iter__) is not BaseModel.__iter__:
        return value
    if isinstance(value, RootModel):
        return value.root
    return plain(value) if is_record(value) and not hasattr(value, "__len__") else value


def key_in(keyed: Mapping[Any, Any] | Set[Any], key: Any) -> Any:
    """The key that this stands for, such as an enum's text where the keys are text."""
    first = next(iter(keyed), key)
    if type(first) is type(key) or not isinstance(key, Hashable) or key in keyed:
        return key
    if type(key) is str:
        return next((each for each in keyed if as_text(each) == key), key)
    peer = _as_peer(key, first)
    return peer if isinstance(peer, Hashable) else key


def _without_enum(value: Any) -> Any:
    return value.value if isinstance(value, Enum) else value


def _as_peer(value: Any, other: Any) -> Any:
    """What to compare with `other`."""
    if type(other) is str:
        return plain(value)
    return value if isinstance(other, Enum) else _without_enum(value)


def _comparing(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda left, right: compare(_as_peer(left, right), _as_peer(right, left))


def _is_in(value: Any, within: Any) -> bool:
    within = as_collection(within)
    if isinstance(within, Mapping | Set):
        return key_in(within, value) in within
    if isinstance(within, list | tuple | Iterator):
        return any(TESTS["eq"](value, each) for each in within)
    is_text = isinstance(within, str) or not isinstance(within, Container | Iterable)
    return plain(value) in plain(within) if is_text else value in within


def _converting(name: str, convert: Callable[[Any], Any], *, all_arguments: bool) -> Any:
    original: Any = filters.FILTERS[name]
    at = int(hasattr(original, "jinja_pass_arg"))  # Jinja then passes its own state first.

    @wraps(original)
    def filter(*args: Any, **options: Any) -> Any:
        end = len(args) if all_arguments else at + 1
        if all_arguments:
            options = {key: convert(each) for key, each in options.items()}
        return original(*args[:at], *map(convert, args[at:end]), *args[end:], **options)

    return filter


def _ordering(name: str) -> Any:
    original: Any = filters.FILTERS[name]

    @wraps(original)
    def filter(environment: Any, value: Any, *args: Any, **options: Any) -> Any:
        items = list(as_collection(value))
        try:
            return original(environment, items, *args, **options)
        except TypeError:  # Enums have no order, and their JSON has.
            return original(environment, plain(items), *args, **options)

    return filter


@wraps(filters.FILTERS["join"])
def _join(context: Any, value: Any, d: str = "", attribute: str | int | None = None) -> str:
    items = map(filters.make_attrgetter(context.environment, attribute), as_collection(value))
    return str(d).join(str(for_text(item)) for item in items)


def _to_json(value: Any, indent: int | None = None) -> str:
    """Jinja's own escapes for HTML, and knows no models."""
    data = str(value) if isinstance(value, Undefined) else jsonable(value)
    return json.dumps(data, ensure_ascii=False, indent=indent)


FILTERS: dict[str, Any] = {
    **{name: _converting(name, for_text, all_arguments=True) for name in _ON_TEXT.split()},
    **{name: _converting(name, _without_enum, all_arguments=False) for name in _ON_NUMBERS.split()},
    **{n: _converting(n, as_collection, all_arguments=False) for n in _ON_COLLECTIONS.split()},
    **{name: _ordering(name) for name in _ORDERING.split()},
    "join": _join,
    "tojson": _to_json,
}
TESTS: dict[str, Any] = {
    **{name: _comparing(test) for name, test in tests.TESTS.items() if test in _COMPARISONS},
    "in": _is_in,
}
