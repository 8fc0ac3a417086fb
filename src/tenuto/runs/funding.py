"""Checking a top-up, and waking the runs that wait for a shared budget."""

import uuid

from tenuto.checks import check_count, check_label
from tenuto.errors import InputError
from tenuto.execution import queueing
from tenuto.journal.database import Database
from tenuto.journal.runs import top_ups, waits
from tenuto.journal.runs.top_ups import TopUp
from tenuto.pricing import dollars, to_nanos
from tenuto.pricing.limits import Dollars

_MOST_CALLS = 10**9


def checked_top_up(usd: Dollars, calls: int, by: str | None) -> TopUp:
    amount, calls = to_nanos(dollars(usd, "A top-up")), check_count(calls, "calls=", least=0)
    if not (amount or calls) or calls > _MOST_CALLS:
        raise InputError(f"A top-up adds some dollars, or up to {_MOST_CALLS:,} calls, or both.")
    return TopUp(amount, calls, None if by is None else check_label(by, "by="), uuid.uuid4().hex)


async def wake_waiting_runs(db: Database, key: str, by: str | None = None) -> None:
    """Have the runs that wait for this budget try again. Those that still do not fit wait anew."""
    for run_id in await db.read(top_ups.runs_waiting_for, key):
        await queueing.attach(db)
        await db.write(waits.end_budget_waits, run_id, by, key)
