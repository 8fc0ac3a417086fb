"""A record's state that its plain JSON leaves out: private, excluded and cached attributes."""

from collections import deque
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

from pydantic import BaseModel, PydanticUserError

from tenuto.redaction import is_secret_name
from tenuto.values.classes import adapter_of, declared_fields, defaults_of, is_record, state_of
from tenuto.values.core_schemas import fields_in, record_in


@lru_cache(1024)
def shown_fields(kind: Any) -> frozenset[str]:
    """The declared fields that are not `Field(exclude=True)`."""
    names = frozenset(declared_fields(kind))
    if issubclass(kind, BaseModel):
        return names - {name for name, field in kind.model_fields.items() if field.exclude}
    with suppress(PydanticUserError, StopIteration):  # Pydantic may have no schema for it.
        fields = fields_in(record_in(adapter_of(kind).core_schema, kind))
        return names - {
            name for name, field in fields.items() if field.get("serialization_exclude")
        }
    return names


@lru_cache(1024)
def generated_fields(kind: Any) -> frozenset[str]:
    """The fields and private attributes that have a `default_factory`."""
    tables = (getattr(kind, name, {}) for name in ("__pydantic_fields__", "__private_attributes__"))
    return frozenset(name for table in tables for name, it in table.items() if it.default_factory)


def secret_in(name: str, value: Any, skip: Callable[[Any], bool]) -> str | None:
    """Where text lies under a secret's name in an attribute. Empty if it is the attribute itself.

    The parts that `skip` picks are not looked into.
    """
    stack, seen = [("", value, is_secret_name(name))], {}
    while stack:
        field, part, is_secret = stack.pop()
        if isinstance(part, str | bytes | bytearray):
            if is_secret and part:
                return field
        elif (id(part), is_secret) not in seen and not skip(part):
            seen[id(part), is_secret] = part
            stack += [
                (f"{field}.{key}" if key else field, item, is_secret or is_secret_name(key))
                for key, item in _named_parts(part)
            ]
    return None


def _named_parts(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return [(str(key), item) for key, item in value.items()]
    if isinstance(value, list | tuple | set | frozenset | deque) and not is_record(value):
        return [("", item) for item in value]
    is_record_like = is_record(value) or isinstance(value, SimpleNamespace)
    return list(state_of(value).items()) if is_record_like else []


def rebuild(record: Any, names: Collection[str]) -> None:
    """Give a record the attributes that were not stored, from their defaults or its post-init."""
    kind: Any = type(record)
    is_model = isinstance(record, BaseModel)
    private = (record.__pydantic_private__ if is_model else None) or {}
    values = state_of(record)
    values |= defaults_of(kind, [name for name in names if name in declared_fields(kind)], values)
    for name, attribute in kind.__private_attributes__.items() if is_model else ():
        if name in names and attribute.default_factory:
            values[name] = attribute.get_default(call_default_factory=True, validated_data=values)
    if not values.keys() >= set(names):
        _set(record, values, private)
        with suppress(Exception):  # It may also check live data, and the attribute may be made.
            if is_model:
                object.__setattr__(record, "__pydantic_private__", None)  # Or no default is set.
                record.model_post_init(None)
            else:
                record.__post_init__()
        made = state_of(record)
        values = {name: made[name] for name in names if name in made} | values
    _set(record, values, private)


def _set(record: Any, values: dict[str, Any], private: dict[str, Any]) -> None:
    declared = getattr(type(record), "__private_attributes__", None)
    if declared:
        object.__setattr__(record, "__pydantic_private__", private)
    for name, item in values.items():
        if declared and name in declared:
            private[name] = item
        elif not isinstance(record, BaseModel) or name not in (record.model_extra or ()):
            object.__setattr__(record, name, item)  # It may be frozen.
