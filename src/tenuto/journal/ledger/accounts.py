"""The ledger: one row per budget, with its cap and what is spent and held against it."""

import time
from dataclasses import dataclass, replace
from typing import Any

from sqlalchemy import Connection, Row, select, update

from tenuto.errors import ConfigError
from tenuto.journal.db.dialects import upsert
from tenuto.journal.db.tables import budgets, runs
from tenuto.journal.ledger import periods
from tenuto.pricing import Budget, Caps, to_nanos
from tenuto.pricing.limits import period_around

_RUN, _NODE, _SHARED = "run:", "node:", "shared:"

IS_RUNS_BUDGET = budgets.c.key == _RUN + runs.c.id
"""Joins a row of `runs` to its own budget."""


@dataclass(frozen=True)
class Account:
    """A budget's cap and figures in one period. Money is in nano-dollars."""

    key: str
    name: str | None
    per: str
    cap: int | None
    """An operator's cap if there is one, and otherwise the one in the code."""
    is_overridden: bool
    max_calls: int | None
    frozen: bool
    spent: int
    """Includes `estimated`."""
    estimated: int
    held: int
    calls: int


def run_key(run_id: str) -> str:
    """The key of the budget of a whole run. Every run has one, even with no cap."""
    return _RUN + run_id


def node_key(run_id: str, path: str) -> str:
    """The key of the budget that a step or a sub-agent has for itself."""
    return f"{_NODE}{run_id}\n{path}"  # No id holds a line break.


def shared_key(name: str) -> str:
    """The key of a named budget, which any run may draw on."""
    return _SHARED + name


def is_run(key: str) -> bool:
    return key.startswith(_RUN)


def is_shared(key: str) -> bool:
    return key.startswith(_SHARED)


def path_of(key: str) -> str | None:
    """The path of the node whose budget this is, or None for a run's or a shared one."""
    return key.partition("\n")[2] if key.startswith(_NODE) else None


def _account_of(row: Row[Any]) -> Account:
    """A row's account as of now. A row from another day or month counts as unspent."""
    current = periods.is_within(time.time(), row.period_start, row.period_end)
    return Account(
        key=row.key,
        name=row.name,
        per=row.per,
        cap=row.cap if row.stored_cap is None else row.stored_cap,
        is_overridden=row.stored_cap is not None,
        max_calls=row.max_calls,
        frozen=row.frozen,
        spent=row.spent if current else 0,
        estimated=row.estimated if current else 0,
        held=row.held,
        calls=row.calls if current else 0,
    )


def account_at(conn: Connection, row: Row[Any], moment: float | None = None) -> Account:
    """A row's account in the day or month of `moment`, which is now by default."""
    figures: dict[str, Any] = periods.figures_at(conn, row, moment or time.time())
    return replace(_account_of(row), **figures)


def find(conn: Connection, key: str) -> Account | None:
    row = conn.execute(select(budgets).where(budgets.c.key == key)).first()
    return account_at(conn, row) if row else None


def shared(conn: Connection) -> list[Account]:
    """Every shared budget, in order of name."""
    query = select(budgets).where(budgets.c.run_id.is_(None)).order_by(budgets.c.name)
    return [_account_of(row) for row in conn.execute(query)]


def change(conn: Connection, /, key: str, **values: Any) -> Account | None:
    """Set these columns of a budget and return it, or None if there is no such budget."""
    changed = update(budgets).where(budgets.c.key == key).values(values)
    row = conn.execute(changed.returning(budgets)).first()
    return _account_of(row) if row else None


def declare(conn: Connection, own_key: str, run_id: str, caps: Caps) -> list[str]:
    """Create the budgets in `caps`, or update their limits, and return their keys.

    Args:
        own_key: The key for the unnamed budget, if `caps` has one.
        run_id: The run with which that budget is deleted.
    """
    wanted = {shared_key(budget.name or ""): budget for budget in caps.shared}
    if caps.has_own:
        wanted[own_key] = Budget(caps.usd, calls=caps.calls)
    for key, budget in sorted(wanted.items()):
        _declare(conn, key, None if budget.name else run_id, budget)
    return list(wanted)


def _declare(conn: Connection, key: str, run_id: str | None, budget: Budget) -> None:
    given = {"cap": None if budget.usd is None else to_nanos(budget.usd), "max_calls": budget.calls}
    # A figure that is left out stays, so that one caller cannot lift a cap that others rely on.
    figures = {name: figure for name, figure in given.items() if figure is not None}
    start, end = period_around(time.time(), budget.per)
    insert = upsert(conn.dialect.name, budgets).values(
        key=key,
        run_id=run_id,
        name=budget.name,
        per=budget.per,
        period_start=start,
        period_end=end,
        **figures,
        **{"frozen": False, "spent": 0, "estimated": 0, "held": 0, "calls": 0},
    )
    per = conn.scalar(
        insert.on_conflict_do_update(index_elements=["key"], set_=figures).returning(budgets.c.per)
    )
    if per != budget.per:
        raise ConfigError(
            f"The shared budget {budget.name!r} is stored with per={per!r}, not {budget.per!r}. "
            "Give a budget with another period another name."
        )
