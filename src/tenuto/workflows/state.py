"""What a step can see of its workflow."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, overload

from typing_extensions import TypeVar

from tenuto.execution import Context
from tenuto.execution.functions import name_of
from tenuto.runs.definition import Definition

InputT = TypeVar("InputT", default=Any, covariant=True)
T = TypeVar("T")


class Outputs(Mapping[str, Any]):
    """Each read restores a fresh copy from the journal, so no step can change another's view."""

    def __init__(self, readers: Mapping[str, Callable[[], Any]]) -> None:
        self._readers = readers

    def __getitem__(self, name: str) -> Any:
        if name not in self._readers:
            known = ", ".join(self._readers) or "none"
            raise KeyError(f"No step named {name!r} has run yet. Those that have: {known}.")
        return self._readers[name]()

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


@dataclass(frozen=True)
class State(Generic[InputT]):
    """What a step can see of its workflow. Prompt functions and conditions are passed one.

    `state[step]` is an earlier output, and `State[Ticket]` says that the input is a `Ticket`.
    """

    outputs: Outputs
    """Each earlier step's output, and each parallel branch's, by name."""
    _read_input: Callable[[], InputT] = field(repr=False)
    _read_previous: Callable[[], Any] = field(repr=False)
    context: Context = field(repr=False)
    """What a tool would know of the run."""
    _names: Mapping[int, str] = field(repr=False)
    """The step that last ran each agent or function, by the object's id."""
    local: Mapping[str, Any] = field(default_factory=dict)
    """What the enclosing step adds, such as a map's `item`. Also readable as attributes."""

    @property
    def input(self) -> InputT:
        """The workflow's input."""
        return self._read_input()

    @property
    def previous(self) -> Any:
        """The output of the step before. For the first step, the input."""
        return self._read_previous()

    @property
    def deps(self) -> Any:
        """The same as `context.deps`."""
        return self.context.deps

    @property
    def idempotency_key(self) -> str:
        """The same on every attempt at a function step, and different for every other."""
        return self.context.idempotency_key

    @overload
    def __getitem__(self, step: Definition[T]) -> T: ...
    @overload
    def __getitem__(self, step: str | Callable[..., Any]) -> Any: ...
    def __getitem__(self, step: Any) -> Any:
        """An earlier output, by its step's name, agent or function."""
        if not isinstance(step, str):
            step = self._names.get(id(step)) or getattr(step, "name", None) or name_of(step)
        return self.outputs[step]

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("local", ()):
            raise AttributeError(f"The state has no {name!r}. Try state.input or state[step].")
        return self.local[name]


@dataclass(frozen=True)
class StateTypes:
    """A state's types at one point of a workflow, by which templates are checked."""

    input: Any
    """The input's type, or None where it has none."""
    outputs: Mapping[str, Any] = field(default_factory=dict)
    """The type of each."""
    local: Collection[str] = ()
    previous: Any = None
    """The type of the last output, or else of the input."""


@dataclass(frozen=True)
class StateSizes:
    """A state's largest sizes in tokens, by which prompts are estimated."""

    input: int
    previous: int
    largest: int
    """The largest single value so far, where a map's output counts as its items."""
    outputs: Mapping[str, int] = field(default_factory=dict)
    local: Mapping[str, int] = field(default_factory=dict)


WORDING_TOKENS = 200
"""In an estimate, for what a step itself puts around a value: a name, tags, or a request."""
