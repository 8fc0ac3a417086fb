"""Checks values against a declared type, saves them and reads them back."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import PydanticSerializationError

from tenuto.values.classes import Finder, attributes_of, classes_in, is_record, type_text
from tenuto.values.comparing import difference
from tenuto.values.decoding import Decoder, Unreadable
from tenuto.values.encoding import Encoder, LooseEncoder, Unsavable
from tenuto.values.plain import drained, in_order, jsonable
from tenuto.values.unions import validator_for, with_named_members

T = TypeVar("T")

_ANY_VALUE = ConfigDict(
    ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="strings"
)


@dataclass(frozen=True)
class Saved:
    """A value in the form that the journal keeps."""

    data: Any
    """As plain JSON data, which is what models and people are shown."""
    exact: dict[str, Any] | None = None
    """What it takes to read it back: its declared `type`, and where plain JSON would lose
    something, its tagged `value` and the `classes` in it."""

    def is_like(self, other: "Saved") -> bool:
        """Whether both stand for one value. Without two exact forms, the plain ones decide."""
        mine, theirs = ((each.exact or {}).get("value") for each in (self, other))
        return bool(self.data == other.data and (mine == theirs or None in (mine, theirs)))


class Codec(Generic[T]):
    """Carries values of one type to the journal and back.

    Args:
        annotation: The declared type.
        at_hand: Gives further classes that may be in a value, and that no module has by name.
    """

    def __init__(
        self, annotation: Any = Any, at_hand: Callable[[], Iterable[type]] = tuple
    ) -> None:
        self.annotation = annotation
        self._at_hand = at_hand

    @classmethod
    def around(cls, value: Any) -> "Codec[Any]":
        """For any value that has only classes that this one has, or that can be found by name."""
        encoder = LooseEncoder(allow_secrets=True)
        with suppress(Unsavable):
            encoder.encode(value)
        return cls(Any, encoder.labels.keys)

    @property
    def is_usable(self) -> bool:
        try:
            return self._adapter.pydantic_complete
        except PydanticUserError:
            return False

    @cached_property
    def schema(self) -> dict[str, Any]:
        """The JSON Schema of what `read` takes."""
        return self.json_schema(names_required=False)

    def json_schema(
        self, *, names_required: bool, generator: type[GenerateJsonSchema] = GenerateJsonSchema
    ) -> dict[str, Any]:
        """`names_required` has the data name its member wherever a union's look alike."""
        plain = self._adapter.json_schema(schema_generator=generator)
        named = with_named_members(self._adapter.core_schema, None, names_required=names_required)
        return generator().generate(named) if named else plain

    def load(self, data: Any) -> T:
        """From JSON data that `dump` wrote."""
        return self._adapter.validate_json(json.dumps(data), by_name=True)

    def dump(self, value: Any) -> Any:
        """As plain JSON data. `value` need not be valid."""
        if self.annotation is Any or isinstance(value, str):
            return jsonable(value)
        try:
            return json.loads(
                self._adapter.dump_json(value, by_alias=True, round_trip=True, warnings=False),
                parse_constant=str,
            )
        except (PydanticSerializationError, UnicodeError):
            return jsonable(value)

    def read(self, data: Any, *, by_name: bool = True) -> T:
        """From JSON data that a model or a person wrote. Raises `ValidationError`."""
        value: T = self._validator.validate_json(json.dumps(data), by_name=by_name)
        return value

    def validate(self, value: Any) -> T:
        """A Python value, or its JSON data, as this type. Raises `ValidationError`.

        An instance of a model or dataclass stands as it is, and never becomes one of another class.
        """
        value = drained(value)
        if self.annotation is Any:
            return value  # type: ignore[no-any-return]
        try:
            return self._validator.validate_python(value, by_name=True)  # type: ignore[no-any-return]
        except ValidationError as error:
            with suppress(ValidationError, Unsavable):
                LooseEncoder(allow_secrets=False).encode(value)
                converted = self.read(jsonable(value))
                if not _changes_class(value, converted):
                    return converted
            raise error from None

    def show(self, value: Any, what: str) -> Saved:
        """A valid value as plain JSON alone. Raises `Unsavable` if it holds a secret."""
        value = drained(value)
        try:
            LooseEncoder(allow_secrets=False).encode(value)
        except Unsavable as refusal:
            refusal.what = what
            raise
        return Saved(in_order(self.dump(value), value))

    def store(self, value: Any, what: str) -> Saved:
        """A valid value in a form that `restore` reads. Raises `Unsavable`, naming `what`."""
        value = drained(value)
        try:
            saved = self.record(value)
            if saved.exact and "value" in saved.exact:
                self._check_round_trip(value, saved)
        except Unsavable as refusal:
            # The declared type may bring a serializer and a validator of its own.
            with suppress(Exception):
                if difference(value, self.load(data := self.dump(value))) is None:
                    return Saved(data)
            refusal.what = what
            raise refusal from None
        return saved

    def record(self, value: Any) -> Saved:
        """`store` without its check, for a reader that has the value's classes at hand."""
        encoder = Encoder()
        tagged = encoder.encode(value)
        data = in_order(self.dump(value), value)
        exact: dict[str, Any] = {"type": self._type_text}
        if encoder.labels or tagged != data:
            return Saved(data, exact | {"value": tagged, "classes": encoder.classes})
        return Saved(data, None if self.annotation in (Any, str) else exact)

    def restore(self, saved: Saved) -> T:
        """Raises `ValidationError` or `Unreadable` if today's type does not fit the value."""
        if (exact := saved.exact) is None:
            return saved.data if self.annotation is Any else self.load(saved.data)
        if "value" not in exact:
            is_same = exact["type"] == self._type_text
            return saved.data if is_same else self.read(saved.data)
        decoder = Decoder(exact["classes"], Finder(self.classes))
        value: T = decoder.decode_as(exact["value"], exact["type"], self._type_text, self.validate)
        return value

    def receive(self, saved: Saved) -> T:
        """`restore` for a value that was saved before it was validated, as an answer is."""
        return self.restore(saved) if saved.exact else self.read(saved.data)

    def classes(self) -> Iterator[type]:
        """Those that its values may hold."""
        yield from self.declared_classes
        yield from self._at_hand()

    def _check_round_trip(self, value: Any, saved: Saved) -> None:
        try:
            copy = self.restore(Saved(saved.data, json.loads(json.dumps(saved.exact))))
        except Unreadable as error:
            raise Unsavable(
                f"could not be read back, since {error}. Define the class at the top level of "
                "its module, or name it in the annotation."
            ) from None
        except Exception as error:  # A class of the user's may refuse to be built in any way.
            raise Unsavable(f"could not be read back ({error!r:.200}). Use plain data.") from None
        if (field := difference(value, copy)) is not None:
            raise Unsavable("would come back changed. Use a simpler type for it.", field=field)

    @cached_property
    def declared_classes(self) -> list[type]:
        return list(classes_in(self._adapter.core_schema))

    @cached_property
    def _type_text(self) -> str:
        return type_text(self.annotation)

    @cached_property
    def _adapter(self) -> TypeAdapter[T]:
        try:
            return TypeAdapter(self.annotation, config=_ANY_VALUE)
        except PydanticUserError:  # Models, dataclasses and typed dicts bring their own config.
            return TypeAdapter(self.annotation)

    @cached_property
    def _validator(self) -> Any:
        adapter = self._adapter
        adapter.rebuild()
        named = with_named_members(adapter.core_schema, _ANY_VALUE, names_required=False)
        return validator_for(named, _ANY_VALUE) if named else adapter


def _changes_class(value: Any, converted: Any) -> bool:
    """Whether a record has been read, by its fields, as a record of another class."""
    if is_record(value) and is_record(converted) and type(value) is not type(converted):
        return True
    mine, theirs = (attributes_of(v) if is_record(v) else v for v in (value, converted))
    if isinstance(mine, Mapping) and isinstance(theirs, Mapping):
        return any(_changes_class(item, theirs.get(key)) for key, item in mine.items())
    if isinstance(mine, list | tuple) and isinstance(theirs, list | tuple):
        return any(map(_changes_class, mine, theirs))
    return False
