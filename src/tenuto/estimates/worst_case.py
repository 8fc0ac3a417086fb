"""What `estimate()` returns, the arithmetic of worst cases, and the pass that finds them."""

from __future__ import annotations

from abc import ABC
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from decimal import ROUND_CEILING, Decimal
from functools import reduce
from operator import or_
from typing import Any, ClassVar

from tenuto.models.model import Model
from tenuto.nodes import Kind, kinds, paths
from tenuto.pricing import Caps, format_usd, to_nanos, to_usd
from tenuto.pricing.limits import WhenSpent

_SUMMED = ("calls", "nanos", "free_calls", "reserved", "tool_nanos")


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
    free_calls: int = field(default=0, kw_only=True)
    """How many of the calls may cost nothing."""
    reserved: int = field(default=0, kw_only=True)
    """What its agents keep back at one time, under a budget that wants an answer."""
    tool_nanos: int = field(default=0, kw_only=True)
    """The part of `nanos` that is tools' prices, which no limit on calls bounds."""
    unseen_prices: frozenset[str] = field(default=frozenset(), kw_only=True)
    """Likewise, the part of `unseen_spend`."""

    @classmethod
    def of_tools(cls, nanos: int = 0, unseen: Iterable[str] = ()) -> Cost:
        """What priced tools cost, and why they may cost any amount more."""
        reasons = frozenset(unseen)
        return cls(nanos=nanos, unseen_spend=reasons, tool_nanos=nanos, unseen_prices=reasons)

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
            free_calls=max(self.free_calls, other.free_calls),
            reserved=max(self.reserved, other.reserved),
            tool_nanos=max(self.tool_nanos, other.tool_nanos),
            unseen_prices=self.unseen_prices | other.unseen_prices,
        )

    def __add__(self, other: Cost) -> Cost:
        return replace(self | other, **{n: getattr(self, n) + getattr(other, n) for n in _SUMMED})

    def __mul__(self, times: int) -> Cost:
        if not times:
            return Cost()
        return replace(self, **{name: getattr(self, name) * times for name in _SUMMED})

    def within(self, caps: Caps) -> Cost:
        """Clipped to these caps. A shared budget clips nothing, since an operator can raise it."""
        cost = self
        if caps.calls == 0:
            cost = Cost.of_tools(cost.tool_nanos, cost.unseen_prices)
        elif caps.calls is not None:
            calls = caps.calls if cost.unseen_calls else min(cost.calls, caps.calls)
            is_seen = not (cost.unseen_calls or cost.unseen_spend)
            most = calls * cost.largest_hold + cost.tool_nanos
            nanos = min(cost.nanos, most) if is_seen else cost.nanos
            cost = replace(cost, calls=calls, nanos=nanos, unseen_calls=frozenset())
            cost = replace(cost, free_calls=min(cost.free_calls, calls))
        if caps.usd is not None:
            cap = to_nanos(caps.usd)
            tools = cap if cost.unseen_prices else min(cost.tool_nanos, cap)
            if cost.unseen_spend - cost.unseen_prices:  # One call may take all of it.
                cost |= Cost(nanos=cap, largest_hold=cap)
            cost = replace(cost, nanos=max(min(cost.nanos, cap), tools), tool_nanos=tools)
            cost = replace(cost, unseen_spend=frozenset(), unseen_prices=frozenset())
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
    history: int = 0
    """For an agent, the most tokens of the messages that it could pass on."""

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
    has_history: bool = False
    """Whether the input includes another agent's messages."""
    history_tokens: int = 0
    """The size of the earlier turns, for a workflow that holds a conversation."""
    assumptions: dict[str, None] = field(default_factory=dict)
    _known: dict[tuple[Estimable, int, int, bool], WorstCase] = field(default_factory=dict)

    @property
    def may_be_conversation(self) -> bool:
        """Whether it is at the top of a run, whose input may have earlier turns."""
        return not self.depth and self.state is None

    def assume(self, assumption: str) -> None:
        """Add a sentence to those that the estimate lists, once."""
        self.assumptions[assumption] = None

    def of(self, runnable: Estimable, tokens: int) -> WorstCase:
        """One invocation on that much input. Remembered, or cycles would take exponential time."""
        key = runnable, tokens, self.depth, self.has_history
        if self.state is None and key in self._known:
            return self._known[key]
        found = runnable.worst_case(tokens, self).within(runnable.caps)
        found = replace(found, name=runnable.name, kind=found.kind or runnable.kind)
        if self.state is None:
            self._known[key] = found
        return found


_MOST_EXACT = Decimal(10**12)
_WHEN_SPENT = {
    "fail": "would stop it first",
    "answer": "would have it answer early",
    "wait": "would have it wait for a top-up",
}


@dataclass(frozen=True)
class NodeEstimate:
    """One node's own worst case over the whole run, with all that is below it."""

    path: str
    """The names from the definition's down to its own."""
    kind: str
    times: int
    """How often it may run."""
    calls: int
    usd: Decimal
    is_open: bool
    """Something in it cannot be seen, so that only the run's budget bounds it."""
    note: str


