"""Jinja's filters and comparisons, made to read a value as the JSON that it is shown as."""

import json
import operator
from collections.abc import Callable, Iterator, Mapping, Set
from enum import Enum
from functools import wraps
from types import SimpleNamespace
from typing import Any

from jinja2 import Undefined, filters, tests

from tenuto.values import jsonable
from tenuto.workflows.conversions import (
    as_collection,
    as_peer,
    for_text,
    joined,
    key_in,
    plain,
    without_enum,
)

_ON_TEXT = (
    "capitalize center e escape forceescape format indent lower pprint replace safe string "
    "striptags title trim truncate upper urlencode urlize wordcount wordwrap xmlattr"
)
_ON_NUMBERS = "abs filesizeformat float int round"
_ON_COLLECTIONS = (
    "batch count first items last length list map reject rejectattr reverse select "
    "selectattr slice sum unique"
)
_ORDERING = "groupby max min sort"
_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)


def _comparing(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def test(left: Any, right: Any) -> Any:
        is_equality = compare in (operator.eq, operator.ne)
        if is_equality and {type(left), type(right)} & {list, dict} and left != right:
            return compare(plain(left), plain(right))
        return compare(as_peer(left, right), as_peer(right, left))

    return test


def _is_in(value: Any, seq: Any) -> bool:
    within = list(seq) if isinstance(seq, Iterator) else as_collection(seq)
    if isinstance(within, Mapping | Set):
        return key_in(within, value) in within
    if isinstance(within, str):
        return plain(value) in within
    if (is_found := value in within) or not isinstance(within, list | tuple):
        return is_found
    # For speed, items are compared one by one only if some are of another type.
    is_mixed = not set(map(type, within)) <= {type(value), type(None)}
    return is_mixed and any(TESTS["eq"](value, each) for each in within)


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
        except TypeError:  # Enums have no order, and their values have.
            members = {}

        def key(found: Any) -> Any:
            if isinstance(found, Enum):
                members[found.value] = found
            return without_enum(found)

        def member(found: Any) -> Any:
            if name == "groupby":
                return found._replace(grouper=members.get(found.grouper, found.grouper))
            return members.get(found, found) if isinstance(found, str | int | float) else found

        by_value = SimpleNamespace(
            is_async=False, getitem=lambda *at: key(environment.getitem(*at))
        )
        ordered = original(by_value, list(map(key, items)), *args, **options)
        return member(ordered) if name in ("min", "max") else list(map(member, ordered))

    return filter


def _sortable(value: Any) -> Any:
    return {without_enum(key): item for key, item in as_collection(value).items()}


@wraps(filters.FILTERS["join"])
def _join(context: Any, value: Any, d: str = "", attribute: str | int | None = None) -> str:
    items = map(filters.make_attrgetter(context.environment, attribute), as_collection(value))
    return joined(str(d), items)


def _to_json(value: Any, indent: int | None = None) -> str:
    """Jinja's own escapes for HTML, and knows no models."""
    data = str(value) if isinstance(value, Undefined) else jsonable(value)
    return json.dumps(data, ensure_ascii=False, indent=indent)


FILTERS: dict[str, Any] = {
    **{name: _converting(name, for_text, all_arguments=True) for name in _ON_TEXT.split()},
    **{name: _converting(name, without_enum, all_arguments=False) for name in _ON_NUMBERS.split()},
    **{n: _converting(n, as_collection, all_arguments=False) for n in _ON_COLLECTIONS.split()},
    **{name: _ordering(name) for name in _ORDERING.split()},
    "dictsort": _converting("dictsort", _sortable, all_arguments=False),
    "join": _join,
    "tojson": _to_json,
}
TESTS: dict[str, Any] = {
    **{name: _comparing(test) for name, test in tests.TESTS.items() if test in _COMPARISONS},
    "in": _is_in,
    "mapping": lambda value: isinstance(as_collection(value), Mapping),
    "string": lambda value: isinstance(as_collection(value), str),
}
