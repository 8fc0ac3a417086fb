"""What tells one nested call from another: its name, its input, its deps and its definition.

Only digests are saved, and only of the parts that are the same in every process. The other parts
are compared in memory, so that two calls which differ only there can be refused.
"""

import contextvars
import functools
import inspect
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType, MethodType, ModuleType
from typing import Any

from tenuto.journal.blobs import digest
from tenuto.runtime.runnable import Runnable
from tenuto.values import traits
from tenuto.values.traits import NAMES, Traits

INPUT, DEFINITION = "input", "definition"
_DEEPEST = 12


@dataclass(frozen=True)
class Identity:
    name: str
    digests: dict[str, str]
    """Of its input, its definition and each field of its deps."""
    others: list[Any]
    context: Mapping[Any, Any]

    def is_like(self, other: "Identity") -> bool:
        """For two calls that are saved alike: whether either could take the other's result."""
        shared = self.context.keys() & other.context.keys()
        return (
            len(self.others) == len(other.others)
            and all(map(_is_same, self.others, other.others))
            and all(self.context[variable] == other.context[variable] for variable in shared)
        )


def identify(runnable: Runnable, input: Any, *more: Traits) -> Identity:
    data, others = runnable.compared_input(input)
    text = json.dumps(data)
    digests = {INPUT: traits.digests_of(text, 24) if runnable.allows_clock else digest(text)}
    for each in more:
        digests |= each.digests
        others += each.others
    context = {k: v for k, v in contextvars.copy_context().items() if isinstance(v, NAMES)}
    return Identity(runnable.name, digests, others, context)


def traits_of(definition: Any) -> Traits:
    """Of an agent, workflow or tool: its texts, its models, and what its functions close over."""
    parts = list(_parts(definition, {}, 0))
    text = "\n".join(str(part) for is_firm, part in parts if is_firm)
    others = [part for is_firm, part in parts if not is_firm]
    return Traits({DEFINITION: traits.digests_of(text)}, others)


def is_in_a_variable(runnable: Runnable, code: Callable[..., Any] | None = None) -> bool:
    """Whether a module holds it by name, or `code` does from outside.

    Then it is the only one of its kind. One that is built on the spot, or taken from a collection,
    may have namesakes that differ from it.
    """
    modules = [each for each in list(sys.modules.values()) if type(each) is ModuleType]
    outside = [value for _, value in _closure_of(getattr(code, "__func__", code))]
    owners = [*modules, *outside, getattr(code, "__self__", None)]
    held = (value for owner in owners for value in list(getattr(owner, "__dict__", {}).values()))
    return any(value is runnable for value in (*outside, *held))


def source_of(code: Callable[..., Any] | None) -> str | None:
    """A digest of the module that this function is written in."""
    return _source_of(sys.modules.get(getattr(code, "__module__", "")))


@functools.cache
def _source_of(module: ModuleType | None) -> str | None:
    with suppress(OSError, TypeError):
        return digest(inspect.getsource(module))[:8] if module else None
    return None


def _parts(value: Any, seen: dict[int, Any], depth: int) -> Iterator[tuple[bool | None, Any]]:
    """Each part comes with whether it is the same in every process."""
    if id(value) in seen:
        return
    if isinstance(value, Runnable | FunctionType):  # Agents may name each other.
        seen[id(value)] = value
    below: Any = ()
    if isinstance(value, NAMES) or depth > _DEEPEST:
        yield isinstance(value, NAMES), value
    elif hasattr(type(value), "traits") and not isinstance(value, type):
        below = value.traits()
    elif type(value) is tuple:
        below = value
    elif type(value) is FunctionType:
        below = value.__code__, value.__defaults__
        for name, content in _closure_of(value):
            yield from _held(content, name)
    elif type(value) is MethodType:
        below = value.__func__, traits.of_deps(value.__self__)
    elif type(value) is functools.partial:
        below = (value.func,)
        for name, content in (*(("", each) for each in value.args), *value.keywords.items()):
            yield from _held(content, name)
    elif type(value) is Traits:
        digests = value.digests
        yield from ((True, digests[name]) for name in digests if not traits.is_loose(name, digests))
        yield from ((False, other) for other in value.others)
    else:
        yield False, value
    for part in below:
        yield from _parts(part, seen, depth + 1)


def _held(content: Any, name: str) -> Iterator[tuple[bool | None, Any]]:
    """An object that a function closes over may be changed by it, so only its names count."""
    yield False, content
    if not isinstance(content, Runnable):
        yield from (part for part in traits.parts_of(content, name) if part[0])


def _closure_of(function: Any) -> Iterator[tuple[str, Any]]:
    if type(function) is FunctionType:
        names, cells = function.__code__.co_freevars, function.__closure__ or ()
        for name, cell in zip(names, cells, strict=True):
            with suppress(ValueError):  # The variable is not assigned yet.
                yield name, cell.cell_contents


def _is_same(mine: Any, theirs: Any) -> bool:
    with suppress(Exception):  # An array's `==` has no truth, and a user's may raise.
        return mine is theirs or bool(mine == theirs)
    return False
