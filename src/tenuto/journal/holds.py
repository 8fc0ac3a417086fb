"""Taking money from the ledger before a call, and settling it afterwards."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import BigInteger, Connection, bindparam, func, or_, select, update

from tenuto.budget.limits import period_around
from tenuto.budget.money import to_usd
from tenuto.events import ThresholdCrossed
from tenuto.journal.accounts import Account, account_of
from tenuto.journal.prepared import Prepared
from tenuto.journal.tables import budgets

THRESHOLD_PERCENTS = (50, 80, 95)


@dataclass(frozen=True)
class Refused:
    """Waiting cannot help."""

    account: Account


@dataclass(frozen=True)
class Crowded:
    """Only other calls are in the way."""


_amount = bindparam("amount", type_=BigInteger)
_cap = func.coalesce(budgets.c.stored_cap, budgets.c.cap)
_this = budgets.c.key == bindparam("account")
_TAKE = Prepared(
    lambda _: (
        update(budgets)
        .where(
            _this,
            ~budgets.c.frozen,
            or_(_cap.is_(None), budgets.c.spent + budgets.c.held + _amount <= _cap),
            or_(budgets.c.max_calls.is_(None), budgets.c.calls < budgets.c.max_calls),
            or_(budgets.c.period_end.is_(None), budgets.c.period_end > bindparam("now")),
        )
        .values(held=budgets.c.held + _amount, calls=budgets.c.calls + 1)
    )
)
# A call counts in the period in which it began, or in a later one. Refunds never cross periods.
_refund = bindparam("began") >= budgets.c.period_start
_SETTLE = Prepared(
    lambda _: (
        update(budgets)
        .where(_this)
        .values(
            held=budgets.c.held - _amount,
            spent=budgets.c.spent + bindparam("cost"),
            estimated=budgets.c.estimated + bindparam("guess"),
        )
        .returning(budgets.c.name, budgets.c.spent, _cap)
    )
)
_UNCOUNT = update(budgets).where(_this, _refund).values(calls=budgets.c.calls - 1)
_CORRECT = (
    update(budgets)
    .where(_this, or_(_refund, bindparam("cost") > _amount))
    .values(spent=budgets.c.spent - _amount + bindparam("cost"))
)
_CONFIRM = update(budgets).where(_this, _refund).values(estimated=budgets.c.estimated - _amount)


def take(conn: Connection, keys: Sequence[str], amount: int) -> Refused | Crowded | None:
    """Hold `amount` against all of these budgets, outermost first, or against none."""
    now = time.time()
    taken: list[str] = []
    for key in sorted(keys):
        if not _TAKE.changes(conn, {"account": key, "amount": amount, "now": now}):
            settle(conn, taken, amount, cost=0)
            uncount(conn, taken, now)
            if _start_new_periods(conn, keys, now):
                return take(conn, keys, amount)
            return _obstacle(conn, keys, amount)
        taken.append(key)
    return None


def settle(
    conn: Connection, keys: Sequence[str], amount: int, cost: int, *, estimated: bool = False
) -> list[ThresholdCrossed]:
    crossed = []
    for key in sorted(keys):
        values = {"account": key, "amount": amount, "cost": cost, "guess": cost * estimated}
        name, spent, cap = _SETTLE.rows(conn, values)[0]
        if cap and not key.startswith("node:"):
            crossed += [
                ThresholdCrossed(budget=name, percent=percent, spent=to_usd(spent), cap=to_usd(cap))
                for percent in THRESHOLD_PERCENTS
                if (spent - cost) * 100 < cap * percent <= spent * 100
            ]
    return crossed


def uncount(conn: Connection, keys: Sequence[str], began: float) -> None:
    """Give back the call that a hold counted, because it was never sent."""
    for key in sorted(keys):
        conn.execute(_UNCOUNT, {"account": key, "began": began})


def correct(conn: Connection, keys: Sequence[str], amount: int, cost: int, began: float) -> None:
    """Replace a hold that was booked as an estimate with the real price."""
    for key in sorted(keys):
        conn.execute(_CORRECT, {"account": key, "amount": amount, "cost": cost, "began": began})
        conn.execute(_CONFIRM, {"account": key, "amount": amount, "began": began})


def _start_new_periods(conn: Connection, keys: Sequence[str], now: float) -> bool:
    ended = budgets.c.period_end <= now
    rows = conn.execute(select(budgets).where(budgets.c.key.in_(keys), ended)).all()
    for row in sorted(rows, key=lambda row: row.key):
        start, end = period_around(now, row.per)
        conn.execute(
            update(budgets)
            .where(budgets.c.key == row.key, ended)
            .values(period_start=start, period_end=end, spent=0, estimated=0, calls=0)
        )
    return bool(rows)


def _obstacle(conn: Connection, keys: Sequence[str], amount: int) -> Refused | Crowded:
    rows = conn.execute(select(budgets).where(budgets.c.key.in_(keys)))
    for account in sorted(map(account_of, rows), key=lambda account: keys.index(account.key)):
        if (
            account.frozen
            or (account.cap is not None and account.spent + amount > account.cap)
            or (account.max_calls is not None and account.calls >= account.max_calls)
        ):
            return Refused(account)
    return Crowded()
