"""Validating a value as it enters a run, and again where its saved form is not enough."""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import Any

from pydantic_core import SchemaValidator, core_schema

from tenuto.values.classes import adapter_of, is_record
from tenuto.values.core_schemas import (
    Schema,
    fields_in,
    record_in,
    rewrite,
    validator_for,
    without,
)
from tenuto.values.unions import with_named_members

_AROUND = ("function-before", "function-after", "function-wrap")
_PYDANTICS_OWN = ("pydantic._internal.", "pydantic.networks")


class Validators:
    """The ways to validate one type.

    Args:
        schema: Its Pydantic core schema.
        config: The core config for the parts that have none of their own.
        plain: Pydantic's own validator for it, if one is built already.
    """

    def __init__(self, schema: Any, config: Any = None, plain: Any = None) -> None:
        self._schema, self._config = schema, config
        self._plain = plain or validator_for(schema, config)

    @cached_property
    def full(self) -> Any:
        """The validator for a value that enters a run. It guesses no member or class."""
        schema = self._guarded(self._schema)
        return self._plain if schema is self._schema else validator_for(schema, self._config)

    @cached_property
    def lenient(self) -> SchemaValidator:
        """The validator for a value that was valid once. It skips validators that now raise."""
        return validator_for(self._guarded(rewrite(self._schema, _lenient)), self._config)

    def load(self, text: str) -> Any:
        """Read the JSON of a value that was valid once. Raises `ValidationError`."""
        with suppress(Exception):  # A validator that looks at live data may raise anything.
            return self._plain.validate_json(text, by_name=True)
        return self.lenient.validate_json(text, by_name=True)

    def as_it_is(self, value: Any) -> Any:
        """Check a value's types, with no conversion or validator. Raises `ValidationError`."""
        return self._types_only.validate_python(value, strict=True, by_name=True)

    @cached_property
    def _types_only(self) -> SchemaValidator:
        schema = rewrite(rewrite(self._schema, _types_only), _keeping_instances, self._config)
        return validator_for(schema, self._config)

    def _guarded(self, schema: Any) -> Any:
        schema = rewrite(schema, _keeping_instances, self._config)
        return with_named_members(schema, self._config, names_required=False) or schema


@lru_cache(1024)
def for_class(kind: Any, trusted: Collection[str] = ()) -> Validators:
    """The validators of a class. Its `trusted` fields take any value, and leave it as it is."""
    adapter = adapter_of(kind)
    if not trusted:
        return Validators(adapter.core_schema, plain=adapter)
    fields = fields_in(record_in(adapter.core_schema, kind))
    skipped = {id(field) for name, field in fields.items() if name in trusted}

    def trust(old: Schema, new: Schema, _: Any) -> Schema:
        return new | {"schema": core_schema.any_schema()} if id(old) in skipped else new

    return Validators(rewrite(adapter.core_schema, trust))


@lru_cache(1024)
def for_field(kind: Any, name: str) -> Validators:
    """The validators of one field of a record, without the rest of it."""
    whole: Any = adapter_of(kind).core_schema
    record = record_in(whole, kind)
    schema = fields_in(record)[name]["schema"]
    if definitions := whole.get("definitions"):
        schema = core_schema.definitions_schema(schema, definitions)
    return Validators(schema, record.get("config"))


def _keeping_instances(_: Schema, part: Schema, config: Any) -> Any:
    """Turns off each way in which Pydantic builds one record from an instance of another."""
    kind, config = part["type"], config or {}
    if kind in ("model", "dataclass"):
        revalidates = part.get("revalidate_instances", config.get("revalidate_instances"))
        return part if revalidates in (None, "never") else part | {"revalidate_instances": "never"}
    if kind == "named-tuple" or (kind == "model-fields" and config.get("from_attributes")):
        inner = without(part, "ref")
        guard = partial(_no_other_record, part.get("cls", ()))
        guarded = core_schema.no_info_wrap_validator_function(guard, inner)
        return core_schema.json_or_python_schema(inner, guarded, ref=part.get("ref"))
    return part


def _no_other_record(kind: Any, value: Any, validate: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return value
    if is_record(value):
        raise ValueError(f"this is of another class, {type(value).__name__}. Convert it yourself")
    return validate(value)


def _is_user_validator(part: Schema) -> bool:
    """Whether a part is a user's validator, and not a function that Pydantic builds types with."""
    if part["type"] not in _AROUND:
        return False
    function = part["function"]["function"]
    module = getattr(getattr(function, "func", function), "__module__", None) or ""
    return not module.startswith(_PYDANTICS_OWN)


def _without_now_check(part: Schema) -> Any:
    """A schema's part without its demand that a date be in the future or the past."""
    return without(part, "now_op") if "now_op" in part else part


def _types_only(_: Schema, part: Schema, config: Any) -> Any:
    if not _is_user_validator(part):
        return _without_now_check(part)
    return part["schema"] | ({"ref": part["ref"]} if "ref" in part else {})


def _lenient(_: Schema, part: Schema, config: Any) -> Any:
    if not _is_user_validator(part):
        return _without_now_check(part)

    def attempt(value: Any, *rest: Any) -> Any:
        with suppress(Exception):
            return part["function"]["function"](value, *rest)
        return rest[0](value) if part["type"] == "function-wrap" else value

    return part | {"function": part["function"] | {"function": attempt}}
