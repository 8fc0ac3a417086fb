"""Python values as the JSON that is stored and shown to models."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError, from_json, to_json

from tenuto.errors import InputError

T = TypeVar("T")

_SEQUENCES = (list, tuple, set, frozenset)
_DEEPEST = 100
_WIDEST_INT = 14_000  # Python reads no more than 4,300 digits.
_ANY_VALUE = ConfigDict(
    ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="strings"
)


def clean_text(text: str) -> str:
    """Replace lone surrogates, which no database, terminal or provider accepts."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def jsonable(value: Any) -> Any:
    """Any value as plain JSON data. What JSON has no form for becomes its `str()`."""
    if isinstance(value, str):
        return clean_text(str.__str__(value))
    if isinstance(value, Iterator):
        value = list(value)
    if isinstance(value, set | frozenset):
        return in_order(list(map(jsonable, value)), value)
    try:
        return from_json(
            to_json(value, bytes_mode="base64", inf_nan_mode="strings", fallback=_unknown)
        )
    except ValueError:
        return _piecewise(value, ())


def in_order(data: Any, value: Any) -> Any:
    """`value`'s JSON data with its sets sorted, since their order differs between processes."""
    if isinstance(data, list) and isinstance(value, _SEQUENCES) and len(data) == len(value):
        items = list(map(in_order, data, value))
        return sorted(items, key=json.dumps) if isinstance(value, set | frozenset) else items
    if not isinstance(data, dict):
        return data
    if isinstance(value, Mapping) and list(data) == list(map(str, value)):
        return dict(zip(data, map(in_order, data.values(), value.values()), strict=True))
    declared = type(value).model_fields if isinstance(value, BaseModel) else {}
    names: dict[str, str] = {
        field.serialization_alias or name: name for name, field in declared.items()
    }
    return {k: in_order(item, getattr(value, names.get(k) or k, None)) for k, item in data.items()}


def _unknown(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    # An array's str() leaves most of it out.
    return value.tolist() if hasattr(value, "tolist") else _shown(value)


def _shown(value: Any) -> str:
    try:
        return str(value)
    except Exception:  # Failing here would lose the result of a tool that has already acted.
        return f"<{type(value).__name__}>"


def _piecewise(value: Any, within: tuple[int, ...]) -> Any:
    """Rescue a value that holds a lone surrogate, raw bytes in a model, itself, or too much."""
    if id(value) in within:
        return "[circular]"
    if len(within) > _DEEPEST:
        return "[nested too deeply]"
    within = (*within, id(value))
    if isinstance(value, BaseModel):
        value = value.model_dump(by_alias=True)
    elif is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, Mapping):
        return {clean_text(str(key)): _piecewise(item, within) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_piecewise(item, within) for item in value]
    fits = isinstance(value, int) and value.bit_length() < _WIDEST_INT
    plain = fits or value is None or isinstance(value, float | bytes)
    return jsonable(value if plain else _shown(value))


def as_text(value: Any) -> str:
    """A value as a model reads it: text as it is, anything else as JSON."""
    data = jsonable(value)
    return data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)


def explain(error: ValidationError, most: int = 10) -> str:
    """A validation error on one line, for a model or a person to act on."""
    problems = (
        f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}".removeprefix(": ")
        for problem in error.errors(include_url=False)[:most]
    )
    return "; ".join(problems)


@dataclass(frozen=True)
class Dumped:
    """JSON data that a codec is to store as it is."""

    data: Any


class Codec(Generic[T]):
    """Carries values of one type to JSON data and back."""

    def __init__(self, annotation: Any = Any) -> None:
        self.annotation = annotation

    @cached_property
    def _adapter(self) -> TypeAdapter[T]:
        try:
            return TypeAdapter(self.annotation, config=_ANY_VALUE)
        except PydanticUserError:  # Models, dataclasses and typed dicts bring their own config.
            return TypeAdapter(self.annotation)

    @property
    def is_usable(self) -> bool:
        try:
            return self._adapter.pydantic_complete
        except PydanticUserError:
            return False

    @cached_property
    def schema(self) -> dict[str, Any]:
        return self._adapter.json_schema()

    def load(self, data: Any) -> T:
        return self._adapter.validate_json(json.dumps(data), by_name=True)

    def storable(self, value: Any) -> Dumped:
        """Validate a value or its JSON data, and return what reads back as that every time.

        That is the validated value's own JSON, which fixes its defaults. But with a converting
        validator, an excluded field or a one-way alias, only the data as it was given will do.
        """
        given = in_order(self.dump(value), value)
        if self.annotation is Any:
            return Dumped(given)
        loaded = self.load(given)
        data = in_order(self.dump(loaded), loaded)
        is_instance = isinstance(value, BaseModel) and type(loaded) is type(value)
        if is_instance and loaded != value and data != given:
            raise InputError(
                f"A {type(value).__name__} changes each time it is validated, so it cannot be "
                "saved and read back. Give its fields as a dict, or make its validators leave a "
                "valid value as it is."
            )
        with contextlib.suppress(Exception):  # A user's validator may raise anything at it.
            if self.load(data) == loaded:
                return Dumped(data)
        return Dumped(given)

    def dump(self, value: Any) -> Any:
        """The JSON data that `load` reads back. `value` need not be valid."""
        if isinstance(value, Dumped):
            return value.data
        if self.annotation is Any or isinstance(value, str):
            return jsonable(value)
        try:
            return json.loads(
                self._adapter.dump_json(value, by_alias=True, round_trip=True, warnings=False),
                parse_constant=str,
            )
        except (PydanticSerializationError, UnicodeError):
            return jsonable(value)
