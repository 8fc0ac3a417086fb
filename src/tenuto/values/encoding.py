"""A value as tagged JSON that records the type of each of its parts.

JSON's own values stand for themselves. Anything else is an object with one key, its tag, as in
`{"$decimal": "10"}` or `{"$record": ["Deny", {"reason": "fraud"}]}`.
"""

import json
import math
import sys
from contextlib import suppress
from enum import Enum
from typing import Any

from pydantic import BaseModel, Secret, SecretBytes, SecretStr

from tenuto.errors import InputError
from tenuto.values.classes import adapter_of, attributes_of, declared_fields, is_record, module_of
from tenuto.values.comparing import difference
from tenuto.values.plain import DEEPEST, WIDEST_INT, is_generator, jsonable
from tenuto.values.stdlib import BASES, BY_TYPE

_SECRETS = (Secret, SecretBytes, SecretStr)
_NUMPY_KINDS = "biufU"


class Unsavable(InputError):
    """A value would not come back as it is. The message names the field and the fix."""

    def __init__(self, problem: str, what: str = "The value", field: str = "") -> None:
        super().__init__(problem)
        self.problem, self.what, self.field = problem, what, field

    def __str__(self) -> str:
        subject = self.field.removeprefix(".") or "it"
        return f"{self.what} cannot be saved: {subject} {self.problem}"


class Encoder:
    """Encodes one value. Raises `Unsavable`."""

    def __init__(self) -> None:
        self.labels: dict[type, str] = {}
        """The user's classes in it."""
        self._within: set[int] = set()

    @property
    def classes(self) -> dict[str, Any]:
        """By label: the module, the name and the declared fields of each class."""
        return {
            label: [module_of(kind), kind.__qualname__, declared_fields(kind)]
            for kind, label in self.labels.items()
        }

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if (
            value is None
            or kind in (str, bool)
            or (kind is int and value.bit_length() < WIDEST_INT)
            or (kind is float and math.isfinite(value))
        ):
            return value
        if id(value) in self._within:
            return self.refuse(value, "contains itself. Break the cycle.")
        if len(self._within) > DEEPEST:
            return self.refuse(value, f"is nested more than {DEEPEST} deep.")
        self._within.add(id(value))
        try:
            return self._composite(value)
        finally:
            self._within.discard(id(value))

    def refuse(self, value: Any, problem: str) -> Any:
        raise Unsavable(problem)

    def _composite(self, value: Any) -> Any:
        kind = type(value)
        if kind in (list, tuple):
            items = [self._at(f"[{index}]", item) for index, item in enumerate(value)]
            return items if kind is list else {"$tuple": items}
        if kind is dict:
            if all(type(key) is str and not key.startswith("$") for key in value):
                return self._fields(value)
            pairs = [[self.encode(k), self._at(f"[{k!r:.40}]", item)] for k, item in value.items()]
            return {"$dict": pairs}
        if kind in (set, frozenset):  # Sorted, since their order differs between processes.
            return {f"${kind.__name__}": sorted(map(self.encode, value), key=json.dumps)}
        if form := BY_TYPE.get(kind):
            try:
                parts = form.take_apart(value)
            except ValueError as fix:
                return self.refuse(value, f"is a {kind.__name__} that would change. {fix}")
            return {f"${form.tag}": self.encode(parts)}
        return self._object(value)

    def _object(self, value: Any) -> Any:
        kind, numpy = type(value), sys.modules.get("numpy")
        if isinstance(value, _SECRETS):
            return self.refuse(value, "is a secret, and secrets are never stored. Pass it in deps.")
        if isinstance(value, Enum):
            return {"$enum": [self._label(kind), self.encode(value.value)]}
        is_array = numpy and (kind is numpy.ndarray or isinstance(value, numpy.generic))
        if is_array and value.dtype.kind in _NUMPY_KINDS:
            shape = list(value.shape) if hasattr(kind, "__len__") and value.ndim else None
            return {"$numpy": [value.dtype.str, shape, self.encode(value.tolist())]}
        try:
            return self._by_attributes(value)
        except Unsavable:
            if encoded := self._by_own_schema(value):
                return encoded
            raise

    def _by_attributes(self, value: Any) -> Any:
        kind = type(value)
        if is_record(value):
            record = [self._label(kind), self._fields(attributes_of(value))]
            if isinstance(value, BaseModel):
                unset = sorted(type(value).model_fields.keys() - value.model_fields_set)
                rest = {"extra": value.model_extra, "private": value.__pydantic_private__}
                state = {key: self.encode(part) for key, part in rest.items() if part}
                record += filter(None, [state | ({"unset": unset} if unset else {})])
            return {"$record": record}
        if base := next((base for base in BASES if isinstance(value, base)), None):
            parts = self.encode(BASES[base](value)), self._fields(attributes_of(value))
            return {"$subclass": [self._label(kind), *parts]}
        return self.refuse(value, f"is {_with_article(kind.__name__)}. {_fix_for(value)}")

    def _by_own_schema(self, value: Any) -> Any:
        """A URL, or a model with a field of a foreign type, may say itself how it is JSON."""
        kind: Any = type(value)
        if is_record(value) or hasattr(kind, "__get_pydantic_core_schema__"):
            with suppress(Exception):  # Its serializers and validators may raise anything.
                adapter = adapter_of(kind)
                text = adapter.dump_json(value, by_alias=True, round_trip=True, warnings=False)
                if difference(value, adapter.validate_json(text, by_name=True)) is None:
                    return {"$json": [self._label(kind), text.decode()]}
        return None

    def _fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {name: self._at(f".{name}", item) for name, item in fields.items()}

    def _at(self, field: str, item: Any) -> Any:
        try:
            return self.encode(item)
        except Unsavable as refusal:
            refusal.field = field[:60] + refusal.field
            raise

    def _label(self, kind: type) -> str:
        if kind not in self.labels:
            namesakes = sum(other.__name__ == kind.__name__ for other in self.labels)
            self.labels[kind] = kind.__name__ + "'" * namesakes
        return self.labels[kind]


class LooseEncoder(Encoder):
    """For a value that is only compared or shown, and never read back."""

    def __init__(self, *, allow_secrets: bool) -> None:
        super().__init__()
        self.hidden: list[Any] = []
        """The parts that the encoding does not tell apart from others of their type."""
        self._allow_secrets = allow_secrets

    def refuse(self, value: Any, problem: str) -> Any:
        is_secret = isinstance(value, _SECRETS)
        if is_generator(value) or (is_secret and not self._allow_secrets):
            raise Unsavable(problem)
        shown = json.dumps(jsonable(value))
        if is_secret or " at 0x" in shown:
            self.hidden.append(value)
            shown = ""
        return {"$other": [type(value).__name__, shown]}

    def _by_own_schema(self, value: Any) -> Any:
        return None


def _with_article(name: str) -> str:
    return f"{'an' if name[:1].lower() in 'aeiou' else 'a'} {name}"


def _fix_for(value: Any) -> str:
    if hasattr(type(value), "columns"):
        return "Use its rows, as in frame.to_dict('records')."
    if hasattr(type(value), "__iter__"):
        return "Turn it into a list."
    return "Use plain data, a dataclass or a Pydantic model, and pass live objects in deps."
