"""Reading the parameters of users' functions."""

import functools
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, get_origin, get_type_hints

from tenuto.errors import ConfigError
from tenuto.execution.context import Context
from tenuto.execution.runnable import Runnable
from tenuto.values import Codec


def name_of(function: Callable[..., Any]) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def resolve(function: Callable[..., Any], annotation: Any) -> Any:
    """One annotation as a type. `Any` if there is none; its text if it names something unknown."""
    if annotation is inspect.Parameter.empty:
        return Any
    target = inspect.unwrap(function)
    while isinstance(target, functools.partial):
        target = inspect.unwrap(target.func)
    module = inspect.getmodule(target)
    namespace = getattr(target, "__globals__", vars(module) if module else {})
    try:
        alone = SimpleNamespace(__annotations__={"it": annotation})
        return get_type_hints(alone, namespace, include_extras=True)["it"]
    except NameError:
        return str(annotation)


def codec_for(function: Callable[..., Any], annotation: Any) -> Codec[Any] | None:
    """None if values of this type cannot be stored and read back."""
    hint = resolve(function, annotation)
    codec: Codec[Any] = Codec(hint, functools.partial(_classes_near, function))
    return codec if not isinstance(hint, str) and codec.is_usable else None


def _classes_near(function: Callable[..., Any]) -> Iterator[type]:
    """The local classes that a function closes over, and those that its agents and tools give."""
    for cell in getattr(inspect.unwrap(function), "__closure__", None) or ():
        with suppress(ValueError):  # The variable is not assigned yet.
            if issubclass(type(near := cell.cell_contents), type):
                yield near
            elif issubclass(type(near), Runnable):
                yield from near.output_codec.declared_classes


def return_codec(function: Callable[..., Any]) -> Codec[Any] | None:
    return codec_for(function, inspect.signature(function).return_annotation)


def parameter_for(function: Callable[..., Any], kind: type, usual_name: str) -> str | None:
    """The parameter that is annotated as `kind`, or that has its usual name and no annotation."""
    for name, parameter in inspect.signature(function).parameters.items():
        hint = resolve(function, parameter.annotation)
        if (
            (get_origin(hint) or hint) is kind
            or (isinstance(hint, str) and re.match(rf"(\w+\.)*{kind.__name__}\b", hint))
            or (hint is Any and name == usual_name)
        ):
            return name
    return None


def context_parameter(function: Callable[..., Any]) -> str | None:
    return parameter_for(function, Context, "ctx")


def factory_context(factory: Callable[..., Any], owner: str) -> inspect.Parameter | None:
    """The parameter in which a `deps=` function takes the context, if it has one."""
    try:
        parameters = inspect.signature(factory).parameters
    except ValueError:  # A built-in type, such as `dict`.
        return None
    required = [
        name
        for name, p in parameters.items()
        if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    untyped = (name for name in required if parameters[name].annotation is inspect.Parameter.empty)
    name = context_parameter(factory) or next(untyped, None)
    if set(required) - {name}:
        raise ConfigError(f"The deps= function of {owner!r} may take a Context, and nothing else.")
    return parameters[name] if name else None
