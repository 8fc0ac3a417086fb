"""The user's classes in a saved value: what they hold, and finding them again by name."""

import dataclasses
import sys
import types
import typing
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache, reduce
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel, PydanticUserError, TypeAdapter
from pydantic.fields import FieldInfo
from typing_extensions import is_typeddict

_CACHED = 1024


def is_record(value: Any) -> bool:
    """Whether it is an instance of a Pydantic model, a dataclass or a named tuple."""
    kind = type(value)
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    return is_named_tuple or issubclass(kind, BaseModel) or dataclasses.is_dataclass(kind)


def attributes_of(value: Any) -> dict[str, Any]:
    """An object's fields and other state, without what it only caches."""
    kind = type(value)
    is_named_tuple = isinstance(value, tuple) and hasattr(kind, "_fields")
    slots = () if isinstance(value, BaseModel) else _slots_of(kind)
    state = dict(value._asdict()) if is_named_tuple else {}
    state |= {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return state | {
        name: item
        for name, item in getattr(value, "__dict__", {}).items()
        if not (name.startswith("__") or isinstance(getattr(kind, name, None), cached_property))
    }


def _slots_of(kind: type) -> Iterator[str]:
    for base in kind.__mro__:
        for name, member in vars(base).items() if "__slots__" in vars(base) else ():
            if isinstance(member, types.MemberDescriptorType):
                yield name


@lru_cache(_CACHED)
def declared_fields(kind: Any) -> dict[str, str]:
    """The `type_text` of each field of a record."""
    if issubclass(kind, BaseModel):
        return {n: type_text(f.annotation) + _limits([f]) for n, f in kind.model_fields.items()}
    if dataclasses.is_dataclass(kind):
        return {field.name: type_text(field.type) for field in dataclasses.fields(kind)}
    hints = getattr(kind, "__annotations__", {})
    return {name: type_text(hints.get(name, Any)) for name in getattr(kind, "_fields", ())}


def type_text(annotation: Any, within: tuple[Any, ...] = ()) -> str:
    """A type, worded alike in every process. It shows whether a deploy has changed the type."""
    origin, args = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return type_text(args[0], within) + _limits(args[1:])
    if origin is Literal:
        return f"Literal{list(map(str, args))}"
    if origin in (typing.Union, types.UnionType):
        return " | ".join(sorted(type_text(arg, within) for arg in args))
    if origin:
        return f"{type_text(origin)}[{', '.join(type_text(arg, within) for arg in args)}]"
    if annotation not in within and is_typeddict(annotation):
        hints = annotation.__annotations__.items()
        return str({name: type_text(hint, (*within, annotation)) for name, hint in hints})
    if annotation not in within and hasattr(type(annotation), "__value__"):  # A `type` alias.
        return type_text(annotation.__value__, (*within, annotation))
    return getattr(annotation, "__name__", None) or str(annotation)


def _limits(metadata: Iterable[Any]) -> str:
    """Ranges, lengths and patterns. Validators are code, which has no stable text."""
    flat = [m for each in metadata for m in (each.metadata if type(each) is FieldInfo else [each])]
    return "".join(f" {text}" for text in map(repr, flat) if "0x" not in text)


@lru_cache(_CACHED)
def adapter_of(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def module_of(kind: type) -> str:
    """A script goes by the name under which a worker would import it."""
    if kind.__module__ not in ("__main__", "__mp_main__"):
        return kind.__module__
    return _script_name()


def _script_name() -> str:
    main = sys.modules["__main__"]
    spec = getattr(main, "__spec__", None)
    return str(spec.name) if spec else Path(getattr(main, "__file__", "__main__")).stem


def classes_in(schema: Any) -> Iterator[type]:
    """Those that a Pydantic core schema names."""
    stack, seen = [schema], set()
    while stack:
        part = stack.pop()
        if isinstance(part, type):
            yield part
        elif isinstance(part, dict | list | tuple) and id(part) not in seen:
            seen.add(id(part))
            stack.extend(part.values() if isinstance(part, dict) else part)


class Finder:
    """Finds a class among those at hand, or in a module that is loaded. It imports nothing."""

    def __init__(self, at_hand: Callable[[], Iterable[type]]) -> None:
        self._at_hand = at_hand

    def find(self, module: str, name: str) -> type | None:
        def is_it(kind: type) -> bool:
            return kind.__qualname__ == name and module_of(kind) == module

        return (
            next(filter(is_it, self._known), None)
            or next(filter(is_it, _loaded(module, name)), None)
            or next(filter(is_it, self._related()), None)
            or self._moved(name)
        )

    @cached_property
    def _known(self) -> list[type]:
        return list(dict.fromkeys(self._at_hand()))

    def _related(self) -> Iterator[type]:
        """The fields' types and the subclasses of those at hand, which may be local classes."""
        for kind in self._known:
            if kind.__module__ not in ("builtins", "typing"):
                with suppress(PydanticUserError):
                    yield from classes_in(adapter_of(kind).core_schema)
                yield from _subclasses(kind)

    def _moved(self, name: str) -> type | None:
        namesakes = [kind for kind in self._known if kind.__name__ == name.rpartition(">.")[2]]
        return namesakes[0] if len(namesakes) == 1 else None


def _loaded(module: str, name: str) -> Iterator[type]:
    generic, _, parameters = name.partition("[")
    for each in ("__main__", module) if module == _script_name() else (module,):
        found: Any = reduce(_member, generic.split("."), sys.modules.get(each))
        if isinstance(found, type):
            yield from _subclasses(found) if parameters else [found]


def _member(owner: Any, name: str) -> Any:
    return getattr(owner, "__dict__", {}).get(name)  # `getattr` could import a lazy module.


def _subclasses(kind: type) -> Iterator[type]:
    direct: list[type] = type.__subclasses__(kind)
    for subclass in direct:
        yield subclass
        yield from _subclasses(subclass)
