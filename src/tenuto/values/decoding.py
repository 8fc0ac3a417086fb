"""Builds a value from its tagged JSON. No validator runs, unless a deploy has changed a type."""

import re
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import PydanticUndefined

from tenuto.values.classes import Finder, adapter_of, declared_fields
from tenuto.values.plain import jsonable
from tenuto.values.stdlib import BY_TAG, as_subclass

_ALTERNATIVES = re.compile(r" \| (?!None)")


class Unreadable(ValueError):
    """A saved value cannot be built with today's classes."""


class Decoder:
    """Decodes one value. Raises `Unreadable` or `ValidationError`."""

    def __init__(self, classes: Mapping[str, Any], finder: Finder) -> None:
        self._classes = classes
        self._found = {label: finder.find(*saved[:2]) for label, saved in classes.items()}
        self._missing: list[str] = []

    def decode_as(self, data: Any, was: str, now: str, validate: Callable[[Any], Any]) -> Any:
        """`was` and `now` are its declared type. If they differ, the value must `validate`."""
        value = self._part(data, was, now)
        return value if was == now else _converted(value, [was], validate)

    def _part(self, data: Any, was: str, now: str) -> Any:
        """A class that is gone leaves its fields as a dict, for the type that has its place."""
        before = len(self._missing)
        value = self._decode(data)
        if (missing := self._missing[before:]) and (was == now or _has_alternatives(was)):
            module, name, _ = self._classes[missing[0]]
            raise Unreadable(f"its class {name} is not in a loaded module named {module}")
        del self._missing[before:]
        return value

    def _decode(self, data: Any) -> Any:
        if type(data) is list:
            return list(map(self._decode, data))
        if type(data) is not dict:
            return data
        if not (tag := next(iter(data), "")).startswith("$"):
            return {key: self._decode(item) for key, item in data.items()}
        if form := BY_TAG.get(tag[1:]):
            return form.put_together(self._decode(data[tag]))
        if tag == "$numpy":
            return self._array(*data[tag])
        label, content, *rest = data[tag]
        if (kind := self._found[label]) is None:
            self._missing.append(label)
            return self._decode(content)
        if tag == "$record":
            return self._record(kind, self._classes[label][2], content, *rest)
        if tag == "$json":
            return adapter_of(kind).validate_json(content, by_name=True)
        if tag == "$enum":
            return _member(kind, self._decode(content))
        return _filled(as_subclass(kind, self._decode(content)), self._decode(rest[0]))

    def _array(self, dtype: str, shape: list[int] | None, items: Any) -> Any:
        import numpy

        array = numpy.array(self._decode(items), dtype)
        return array[()] if shape is None else array.reshape(shape)

    def _record(
        self, kind: Any, was: dict[str, str], content: dict[str, Any], state: Any = None
    ) -> Any:
        now = declared_fields(kind)
        values = {
            name: self._part(item, was.get(name, ""), now.get(name, "") if name in was else "")
            for name, item in content.items()
        }
        if was != now:
            values = _brought_up_to_date(kind, was, values)
        if issubclass(kind, BaseModel):
            state = self._decode(state or {})
            unset = {*state.get("unset", ()), *(now.keys() - was.keys())}
            return _model(kind, values, unset, state)
        if issubclass(kind, tuple):
            return _filled(tuple.__new__(kind, [values.pop(name) for name in now]), values)
        if not hasattr(kind, "__dataclass_fields__"):
            raise Unreadable(f"{kind.__name__} is no longer a model or a dataclass")
        return _filled(object.__new__(kind), values)


def _has_alternatives(declared: str) -> bool:
    return bool(_ALTERNATIVES.search(declared.replace("NoneType | ", "")))


def _converted(value: Any, declared: list[str], validate: Callable[[Any], Any]) -> Any:
    try:
        return validate(value)
    except ValidationError:
        # By its fields alone, a member of a union could pass for another.
        if any(map(_has_alternatives, declared)):
            raise
    return validate(jsonable(value))


def _brought_up_to_date(kind: Any, was: dict[str, str], values: dict[str, Any]) -> dict[str, Any]:
    """A field of the same type keeps its value, since a validator may convert it a second time."""
    now = declared_fields(kind)
    kept = {name: item for name, item in values.items() if was.get(name) == now.get(name)}
    changed = [declared for name, declared in was.items() if now.get(name) != declared]
    fresh = {} if changed else _defaults(kind)
    if not now.keys() <= {*kept, *fresh}:
        given = {name: item for name, item in values.items() if name in was}
        validate = adapter_of(kind).validate_python
        valid = _converted(given, changed, lambda fields: validate(fields, by_name=True))
        fresh = {name: getattr(valid, name) for name in now}
    return {name: fresh.get(name) for name in now} | kept


def _defaults(kind: Any) -> dict[str, Any]:
    """Those that are constants. The others come from validation."""
    if issubclass(kind, BaseModel):
        found = {name: field.get_default() for name, field in kind.model_fields.items()}
        fields = kind.model_fields
        return {
            name: default
            for name, default in found.items()
            if default is not PydanticUndefined and not fields[name].default_factory
        }
    return dict(getattr(kind, "_field_defaults", {}))


def _model(kind: Any, values: dict[str, Any], unset: set[str], state: dict[str, Any]) -> Any:
    extra = state.get("extra", {}) if kind.model_config.get("extra") == "allow" else None
    private = state.get("private", {})
    for name, attribute in kind.__private_attributes__.items():
        if name not in private and attribute.default is not PydanticUndefined:
            private[name] = attribute.get_default()
    model = kind.__new__(kind)
    given = (kind.model_fields.keys() - unset) | set(extra or ())
    parts = {"__dict__": values, "__pydantic_fields_set__": given}
    if not kind.__pydantic_root_model__:
        parts |= {"__pydantic_extra__": extra, "__pydantic_private__": None}
    return _filled(
        model, parts | ({"__pydantic_private__": private} if kind.__private_attributes__ else {})
    )


def _member(kind: type, value: Any) -> Any:
    if not issubclass(kind, Enum):
        raise Unreadable(f"{kind.__name__} is no longer an enum")
    try:
        return kind(value)
    except ValueError as error:
        raise Unreadable(str(error)) from None


def _filled(instance: Any, attributes: dict[str, Any]) -> Any:
    for name, item in attributes.items():
        object.__setattr__(instance, name, item)  # It may be frozen.
    return instance
