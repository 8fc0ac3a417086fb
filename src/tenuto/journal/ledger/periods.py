"""The days and months of a shared budget.

A budget's row has the figures of the period that it was last used in. Those of every other period
are archived in rows of their own, and come back if a clock does. So no clock, however wrong, can
wipe a period's spending or be given its money twice.
"""

from collections.abc import Collection
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, delete, func, insert, or_, select, update

from tenuto.journal.db.tables import budgets
from tenuto.pricing.limits import period_around

_FIGURES = ("spent", "estimated", "calls", "extra", "extra_calls")
_ARCHIVE = "\nperiod of "  # Takes the place of a run's id, none of which holds a line break.
_KEPT_PERIODS = 62
_KEPT_SECONDS = _KEPT_PERIODS * 86_400


def covers(moment: float | ColumnElement[float]) -> ColumnElement[bool]:
    """Whether a row's period holds this moment."""
    has_not_ended = or_(budgets.c.period_end.is_(None), budgets.c.period_end > moment)
    return (budgets.c.period_start <= moment) & has_not_ended


def is_within(moment: float, start: float, end: float | None) -> bool:
    return start <= moment and (end is None or moment < end)


def is_archive_of(key: str) -> ColumnElement[bool]:
    """Selects all of a budget's archived rows."""
    return budgets.c.run_id == _ARCHIVE + key


def archived(key: str, moment: float) -> ColumnElement[bool]:
    """Selects a budget's archived row for the period of `moment`. Its current period has none."""
    return is_archive_of(key) & covers(moment)


def figures_at(conn: Connection, row: Row[Any], moment: float) -> dict[str, int]:
    """What a budget has spent, counted and been topped up with in the period of `moment`."""
    found: Row[Any] | None = row
    if not is_within(moment, row.period_start, row.period_end):
        found = conn.execute(select(budgets).where(archived(row.key, moment))).first()
    return {name: getattr(found, name) if found else 0 for name in _FIGURES}


def switch_to(conn: Connection, keys: Collection[str], moment: float) -> bool:
    """Make the period of `moment` these budgets' current one, and say if any had another."""
    elsewhere = select(budgets).where(budgets.c.key.in_(keys), ~covers(moment))
    switched = False
    for key in sorted(conn.scalars(elsewhere.with_only_columns(budgets.c.key))):
        if row := conn.execute(elsewhere.where(budgets.c.key == key).with_for_update()).first():
            _switch(conn, row, moment)
            switched = True
    return switched


def forget_old(conn: Connection, now: float) -> None:
    """Delete old archived periods. Each budget keeps its latest ones, as `now` may be wrong."""
    latest_first = budgets.c.period_start.desc()
    place = func.row_number().over(partition_by=budgets.c.run_id, order_by=latest_first)
    is_archived = budgets.c.run_id.startswith(_ARCHIVE)
    ranked = select(budgets.c.key, place.label("place")).where(is_archived).subquery()
    surplus = select(ranked.c.key).where(ranked.c.place > _KEPT_PERIODS)
    is_old = budgets.c.period_end < now - _KEPT_SECONDS
    conn.execute(delete(budgets).where(budgets.c.key.in_(surplus), is_old))


def _switch(conn: Connection, row: Row[Any], moment: float) -> None:
    figures = figures_at(conn, row, moment)
    conn.execute(delete(budgets).where(archived(row.key, moment)))
    kept = "per", "period_start", "period_end", *_FIGURES
    conn.execute(
        insert(budgets).values(
            key=f"period:{row.period_start}:{row.period_end}:{row.key}",
            run_id=_ARCHIVE + row.key,
            frozen=False,
            held=0,
            **{name: getattr(row, name) for name in kept},
        )
    )
    start, end = period_around(moment, row.per)
    current = update(budgets).where(budgets.c.key == row.key)
    conn.execute(current.values(period_start=start, period_end=end, **figures))