@dataclass(frozen=True)
class Estimate:
    """The most that one run can cost, under `assumptions`."""

    calls: int
    """Model calls, in all. Where `has_call_limit` is false, there may be more."""
    usd: Decimal
    """Dollars, in all."""
    largest_hold: Decimal
    """About what the dearest call holds. With less left, its output limit is lowered to fit."""
    budget_usd: Decimal
    """The run's cap on dollars, which stops it whatever `usd` says."""
    budget_calls: int
    """The run's cap on model calls, or only on free ones if `counts_only_free_calls`."""
    nodes: tuple[NodeEstimate, ...]
    """The breakdown, parents first."""
    unseen: tuple[str, ...]
    """What only the run's budget bounds. It raises `usd`, `calls` or both to at least that."""
    assumptions: tuple[str, ...]
    """What the figures take as given, as sentences."""
    fits: bool
    """The run's budget covers the worst case, with what is `reserved`."""
    has_call_limit: bool
    """False if something is unseen, and only dollars limit its calls."""
    counts_only_free_calls: bool
    """The run has a dollar figure of its own, and the default limit on calls."""
    when_spent: WhenSpent
    """What the run does at its budget."""
    reserved: Decimal
    """The most that is kept back at one time for last answers. Zero unless a budget wants them."""

    def __str__(self) -> str:
        free = "free " if self.counts_only_free_calls else ""
        budget = f"{_shown(self.budget_usd)} and {_calls(self.budget_calls, free)}"
        calls = _calls(self.calls) if self.has_call_limit else "any number of model calls"
        verdict = "covers that" if self.fits else _WHEN_SPENT[self.when_spent]
        summary = [
            f"{self.nodes[0].path}: at worst {calls} and {_shown(self.usd)}",
            f"The run's budget of {budget} {verdict}.",
        ]
        if self.largest_hold:
            summary.append(
                f"Its largest call holds about {_shown(self.largest_hold)}. With less left, its "
                "output limit is lowered to fit."
            )
        if self.reserved:
            summary.append(f"Up to {_shown(self.reserved)} more is kept back for last answers.")
        sections = [
            summary,
            _table(self.nodes),
            _listed("Bounded only by the run's budget:", self.unseen),
            _listed("Assumed:", self.assumptions),
        ]
        return "\n\n".join("\n".join(lines) for lines in sections if lines)


def estimate_of(root: Estimable, input_tokens: int, estimator: Estimator, caps: Caps) -> Estimate:
    """`caps` are the run's, with both dimensions set."""
    assert caps.usd is not None
    assert caps.calls is not None
    estimator.assume(
        f"The input, with any files and earlier turns, takes at most {input_tokens:,} tokens."
    )
    estimator.assume(
        f"Each tool, function or person returns at most {estimator.result_tokens:,} tokens."
    )
    estimator.assume(
        "Every retry and failover is made and billed."
        if estimator.retries
        else "No call is retried. Each is priced at its agent's dearest model."
    )
    estimator.assume(
        "No budget runs short. One that does may be topped up, or cut off a reply that is then "
        "asked for again."
    )
    whole = estimator.of(root, input_tokens)
    cost, usd = whole.cost, to_usd(whole.cost.nanos)
    when_spent, only_free = caps.when_spent or "fail", caps.counting == "free"
    choices = when_spent, *(each.when_spent for each in (*caps.shared, *root.caps.shared))
    reserved = to_usd(cost.reserved if "answer" in choices else 0)
    counted = cost.free_calls if only_free else cost.calls
    is_open = bool(cost.unseen_calls or cost.unseen_spend)
    return Estimate(
        calls=max(cost.calls, caps.calls) if cost.unseen_calls else cost.calls,
        usd=max(usd, caps.usd) if cost.unseen_spend else usd,
        largest_hold=to_usd(cost.largest_hold),
        budget_usd=caps.usd,
        budget_calls=caps.calls,
        nodes=tuple(_nodes(whole, whole.name, 1, set())),
        unseen=tuple(sorted(cost.unseen_calls | cost.unseen_spend)),
        assumptions=tuple(estimator.assumptions),
        fits=not is_open and usd + reserved <= caps.usd and counted <= caps.calls,
        has_call_limit=not (cost.unseen_calls and only_free),
        counts_only_free_calls=only_free,
        when_spent=when_spent,
        reserved=reserved,
    )


def _nodes(node: WorstCase, path: str, above: int, opened: set[object]) -> Iterator[NodeEstimate]:
    """An agent that is reached in many ways is broken down once, so that the list stays short."""
    cost, times = node.cost * above, node.times * above
    key = node.name, tuple(part.name for part in node.parts)
    is_repeat = bool(node.parts) and node.kind in kinds.DEFINITIONS and key in opened
    opened.add(key)
    note = "; ".join(filter(None, [node.note, "parts as above" if is_repeat else ""]))
    is_open = bool(cost.unseen_calls or cost.unseen_spend)
    yield NodeEstimate(path, node.kind, times, cost.calls, to_usd(cost.nanos), is_open, note)
    for part in () if is_repeat else node.parts:
        yield from _nodes(part, paths.join(path, part.name), times, opened)


def _table(nodes: tuple[NodeEstimate, ...]) -> list[str]:
    rows = [("Node", "Runs", "Calls", "Cost", "")]
    for node in nodes:
        name = "  " * len(paths.split(node.path)[1:]) + paths.segment_of(node.path)
        more = "+" if node.is_open else " "
        figures = f"{node.times:,}", f"{node.calls:,}{more}", _shown(node.usd) + more
        rows.append((name, *figures, node.note))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:]), note]).rstrip()
        for name, *figures, note in rows
    ]


def _listed(title: str, items: tuple[str, ...]) -> list[str]:
    return [title, *(f"- {item}" for item in items)] if items else []


def _calls(count: int, which: str = "") -> str:
    return f"{count:,} {which}model call{'' if count == 1 else 's'}"


def _shown(usd: Decimal) -> str:
    """Rounded up, so that the figure can be copied into a budget."""
    if usd >= _MOST_EXACT:
        return f"${usd:.2e}"
    return format_usd(usd.quantize(Decimal("0.01" if usd >= 1 else "0.0001"), ROUND_CEILING))
