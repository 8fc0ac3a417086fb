"""Naming a class in a saved value, and finding it again without importing anything."""

import sys
import types
import typing
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, reduce
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import PydanticUserError

from tenuto.values.classes import adapter_of
from tenuto.values.core_schemas import classes_in

Reference = dict[str, Any]
"""A type as JSON: its `module` and `name`, and for a generic its `origin` and `args`."""

_SCRIPTS = ("__main__", "__mp_main__")
_FORMS: dict[str, Any] = {
    "union": typing.Union,
    "literal": Literal,
    "none": type(None),
    "...": ...,
}
_imported_at_top: set[str] = set()


def reference_to(kind: Any) -> Reference:
    if kind is None or type(kind) in (str, int, bool):  # In a `Literal`.
        return {"value": kind}
    for name, form in _FORMS.items():
        if form is (typing.Union if kind is types.UnionType else kind):
            return {"form": name}
    found: Reference = {"module": "", "name": ""}
    if isinstance(kind, type):
        found = {"module": _module_of(kind), "name": kind.__qualname__}
    if parts := _generic_parts(kind):
        found |= {"origin": reference_to(parts[0]), "args": list(map(reference_to, parts[1:]))}
    return found


class Finder:
    """Finds a class among those at hand, or in a module that is loaded."""

    def __init__(self, at_hand: Callable[[], Iterable[type]]) -> None:
        self._at_hand = at_hand

    def find(self, reference: Reference) -> Any:
        """The class, or None."""

        def is_it(kind: type) -> bool:
            return (_module_of(kind), kind.__qualname__) == (module, name)

        module, name = reference["module"], reference["name"]
        return (
            next(filter(is_it, self._known), None)
            or (self._parametrized(reference) if "origin" in reference else _loaded(module, name))
            or next(filter(is_it, self._declared), None)
            or next(filter(is_it, self._local_subclasses()), None)
            or self._moved(name)
        )

    def obstacle(self, kind: type) -> str | None:
        """What to change, if a new process that runs the same code could not find this class."""
        if self.find(reference_to(kind)) is not kind:
            return (
                "which could not be found again by its name. Define the class at the top level "
                "of its module and name it in the annotation, or use plain data."
            )
        if module := self._missing_module(kind):
            return (
                f"and a new process would not have loaded {module}. Import that at the top of "
                "the module that defines the workflow, and not inside a function."
            )
        return None

    def _missing_module(self, kind: Any) -> str | None:
        is_class = isinstance(kind, type)
        if parts := _generic_parts(kind):
            missing = next(filter(None, map(self._missing_module, parts)), None)
        elif is_class and kind not in self._known and not _is_imported_at_top(kind.__module__):
            missing = kind.__module__
        else:
            return None
        return None if not missing or kind in self._declared else missing

    @cached_property
    def _known(self) -> list[type]:
        return list(dict.fromkeys(self._at_hand()))

    @cached_property
    def _declared(self) -> list[type]:
        """Those at hand and their fields' types."""
        found = list(self._known)
        for kind in self._known:
            with suppress(PydanticUserError):
                found += classes_in(adapter_of(kind).core_schema)
        return found

    def _local_subclasses(self) -> Iterator[type]:
        for kind in self._known:
            if kind.__module__ not in ("builtins", "typing"):
                yield from (each for each in _subclasses(kind) if not _generic_parts(each))

    def _parametrized(self, reference: Reference) -> Any:
        """`Page[Item]` exists only once some code has written it, so it is made again."""
        with suppress(LookupError, TypeError):
            origin, *args = map(self._part, [reference["origin"], *reference["args"]])
            return origin[tuple(args)]
        return None

    def _part(self, reference: Reference) -> Any:
        if "module" not in reference:
            return _FORMS[reference["form"]] if "form" in reference else reference["value"]
        if (found := self.find(reference)) is None:
            raise LookupError(reference["name"])
        return found

    def _moved(self, name: str) -> type | None:
        namesakes = [kind for kind in self._known if kind.__name__ == name.rpartition(">.")[2]]
        return namesakes[0] if len(namesakes) == 1 else None


def _generic_parts(kind: Any) -> tuple[Any, ...]:
    """The origin and the arguments of `Page[Item]` or `list[int]`."""
    model = vars(kind).get("__pydantic_generic_metadata__", {}) if isinstance(kind, type) else {}
    origin = model.get("origin") or get_origin(kind)
    return (origin, *(model.get("args") or get_args(kind))) if origin and origin is not kind else ()


def _module_of(kind: type) -> str:
    """A script goes by its file's name, since a worker may import it as part of any package."""
    if kind.__module__ not in _SCRIPTS:
        return kind.__module__
    main = sys.modules["__main__"]
    spec = getattr(main, "__spec__", None)
    return str(spec.name) if spec else _file_of(main).name or "__main__"


def _loaded(module: str, name: str) -> type | None:
    main = sys.modules["__main__"]
    parts = module.split(".")
    if found := _class_in(sys.modules.get(module), name):
        return found
    if _file_of(main).parts[-len(parts) :] == (*parts[:-1], f"{parts[-1]}.py"):
        return _class_in(main, name)
    if parts[-1] != "py":
        return None
    files = [each for each in sys.modules.copy().values() if _file_of(each).name == module]
    classes = {kind for each in files if (kind := _class_in(each, name, is_own=True))}
    if main in files and (found := _class_in(main, name)):
        return found
    return classes.pop() if len(classes) == 1 else None


def _class_in(module: Any, name: str, *, is_own: bool = False) -> type | None:
    found = reduce(lambda owner, part: _members(owner).get(part), name.split("."), module)
    if not isinstance(found, type) or (is_own and found.__module__ != module.__name__):
        return None
    return found


def _members(owner: Any) -> dict[str, Any]:
    """Without `getattr`, which would load a lazy module."""
    with suppress(AttributeError):
        return object.__getattribute__(owner, "__dict__")  # type: ignore[no-any-return]
    return {}


def _file_of(module: Any) -> Path:
    return Path(_members(module).get("__file__") or "")


def _subclasses(kind: type) -> Iterator[type]:
    direct: list[type] = type.__subclasses__(kind)
    for subclass in direct:
        yield subclass
        yield from _subclasses(subclass)


def _is_imported_at_top(module: str) -> bool:
    """Whether top-level names lead to it from the script, or from a module that uses Tenuto.

    An import inside a function binds no such name, and a process that replays the function's
    step never runs it.
    """
    if module in _imported_at_top or module in ("builtins", *_SCRIPTS) or _is_ours(module):
        return True
    if any(map(_is_ours, _modules_named_by(module))):
        _imported_at_top.add(module)
        return True
    named = {name: _modules_named_by(name) for name in sys.modules.copy() if not _is_ours(name)}
    found = ["__main__", *(name for name, others in named.items() if any(map(_is_ours, others)))]
    while found:
        _imported_at_top.add(name := found.pop())
        found += named.pop(name, ())
    return module in _imported_at_top


def _modules_named_by(module: str) -> set[str]:
    """Where its top-level modules, classes, functions and objects come from."""
    found = set()
    for value in list(_members(sys.modules.get(module)).values()):
        kind = type(value)
        if issubclass(kind, types.ModuleType):
            found.add(_members(value).get("__name__"))
        else:
            is_named = issubclass(kind, type | types.FunctionType)
            found.add(getattr(value if is_named else kind, "__module__", None))
    return {name for name in found if type(name) is str}


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == "tenuto"
