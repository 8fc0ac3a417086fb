"""How a template reads a value: as the Python object, or else as the JSON that it is shown as."""

import inspect
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from jinja2 import StrictUndefined, Template, TemplateError, Undefined, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from tenuto.values import as_text, jsonable
from tenuto.values.classes import is_record


def compile_template(source: str, functions: dict[str, Any]) -> Template:
    syntax = _AsJson().visit(jinja.parse(source))
    return jinja.from_string(syntax.set_environment(jinja), functions)


def handed_on(value: Any) -> Any:
    """What a step's output stands for in a prompt: for an evaluation, its draft."""
    if type(value) is list:
        return [handed_on(item) for item in value]
    if type(value) is dict:
        return {key: handed_on(item) for key, item in value.items()}
    return handed_on(value.as_prompt()) if hasattr(type(value), "as_prompt") else value


class _Environment(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """`order.items` means the key of that name, not the dict's method."""
        if isinstance(obj, Mapping) and attribute in obj:
            return obj[attribute]
        return _or_from_json(super().getattr, obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        return _or_from_json(super().getitem, obj, argument)


def _or_from_json(look_up: Callable[[Any, Any], Any], owner: Any, key: Any) -> Any:
    """Finds a field by its alias, a number or an enum among keys by its text, and a set's item."""
    if isinstance(found := look_up(owner, key), Undefined):
        has_other_keys = isinstance(owner, Mapping) and type(next(iter(owner), "")) is not str
        if is_record(owner) or has_other_keys or type(key) is int:
            with suppress(LookupError, TypeError):
                return _plain(owner)[key]
    return found


class _AsJson(NodeTransformer):
    """Lets a value be sliced, compared with text and asked for a method as its JSON would be."""

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        self.generic_visit(node)
        if isinstance(node.arg, nodes.Slice):
            node.node = _through(_with_method, node.node, "__getitem__")
        return node

    def visit_Call(self, node: nodes.Call) -> nodes.Node:
        self.generic_visit(node)
        if isinstance(method := node.node, nodes.Getattr):
            method.node = _through(_with_method, method.node, method.attr)
        return node

    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:
        self.generic_visit(node)
        sides: list[nodes.Compare | nodes.Operand] = [node, *node.ops]
        for side in sides if any(_is_text(side.expr) for side in sides) else ():
            side.expr = _through(_comparable, side.expr)
        return node


def _through(filter: Callable[..., Any], node: nodes.Expr, *args: str) -> nodes.Expr:
    constants = [nodes.Const(each) for each in args]
    return nodes.Filter(node, filter.__name__, constants, [], None, None, lineno=node.lineno)


def _is_text(node: nodes.Expr) -> bool:
    if isinstance(node, nodes.List | nodes.Tuple):
        return any(map(_is_text, node.items))
    return isinstance(node, nodes.Const) and isinstance(node.value, str)


def _plain(value: Any) -> Any:
    """An iterator, such as Jinja's `loop`, would be used up."""
    return value if isinstance(value, Undefined | Iterator) else jsonable(value)


def _with_method(value: Any, name: str) -> Any:
    return value if hasattr(value, name) else _plain(value)


def _comparable(value: Any) -> Any:
    return _plain(list(value) if isinstance(value, Mapping | Iterator) else value)


def _shown(value: Any) -> Any:
    if inspect.isroutine(value):  # As `{{ previous.title }}` is, where that output is text.
        raise TemplateError(f"{value.__name__!r} is a method there, not a field")
    return value if isinstance(value, Undefined) else as_text(handed_on(value))


def _to_json(value: Any, indent: int | None = None) -> str:
    data = str(value) if isinstance(value, Undefined) else jsonable(value)
    return json.dumps(data, ensure_ascii=False, indent=indent)


jinja = _Environment(undefined=StrictUndefined, finalize=_shown, keep_trailing_newline=True)
jinja.filters["tojson"] = _to_json  # Jinja's own escapes for HTML, and knows no models.
jinja.filters |= {each.__name__: each for each in (_comparable, _with_method)}
jinja.globals.clear()  # Or an input's `range` or `namespace` would mean Jinja's function.
