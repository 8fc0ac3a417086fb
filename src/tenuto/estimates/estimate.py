"""What `estimate()` returns."""

from collections.abc import Iterator
from dataclasses import dataclass
from decimal import ROUND_CEILING, Decimal

from tenuto.estimates.worst_case import Estimable, Estimator, WorstCase
from tenuto.nodes import kinds, paths
from tenuto.pricing import Caps, format_usd, to_usd

_MOST_EXACT = Decimal(10**12)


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
    """Model calls, in all."""
    usd: Decimal
    """Dollars, in all."""
    largest_hold: Decimal
    """About the smallest budget that lets the dearest single call through."""
    budget_usd: Decimal
    """The run's cap on dollars, which stops it whatever `usd` says."""
    budget_calls: int
    """The run's cap on model calls, which stops it whatever `calls` says."""
    nodes: tuple[NodeEstimate, ...]
    """The breakdown, parents first."""
    unseen: tuple[str, ...]
    """What only the run's budget bounds. It raises `usd`, `calls` or both to at least that."""
    assumptions: tuple[str, ...]
    """What the figures take as given, as sentences."""

    def __str__(self) -> str:
        budget = f"{_shown(self.budget_usd)} and {_calls(self.budget_calls)}"
        stops = self.usd > self.budget_usd or self.calls > self.budget_calls
        summary = [
            f"{self.nodes[0].path}: at worst {_calls(self.calls)} and {_shown(self.usd)}",
            f"The run's budget of {budget} {'would stop it first' if stops else 'covers that'}.",
        ]
        if self.largest_hold:
            hold = _shown(self.largest_hold)
            summary.append(f"Its largest call holds about {hold}: a smaller budget may refuse it.")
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
    whole = estimator.of(root, input_tokens)
    cost, usd = whole.cost, to_usd(whole.cost.nanos)
    return Estimate(
        calls=max(cost.calls, caps.calls) if cost.unseen_calls else cost.calls,
        usd=max(usd, caps.usd) if cost.unseen_spend else usd,
        largest_hold=to_usd(cost.largest_hold),
        budget_usd=caps.usd,
        budget_calls=caps.calls,
        nodes=tuple(_nodes(whole, whole.name, 1, set())),
        unseen=tuple(sorted(cost.unseen_calls | cost.unseen_spend)),
        assumptions=tuple(estimator.assumptions),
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


def _calls(count: int) -> str:
    return f"{count:,} model call{'' if count == 1 else 's'}"


def _shown(usd: Decimal) -> str:
    """Rounded up, so that the figure can be copied into a budget."""
    if usd >= _MOST_EXACT:
        return f"${usd:.2e}"
    return format_usd(usd.quantize(Decimal("0.01" if usd >= 1 else "0.0001"), ROUND_CEILING))
