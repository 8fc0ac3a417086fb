"""Shared budgets as an operator sees them, and where the money went."""

import builtins
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import partial
from typing import get_args

from tenuto.checks import check_label
from tenuto.errors import InputError
from tenuto.execution import sync_version
from tenuto.journal.database import database
from tenuto.journal.ledger import accounts, servers, spending
from tenuto.journal.ledger.accounts import Account
from tenuto.journal.ledger.spending import Dimension
from tenuto.journal.runs.settlements import SettlementRecord, settle_estimates, settlements_of
from tenuto.pricing import dollars, to_nanos, to_usd
from tenuto.pricing.limits import Dollars
from tenuto.runs import funding

__all__ = [
    "Settlement",
    "SharedBudget",
    "Spending",
    "clear_margins",
    "costs",
    "freeze",
    "list",
    "set_cap",
    "settle",
    "settlements",
    "top_up",
    "unfreeze",
]

_EVAL_BUDGET = re.compile("eval-[0-9a-f]{16}")


@dataclass(frozen=True)
class SharedBudget:
    """A named budget, in dollars. Its figures are for the current day or month, if it has one."""

    name: str
    """The `name=` of its `Budget`."""
    per: str
    """The period after which it starts afresh: "day", "month", or "total" for never."""
    cap: Decimal | None
    """The cap in force, top-ups included, or None if it has no limit in dollars."""
    is_overridden: bool
    """Whether the cap was set by `set_cap`, and so wins over the figure in code."""
    frozen: bool
    """Whether `freeze` has stopped all calls against it."""
    spent: Decimal
    """What finished calls have cost."""
    estimated: Decimal
    """The part of `spent` that stands for calls whose real price is unknown."""
    held: Decimal
    """What is held for calls in flight, and kept back for agents' last answers."""
    left: Decimal | None
    """The cap less `spent` and `held`, and never below zero. None if there is no cap."""
    calls: int
    """How many model calls it has counted, including those in flight."""
    max_calls: int | None
    """Its limit on model calls, if it has one."""


@dataclass(frozen=True)
class Spending:
    """One line of `costs`: the totals for an agent, a model, a workflow or a day."""

    label: str
    """The name of the agent, model or workflow, or the day as YYYY-MM-DD.

    By model, a priced tool is `tool:` and its name.
    """
    cost: Decimal
    """The dollars spent."""
    estimated: Decimal
    """The part of `cost` that stands for calls whose real price is unknown."""
    calls: int
    """The number of model calls."""
    input_tokens: int
    """The tokens that those calls sent."""
    output_tokens: int
    """The tokens that they received."""


@dataclass(frozen=True)
class Settlement:
    """One use of `settle`."""

    budget: str
    """The shared budget's name."""
    at: datetime
    """When it was done."""
    by: str
    """Who did it."""
    model: str | None
    """The model that it was limited to, if any."""
    calls: int
    """How many calls it settled, not counting those of pruned runs."""
    estimated: Decimal
    """The dollars that had been booked for them."""
    cost: Decimal
    """The dollars that took the place of those."""


async def list(*, evals: bool = False) -> builtins.list[SharedBudget]:
    """List the shared budgets that runs have used, in order of name.

    Args:
        evals: Whether to include the budget that each eval makes for itself.
    """
    every = map(_shared_budget, await database().read(accounts.shared))
    return [budget for budget in every if evals or not _EVAL_BUDGET.fullmatch(budget.name)]


async def set_cap(name: str, usd: Dollars | None) -> SharedBudget:
    """Store a cap that wins over the figure in code, in all processes, and return the budget.

    Args:
        name: The shared budget's name.
        usd: The cap in dollars, or None to go back to the figure in code.

    Raises:
        InputError: If no run has used a budget of this name.
    """
    cap = None if usd is None else to_nanos(dollars(usd, "A cap"))
    return await _change(name, partial(accounts.store_cap, cap=cap))


async def top_up(
    name: str, usd: Dollars = 0, *, calls: int = 0, by: str | None = None
) -> SharedBudget:
    """Add to a shared budget, for its current day or month if it has one, and return it.

    The runs that wait for it are woken.

    Args:
        name: The shared budget's name.
        usd: The dollars to add.
        calls: The model calls to add.
        by: Who added them, for the record of each run that was waiting.

    Raises:
        InputError: If no run has used a budget of this name.
    """
    added = funding.checked_top_up(usd, calls, by)
    return await _change(name, partial(accounts.top_up, amount=added.amount, calls=added.calls), by)


async def freeze(name: str) -> SharedBudget:
    """Refuse every further call against a shared budget, in all processes, and return it.

    Calls in flight finish.

    Args:
        name: The shared budget's name.

    Raises:
        InputError: If no run has used a budget of this name.
    """
    return await _change(name, partial(accounts.change, frozen=True))


