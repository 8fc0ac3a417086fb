"""The arithmetic that combines worst cases, and the pass over a definition that finds them."""

from __future__ import annotations

from abc import ABC
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import or_
from typing import Any, ClassVar

from tenuto.models.model import Model
from tenuto.nodes import Kind
from tenuto.pricing import Caps, to_nanos


@dataclass(frozen=True)
class Cost:
    """Calls and nano-dollars. `a + b` is both, `a | b` is either, and `a * n` is `a` repeated."""

    calls: int = 0
    nanos: int = 0
    largest_hold: int = 0
    unseen_calls: frozenset[str] = frozenset()
    """Why there may be any number of further calls."""
    unseen_spend: frozenset[str] = frozenset()
    """Why any further amount may be spent."""

    @classmethod
    def unseen(cls, reason: str) -> Cost:
        """Bounded only by a budget, because of code that an estimate cannot see into."""
        return cls(unseen_calls=frozenset([reason]), unseen_spend=frozenset([reason]))

    def __or__(self, other: Cost) -> Cost:
        return Cost(
            max(self.calls, other.calls),
            max(self.nanos, other.nanos),
            max(self.largest_hold, other.largest_hold),
            self.unseen_calls | other.unseen_calls,
            self.unseen_spend | other.unseen_spend,
        )

    def __add__(self, other: Cost) -> Cost:
        return replace(self | other, calls=self.calls + other.calls, nanos=self.nanos + other.nanos)

    def __mul__(self, times: int) -> Cost:
        if not times:
            return Cost()
        return replace(self, calls=self.calls * times, nanos=self.nanos * times)

    def within(self, caps: Caps) -> Cost:
        """Clipped to these caps. A shared budget clips nothing, since an operator can raise it."""
        if caps.calls == 0:
            return Cost()
        cost = self
        if caps.calls is not None:
            calls = caps.calls if cost.unseen_calls else min(cost.calls, caps.calls)
            is_seen = not (cost.unseen_calls or cost.unseen_spend)
            nanos = min(cost.nanos, calls * cost.largest_hold) if is_seen else cost.nanos
            cost = replace(cost, calls=calls, nanos=nanos, unseen_calls=frozenset())
        if caps.usd is not None:
            cap = to_nanos(caps.usd)
            if cost.unseen_spend:  # One call may take all of it.
                cost |= Cost(nanos=cap, largest_hold=cap)
            cost = replace(cost, nanos=min(cost.nanos, cap), unseen_spend=frozenset())
        return cost


@dataclass(frozen=True, eq=False)
class WorstCase:
    """The most that a runnable costs and returns, with the same for each of its parts."""

    cost: Cost
    """Of all its `times`, parts included."""
    output: int
    """The most tokens that its result takes."""
    parts: tuple[WorstCase, ...] = ()
    """Those of one invocation."""
    note: str = ""
    name: str = ""
    kind: str = ""
    times: int = 1
    item: int | None = None
    """Where the result is a list, the most tokens that one item takes."""

    def repeated(self, times: int) -> WorstCase:
        return replace(self, cost=self.cost * times, times=self.times * times)

    def within(self, caps: Caps) -> WorstCase:
        cost = self.cost.within(caps)
        return self if cost == self.cost else replace(self, cost=cost, note="held to its budget")


def total(parts: Iterable[WorstCase]) -> Cost:
    return sum((part.cost for part in parts), Cost())


def costliest(parts: Iterable[WorstCase]) -> Cost:
    return reduce(or_, (part.cost for part in parts), Cost())


class Estimable(ABC):
    """The part of a `Runnable` that an estimate needs."""

    kind: ClassVar[Kind]
    name: str
    caps: Caps = Caps()
    """The budget of each invocation."""

    def worst_case(self, tokens: int, estimator: Estimator) -> WorstCase:
        """The most that one invocation can cost, on an input of this size.

        What does not say is never taken to be free.
        """
        reason = f"The {self.kind} {self.name!r} is of a kind that cannot be estimated."
        return WorstCase(Cost.unseen(reason), estimator.result_tokens)


@dataclass(frozen=True)
class Estimator:
    """What an estimate takes as given, and how far into the tree it has got."""

    result_tokens: int
    retries: bool
    model: str | Model | None
    depth: int = 0
    """How many agents it is inside."""
    state: Any = None
    """The sizes in the state of the workflow that it is a step of."""
    assumptions: dict[str, None] = field(default_factory=dict)
    _known: dict[tuple[Estimable, int, int], WorstCase] = field(default_factory=dict)

    def assume(self, assumption: str) -> None:
        """Add a sentence to those that the estimate lists, once."""
        self.assumptions[assumption] = None

    def of(self, runnable: Estimable, tokens: int) -> WorstCase:
        """One invocation on that much input. Remembered, or cycles would take exponential time."""
        key = runnable, tokens, self.depth
        if self.state is None and key in self._known:
            return self._known[key]
        found = runnable.worst_case(tokens, self).within(runnable.caps)
        found = replace(found, name=runnable.name, kind=found.kind or runnable.kind)
        if self.state is None:
            self._known[key] = found
        return found
