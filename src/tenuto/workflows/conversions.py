"""What a value is in a template, where text, a collection or a key is needed.

Jinja would use `str()`, which gives `Status.PAID` and shows a model's hidden fields.
"""

import inspect
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping, Set, Sized
from enum import Enum
from numbers import Number
from typing import Any

from jinja2 import Undefined
from pydantic import BaseModel, RootModel

from tenuto.values import as_text, jsonable
from tenuto.values.classes import is_record

_COMMON_BASES = ("enum", "jinja2.filters", "pydantic.main")


def plain(value: Any) -> Any:
    """An iterator, such as Jinja's `loop`, would be used up, and escaped text escaped again."""
    if isinstance(value, Undefined | Iterator | str) and not isinstance(value, Enum):
        return value
    return jsonable(value.as_prompt() if hasattr(type(value), "as_prompt") else value)


def for_text(value: Any) -> Any:
    """A number stays one, for `%.2f`. A class that has its own `__str__` is left to use it."""
    if defines(value, "__str__"):
        return str(value)
    return without_enum(value) if isinstance(value, Number) else _plain_items(value)


def defines(value: Any, name: str) -> bool:
    """Whether its class has this method in Python code, and not from a common base."""
    method = getattr(type(value), name)
    return inspect.isfunction(method) and method.__module__ not in _COMMON_BASES


def _plain_items(value: Any) -> Any:
    """Python's own containers still print as Jinja prints them."""
    if type(value) is dict:
        return {
            k if type(k) in (str, int) else as_text(k): _plain_items(v) for k, v in value.items()
        }
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain_items, value))
    return value if type(value) is float else plain(value)


def as_collection(value: Any) -> Any:
    """A record is a dict and a date is text, unless its class says how to iterate over it."""
    if isinstance(value, Iterable) and type(value).__iter__ is not BaseModel.__iter__:
        return value
    if isinstance(value, RootModel):
        return value.root
    has_length = is_record(value) and isinstance(value, Sized)
    return value if has_length or isinstance(value, Container | Number) else plain(value)


def joined(separator: str, items: Any) -> str:
    return separator.join(str(for_text(item)) for item in as_collection(items))


def key_in(keyed: Mapping[Any, Any] | Set[Any], key: Any) -> Any:
    """The key that this stands for, such as an enum's text where the keys are text."""
    first = next(iter(keyed), key)
    if type(first) is type(key) or not isinstance(key, Hashable) or key in keyed:
        return key
    if type(key) is str:
        return next((each for each in keyed if as_text(each) == key), key)
    peer = as_peer(key, first)
    return peer if isinstance(peer, Hashable) else key


def without_enum(value: Any) -> Any:
    return value.value if isinstance(value, Enum) else value


def as_peer(value: Any, other: Any) -> Any:
    """What to compare with `other`."""
    if type(other) is str:
        return plain(value)
    return value if isinstance(other, Enum) else without_enum(value)