async def unfreeze(name: str) -> SharedBudget:
    """Allow calls against a frozen shared budget again, and return it.

    Args:
        name: The shared budget's name.

    Raises:
        InputError: If no run has used a budget of this name.
    """
    return await _change(name, partial(accounts.change, frozen=False))


async def settle(
    name: str,
    usd: Dollars,
    *,
    by: str,
    model: str | None = None,
    since: date | None = None,
    until: date | None = None,
) -> Settlement:
    """Replace a shared budget's estimates with what the provider billed for those calls.

    The calls share `usd` in proportion to their holds. Their runs, their other budgets and `costs`
    change with them.

    Args:
        name: The shared budget's name.
        usd: What was billed for the calls of unknown price alone. It is often 0.
        by: Who is doing this, for the record.
        model: Settles only the calls to the model of this name.
        since: The first UTC day whose calls to settle. With neither this nor `until`, they are
            those of the budget's current period.
        until: The last UTC day whose calls to settle.

    Raises:
        InputError: If there is no such budget, it has no such estimates, or `usd` is above them.
    """
    cost, by = to_nanos(dollars(usd, "A settlement")), check_label(by, "by=")
    model = None if model is None else check_label(model, "A model's name")
    span = _start_of(since) if since else None, _start_of(until) + 86_400 if until else None
    name = check_label(name, "A budget's name")
    account = await database().read(accounts.find, accounts.shared_key(name))
    if account is None:
        raise await _unknown(name)
    record = await database().write(settle_estimates, account, cost, by, model, span)
    await funding.wake_waiting_runs(database(), account.key, by)
    return _settlement(record)


async def settlements(name: str | None = None) -> builtins.list[Settlement]:
    """List what `settle` has done, oldest first.

    Args:
        name: Keeps only the settlements of this shared budget.
    """
    name = None if name is None else check_label(name, "A budget's name")
    return [_settlement(record) for record in await database().read(settlements_of, name)]


async def clear_margins() -> int:
    """Forget that any server has billed past its holds, and return how many had.

    Use it once the fault that raised a model's holds is mended.
    """
    return await database().write(servers.clear_margins)


async def costs(
    by: Dimension = "model", *, since: date | None = None, until: date | None = None
) -> builtins.list[Spending]:
    """Total the spending of all runs, even pruned ones: costliest first, or days in order.

    Args:
        by: What to group by: "model", "agent", "day", or "workflow", which is the agent or
            workflow that each run began with.
        since: The first UTC day to include.
        until: The last UTC day to include.
    """
    if by not in get_args(Dimension):
        raise InputError(f"Costs are grouped by {', '.join(get_args(Dimension))}, not {by!r}.")
    return [
        Spending(label, to_usd(cost), to_usd(estimated), *counts)
        for label, cost, estimated, *counts in await database().read(
            spending.totals, by, since, until
        )
    ]


async def _change(
    name: str, change: Callable[..., Account | None], by: str | None = None
) -> SharedBudget:
    key = accounts.shared_key(check_label(name, "A budget's name"))
    if (account := await database().write(change, key)) is None:
        raise await _unknown(name)
    if not account.frozen:
        await funding.wake_waiting_runs(database(), key, by)
    return _shared_budget(account)


async def _unknown(name: str) -> InputError:
    known = ", ".join(budget.name for budget in (await list())[:20]) or "none yet"
    return InputError(f"No run has named a shared budget {name!r}. There are: {known}.")


def _start_of(day: date) -> float:
    if not isinstance(day, date):
        raise InputError(f"since= and until= take a date, not {type(day).__name__}.")
    return datetime(day.year, day.month, day.day, tzinfo=UTC).timestamp()


def _settlement(record: SettlementRecord) -> Settlement:
    return Settlement(
        budget=record.budget,
        at=datetime.fromtimestamp(record.settled_at, UTC),
        by=record.settled_by,
        model=record.model,
        calls=record.calls,
        estimated=to_usd(record.estimated),
        cost=to_usd(record.cost),
    )


def _shared_budget(account: Account) -> SharedBudget:
    cap, used = account.cap, account.spent + account.held + account.reserved
    return SharedBudget(
        name=account.name or "",
        per=account.per,
        cap=None if cap is None else to_usd(cap),
        is_overridden=account.is_overridden,
        frozen=account.frozen,
        spent=to_usd(account.spent),
        estimated=to_usd(account.estimated),
        held=to_usd(account.held + account.reserved),
        left=None if cap is None else to_usd(max(cap - used, 0)),
        calls=account.calls,
        max_calls=account.max_calls,
    )


list_sync = sync_version(list)
set_cap_sync = sync_version(set_cap)
top_up_sync = sync_version(top_up)
freeze_sync = sync_version(freeze)
unfreeze_sync = sync_version(unfreeze)
settle_sync = sync_version(settle)
settlements_sync = sync_version(settlements)
clear_margins_sync = sync_version(clear_margins)
costs_sync = sync_version(costs)
