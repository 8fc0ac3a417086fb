"""Unions whose members look alike as JSON, such as `Approve | Deny`.

Pydantic takes the first member that fits. Here the data names its member, as in
`{"Deny": {"reason": "fraud"}}`, and data that names none is read only if it can mean only one.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pydantic import ValidationError
from pydantic_core import SchemaValidator, core_schema

from tenuto.values.comparing import difference

Schema = dict[str, Any]

_RECORDS = ("model", "dataclass", "typed-dict")
_ARRAYS = ("list", "set", "frozenset", "tuple", "deque", "generator")
_NOT_SCHEMAS = ("metadata", "serialization", "default", "config", "expected", "members")


def with_named_members(schema: Any, config: Any, *, names_required: bool) -> Any:
    """A Pydantic core schema with its unions of look-alikes replaced, or None if it has none.

    `names_required` leaves the bare members out of the JSON Schema. They are read either way.
    """
    rewriter = _Rewriter(schema, names_required)
    rewritten = rewriter.rewrite(schema, config)
    rewriter.definitions = rewritten.get("definitions", [])
    return rewritten if rewriter.has_rewritten else None


def validator_for(schema: Any, config: Any) -> SchemaValidator:
    # A model's ready-made validator knows nothing of the changes to its schema.
    return SchemaValidator(schema, config, _use_prebuilt=False)


class _Rewriter:
    def __init__(self, root: Schema, names_required: bool) -> None:
        self.definitions: list[Any] = []
        self.has_rewritten = False
        self._originals = {each["ref"]: each for each in root.get("definitions", ())}
        self._names_required = names_required

    def rewrite(self, part: Any, config: Any) -> Any:
        if type(part) in (list, tuple):
            return type(part)(self.rewrite(each, config) for each in part)
        if type(part) is not dict:
            return part
        # A dict of fields has no type of its own, though one of its fields may be named "type".
        is_schema = isinstance(part.get("type"), str)
        config = part.get("config", config) if is_schema else config
        new = {
            key: item if is_schema and key in _NOT_SCHEMAS else self.rewrite(item, config)
            for key, item in part.items()
        }
        is_union = is_schema and part["type"] == "union" and part.get("mode") != "left_to_right"
        return self._union(part, new, config) if is_union else new

    def core(self, schema: Schema) -> Schema:
        """Without the references, defaults and validators around it."""
        while schema["type"] not in _RECORDS or schema.get("root_model"):
            inner = (
                self._originals.get(schema.get("schema_ref"))
                or schema.get("schema")
                or schema.get("json_schema")
                or schema.get("lax_schema")
            )
            if not inner:
                break
            schema = inner
        return schema

    def items(self, schema: Schema) -> Schema | None:
        items = schema.get("items_schema") or schema.get("values_schema")
        return self.core(items[0] if isinstance(items, list) else items) if items else None

    def fields(self, record: Schema) -> dict[str, Schema]:
        """By each name that they go by."""
        while "schema" in record:
            record = record["schema"]
        fields = record.get("fields", {})
        named = fields if isinstance(fields, dict) else {each["name"]: each for each in fields}
        return named | {alias: each for each in named.values() for alias in _aliases(each)}

    def _describe(self, schema: Schema | None, depth: int = 0) -> tuple[str, str | None]:
        """Its shape as JSON, and a name if there is a class in it."""
        kind = schema["type"] if schema and depth < 3 else "any"
        if schema and kind in (*_RECORDS, "enum"):
            name = getattr(schema.get("cls"), "__name__", "record")
            return "enum" if kind == "enum" else "object", name
        if schema and kind in (*_ARRAYS, "dict"):
            shape, inner = self._describe(self.items(schema), depth + 1)
            return "object" if kind == "dict" else f"[{shape}]", inner and f"{kind}_of_{inner}"
        return ("object", "choice") if kind == "tagged-union" else (kind, None)

    def _union(self, original: Schema, new: Schema, config: Any) -> Any:
        cores = [self.core(choice) for choice in _choices(original)]
        described = list(map(self._describe, cores))
        shapes = [shape for shape, _ in described]
        contested = {shape for shape, name in described if name and shapes.count(shape) > 1}
        if not contested:
            return new
        self.has_rewritten = True
        members: dict[str, _Member] = {}
        others = []
        for choice, core, (shape, name) in zip(_choices(new), cores, described, strict=True):
            if shape in contested:
                name = "".join(c if c.isalnum() else "_" for c in name or core["type"]).strip("_")
                name += f"_{len(members) + 1}" if name in members else ""
                members[name] = _Member(choice, config, self, core)
            else:
                others.append(choice)
        whole = {key: item for key, item in new.items() if key not in ("ref", "metadata")}
        rest = _Member({**whole, "choices": others}, config, self) if others else None
        picker = _Picker(members, _Member(whole, config, self), rest)
        return core_schema.with_info_plain_validator_function(
            picker.validate,
            json_schema_input_schema=core_schema.union_schema([*self._shown(members), *others]),
            ref=new.get("ref"),
            metadata=new.get("metadata"),
        )

    def _shown(self, members: "dict[str, _Member]") -> list[Any]:
        bare = [member.schema for member in members.values()]
        if self._name_themselves([member.core for member in members.values()]):
            return bare
        named = [
            core_schema.typed_dict_schema(
                {name: core_schema.typed_dict_field(member.schema)}, extra_behavior="forbid"
            )
            for name, member in members.items()
        ]
        return named if self._names_required else [*named, *bare]

    def _name_themselves(self, members: list[Any]) -> bool:
        """Enums with no value in common do, and so do records that differ in a literal field."""
        if all(member["type"] == "enum" for member in members):
            return _are_disjoint([[each.value for each in m["members"]] for m in members])
        fields = list(map(self.fields, members))
        return any(
            _are_disjoint([self.core(each[name]).get("expected") for each in fields])
            for name in fields[0]
            if all(name in each for each in fields)
        )


def _choices(union: Schema) -> list[Schema]:
    return [choice[0] if isinstance(choice, tuple) else choice for choice in union["choices"]]


def _aliases(field: Schema) -> Iterator[str]:
    alias = field.get("validation_alias") or []
    paths: Any = [[alias]] if isinstance(alias, str) else alias
    for path in paths if paths and isinstance(paths[0], list) else filter(None, [paths]):
        yield path[0]


def _are_disjoint(groups: list[Any]) -> bool:
    values = [repr(value) for group in groups for value in group or ()]
    return all(groups) and len(set(values)) == len(values)


@dataclass
class _Member:
    schema: Any
    config: Any
    rewriter: _Rewriter
    core: Any = None

    @cached_property
    def _validator(self) -> SchemaValidator:
        schema: Any = core_schema.definitions_schema(self.schema, self.rewriter.definitions)
        return validator_for(schema, self.config)

    def validate(self, data: Any, mode: str) -> Any:
        if mode == "json":
            with suppress(TypeError):  # A validator further out has put objects in it.
                return self._validator.validate_json(json.dumps(data), by_name=True)
        return self._validator.validate_python(data, by_name=True)

    def known_keys(self, data: Any, schema: Schema | None = None) -> int:
        """How many keys of the data are fields of this member."""
        schema = schema or self.core
        if schema["type"] in _RECORDS:
            fields = self.rewriter.fields(schema)
            return sum(key in fields for key in data) if type(data) is dict else 0
        items = self.rewriter.items(schema)
        if not items or type(data) not in (list, dict):
            return 0
        values = data.values() if type(data) is dict else data
        return sum(self.known_keys(item, items) for item in values)


@dataclass
class _Picker:
    members: dict[str, _Member]
    whole: _Member
    rest: _Member | None
    """The members that look like no other."""

    def validate(self, data: Any, info: core_schema.ValidationInfo) -> Any:
        if type(data) not in (dict, list, str, int):  # An instance says what it is.
            return self.whole.validate(data, "python")
        known = {name: member.known_keys(data) for name, member in self.members.items()}
        most = max(known.values())
        if type(data) is dict and len(data) == 1 and not most:
            [(name, content)] = data.items()
            if name in self.members:
                return self.members[name].validate(content, info.mode)
        if info.mode == "python" and type(data) is dict:
            for member in self.members.values():
                with suppress(ValidationError):
                    if member.core["type"] == "dict":
                        return member.validate(data, "python")
        if self.rest and not most:
            with suppress(ValidationError):
                return self.rest.validate(data, info.mode)
        # Only the closest are tried, or a member with no fields would take any mistake.
        return self._only_fit([name for name in known if known[name] == most], data, info.mode)

    def _only_fit(self, names: list[str], data: Any, mode: str) -> Any:
        fits, errors = {}, []
        for name in names:
            try:
                fits[name] = self.members[name].validate(data, mode)
            except ValidationError as error:
                errors.append(error)
        if not fits:
            raise min(errors, key=ValidationError.error_count)
        first, *others = fits.values()
        if any(difference(first, other) is not None for other in others):
            raise ValueError(
                f'this could be {" or ".join(fits)}. Say which, as in {{"{list(fits)[-1]}": ...}}'
            )
        return first
