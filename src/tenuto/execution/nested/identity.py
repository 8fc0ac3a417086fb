"""What tells one nested call from another: its name, its input, its deps and its definition.

Only digests are saved, and only of the parts that are the same in every process. The other parts
are compared in memory, so that two calls which differ only there can be refused.
"""

import contextvars
import functools
import inspect
import json
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from tenuto.execution.runnable import Runnable
from tenuto.nodes import Blob, digest
from tenuto.values import inputs, traits
from tenuto.values.imports import closure_of
from tenuto.values.plain import with_sorted_sets
from tenuto.values.traits import NAMES, Part, Traits, is_a

INPUT, DEFINITION = "input", "definition"
_DEEPEST = 12


class Stateful(NamedTuple):
    """Among a definition's traits, an object that may change as it is used."""

    owner: Any


@dataclass(frozen=True)
class Identity:
    """What a nested call is known by."""

    name: str
    digests: dict[str, str]
    """Of its input, its definition and each field of its deps."""
    others: list[Any]
    """The parts that cannot be saved, and are compared only in memory."""
    context: Mapping[Any, Any]
    """The caller's context variables that hold names, which are compared in memory too."""

    def is_like(self, other: "Identity") -> bool:
        """For two calls that are saved alike: whether either could take the other's result."""
        shared = self.context.keys() & other.context.keys()
        return (
            len(self.others) == len(other.others)
            and all(map(_is_same, self.others, other.others))
            and all(self.context[variable] == other.context[variable] for variable in shared)
        )


def identify(runnable: Runnable, input: Any, *more: Traits, any_time: bool = False) -> Identity:
    """With `any_time`, an input that differs only in a clock reading counts as the same."""
    data, others = runnable.compared_input(input)
    shown, hidden = inputs.split(data)
    text = json.dumps(shown)
    digests = {INPUT: traits.digests_of(text, 24) if any_time else digest(text)}
    for each in (_traits_of_hidden(hidden), *more):
        digests |= each.digests
        others += each.others
    context = {k: v for k, v in contextvars.copy_context().items() if is_a(v, NAMES)}
    return Identity(runnable.name, digests, others, context)


def _traits_of_hidden(state: list[inputs.Hidden]) -> Traits:
    """For an input's private fields, which count as those of deps do: see `values.traits`."""
    found, groups = Traits(), defaultdict[tuple[str, bool], list[Any]](list)
    for each in state:
        if each.is_transient:
            found.others.append(each)
        else:
            groups[each.names[0], each.names_a_party].append((each.path, each.tagged))
    for (attribute, is_firm), values in groups.items():
        short = digest(json.dumps(values))[:8]
        if is_firm:
            found.digests[f"{INPUT}.{attribute}"] = short
        else:
            found.digests[f"data in {INPUT}.{attribute}"] = traits.loosened(short)
    return found


def traits_of(definition: Any) -> Traits:
    """A definition's or tool's traits: its texts, models, and what its functions close over."""
    parts = parts_of(definition)
    firm, loose = ([str(p.value) for p in parts if p.is_firm is tier] for tier in (True, False))
    digests = {
        DEFINITION: traits.digests_of("\n".join(firm)),
        "state": traits.loosened(digest(ascii(loose))[:8]),
    }
    return Traits(digests, [part.value for part in parts if not part.is_firm])


def parts_of(definition: Any) -> list[Part]:
    """All the values that `traits_of` goes by."""
    return list(_parts(definition, {}, 0))


def is_in_a_variable(runnable: Runnable, code: Callable[..., Any] | None = None) -> bool:
    """Whether a module, or the closure or object of `code`, holds this runnable by name.

    Then it is the only one of its kind. One that is built on the spot, or taken from a collection,
    may have namesakes that differ from it.
    """
    function = getattr(code, "__func__", code)
    outside = closure_of(function).values()
    owners = [
        *list(sys.modules.values()),
        *list(getattr(function, "__globals__", {}).values()),
        *outside,
        getattr(code, "__self__", None),
    ]
    return any(value is runnable for value in chain(outside, *map(_attributes, owners)))


def _attributes(owner: Any) -> list[Any]:
    with suppress(AttributeError):  # Asked in this way, no proxy or lazy module runs any code.
        return list(object.__getattribute__(owner, "__dict__").values())
    return []


def source_of(code: Callable[..., Any] | None) -> str | None:
    """A digest of the module that this function is written in."""
    return _source_of(sys.modules.get(getattr(code, "__module__", "")))


@functools.cache
def _source_of(module: ModuleType | None) -> str | None:
    with suppress(OSError, TypeError):
        return digest(inspect.getsource(module))[:8] if module else None
    return None


def _parts(value: Any, seen: dict[int, Any], depth: int) -> Iterator[Part]:
    if id(value) in seen:
        return
    if is_a(value, Runnable | FunctionType):  # Agents may name each other.
        seen[id(value)] = value
    below: Any = ()
    if is_a(value, NAMES):
        yield Part("", True, value)
    elif depth > _DEEPEST:
        yield Part("", None, value)
    elif _has_traits(type(value)):
        below = value.traits()
    elif type(value) is tuple:
        below = value
    elif type(value) is FunctionType:
        below = value.__code__, value.__defaults__
        for name, content in closure_of(value).items():
            yield Part(name, None, content)
            yield from (part for part in _state_of(content, name) if part.is_firm is not None)
    elif type(value) is MethodType:
        below = value.__func__, Stateful(value.__self__)
    elif type(value) is functools.partial:
        below = value.func, *map(Stateful, (*value.args, *value.keywords.values()))
    elif type(value) is Stateful:
        yield from _state_of(value.owner, "self")
    else:
        yield Part("", None, value)
    for part in below:
        yield from _parts(part, seen, depth + 1)


def _has_traits(kind: type) -> bool:
    return any(b.__module__.startswith("tenuto.") and "traits" in vars(b) for b in kind.__mro__)


def _state_of(content: Any, name: str) -> Iterator[Part]:
    """The parts of an object that a function keeps. Its lists and numbers are never saved."""
    is_opaque = is_a(content, Runnable)
    for part in [Part(name, None, content)] if is_opaque else traits.parts_of(content, name):
        is_text = is_a(part.value, (*NAMES, traits.Secret))
        yield part if part.is_firm or is_text else part._replace(is_firm=None)


def _is_same(mine: Any, theirs: Any) -> bool:
    with suppress(Exception):  # An array's `==` has no truth, and a user's may raise.
        return mine is theirs or bool(mine == theirs)
    return False


def plain_hash(input: Any) -> str:
    """How 0.1.0 knew a call: by its input's JSON, with `str()` where JSON has no form."""

    def unknown(value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict(value)
        return value.tolist() if hasattr(value, "tolist") else str(value)

    with suppress(ValueError):
        text = to_json(input, bytes_mode="base64", inf_nan_mode="strings", fallback=unknown)
        return Blob.of(with_sorted_sets(from_json(text), input)).hash
    return ""
