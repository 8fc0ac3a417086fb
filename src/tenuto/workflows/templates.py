"""Prompt templates. Only what a developer wrote is ever compiled; run data is only inserted."""

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from jinja2 import StrictUndefined, TemplateError, Undefined, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic import BaseModel

from tenuto.errors import ConfigError, InputError
from tenuto.values import as_text, jsonable
from tenuto.workflows.state import State

_ALWAYS = ("input", "outputs", "previous")


class _Environment(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """`order.items` means the key of that name, not the dict's method."""
        if isinstance(obj, Mapping) and attribute in obj:
            return obj[attribute]
        return super().getattr(obj, attribute)


def _shown(value: Any) -> Any:
    return value if isinstance(value, Undefined) else as_text(handed_on(value))


def handed_on(value: Any) -> Any:
    """What a step's output stands for in a prompt: for an evaluation, its draft."""
    return value.as_prompt() if hasattr(type(value), "as_prompt") else value


def _to_json(value: Any, indent: int | None = None) -> str:
    data = str(value) if isinstance(value, Undefined) else jsonable(value)
    return json.dumps(data, ensure_ascii=False, indent=indent)


_jinja = _Environment(undefined=StrictUndefined, finalize=_shown, keep_trailing_newline=True)
_jinja.filters["tojson"] = _to_json  # Jinja's own escapes for HTML, and knows no models.


@dataclass(frozen=True)
class Known:
    """What a template at some point of a workflow may refer to."""

    input: Any
    """The input's type, or None where it has none."""
    outputs: Mapping[str, Any] = field(default_factory=dict)
    """The type of each."""
    local: Collection[str] = ()


class Template:
    def __init__(self, source: str) -> None:
        self.source = source
        try:
            self.syntax = _jinja.parse(source)
            self.variables = meta.find_undeclared_variables(self.syntax)
            self._compiled = _jinja.from_string(source)
        except TemplateError as error:
            raise ConfigError(f"The template {source!r:.80} is not valid: {error}.") from None

    def check(self, known: Known) -> set[str]:
        """Returns the names that only an untyped input can supply."""
        for root, *path in self.references():
            if root == "outputs" and path:
                if path[0] not in known.outputs:
                    raise self._unknown(f"outputs.{path[0]}", "an earlier step", known.outputs)
                self._check_field(f"outputs.{path[0]}", known.outputs[path[0]], path[1:])
            elif root == "input":
                self._check_field(root, known.input, path)
        others = self.variables - {*_ALWAYS, *known.local}
        if (fields := _fields(known.input)) is None:
            return others
        if missing := others - set(fields):
            raise self._unknown(min(missing), "a known name", [*fields, *_ALWAYS, *known.local])
        return set()

    def references(self) -> Iterator[list[str]]:
        """Each use of a variable, with the attributes read from it."""
        called = {id(call.node) for call in self.syntax.find_all(nodes.Call)}
        stack: list[nodes.Node] = [self.syntax]
        while stack:
            node = stack.pop()
            path = _path(node)
            if path and path[0] in self.variables:
                yield path[:-1] if id(node) in called and len(path) > 1 else path
            else:
                stack.extend(node.iter_child_nodes())

    def render(self, state: State) -> str:
        try:
            return self._compiled.render(self._values(state))
        except TemplateError as error:
            raise InputError(f"The template {self.source!r:.80} failed: {error}.") from None

    def _values(self, state: State) -> dict[str, Any]:
        values = {}
        given = state.input if self.variables - {"outputs", "previous", *state.local} else None
        for name in self.variables:
            if name in state.local or name in _ALWAYS:
                values[name] = getattr(state, name)
            elif not isinstance(found := _jinja.getattr(given, name), Undefined):
                values[name] = found
        return values

    def _check_field(self, label: str, annotation: Any, path: list[str]) -> None:
        is_model = isinstance(annotation, type) and issubclass(annotation, BaseModel)
        fields = _fields(annotation) if is_model else None
        if fields and path and path[0] not in fields and not hasattr(annotation, path[0]):
            raise self._unknown(f"{label}.{path[0]}", "a field", fields)

    def _unknown(self, name: str, what: str, choices: Collection[str]) -> ConfigError:
        return ConfigError(
            f"The template {self.source!r:.80} uses {name}, which is not {what}. "
            f"Available: {', '.join(choices) or 'none'}."
        )


def _fields(annotation: Any) -> list[str] | None:
    """None where the type does not say."""
    if annotation in (str, int, float):
        return []
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        is_open = annotation.model_config.get("extra") == "allow"
        return None if is_open else [*annotation.model_fields, *annotation.model_computed_fields]
    return list(getattr(annotation, "__dataclass_fields__", ())) or None


def _path(node: nodes.Node) -> list[str] | None:
    if isinstance(node, nodes.Name):
        return [node.name]
    if isinstance(node, nodes.Getattr):
        key = node.attr
    elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Const):
        key = str(node.arg.value)
    else:
        return None
    above = _path(node.node)
    return above and [*above, key]
