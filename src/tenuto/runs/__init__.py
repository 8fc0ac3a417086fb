"""Every saved run, with no need for its definition."""

import asyncio
import builtins
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, get_args

from tenuto.checks import check_count, check_label
from tenuto.errors import InputError
from tenuto.events import RunStatus
from tenuto.execution.concurrency.blocking import sync_version
from tenuto.execution.waiting import to_datetime
from tenuto.journal.database import database
from tenuto.journal.queries import listing
from tenuto.journal.runs import creation
from tenuto.journal.runs.records import RunRecord
from tenuto.pricing.money import to_usd
from tenuto.runs.driver import poll_intervals
from tenuto.runs.following import read_current
from tenuto.runs.run import Run
from tenuto.runs.views import Wait
from tenuto.values import jsonable

__all__ = ["RunSummary", "join_group", "list", "load", "waits"]


@dataclass(frozen=True)
class RunSummary:
    id: str
    name: str
    kind: str
    status: RunStatus
    cost: Decimal
    calls: int
    metadata: dict[str, Any]
    error: str | None
    created_at: datetime
    ended_at: datetime | None

    @classmethod
    def of(cls, run: RunRecord, cost: int, calls: int) -> "RunSummary":
        error = run.error["message"] if run.error else None
        began, ended = datetime.fromtimestamp(run.created_at, UTC), to_datetime(run.ended_at)
        return cls(
            run.id,
            run.name,
            run.kind,
            run.status,
            to_usd(cost),
            calls,
            run.metadata,
            error,
            began,
            ended,
        )


async def load(id: str) -> Run[Any]:
    """Outputs come as JSON data, and an answer is saved for a process that has the definition."""
    db = database()
    return Run(db, await read_current(db, id), None)


async def list(
    *,
    name: str | None = None,
    status: RunStatus | None = None,
    metadata: Mapping[str, Any] | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
    group: str | None = None,
    conversation: str | None = None,
    before: str | None = None,
    limit: int | None = 100,
) -> builtins.list[RunSummary]:
    """Newest first. For the next page, pass the last run's id as `before`."""
    if status not in (None, *get_args(RunStatus)):
        raise InputError(f"A status is one of {', '.join(get_args(RunStatus))}, not {status!r}.")
    if not isinstance(metadata, Mapping | None):
        raise InputError(f"metadata= must be a dict, not {type(metadata).__name__}.")
    for time in (since, until):
        if not isinstance(time, datetime | None):
            raise InputError(f"since= and until= take a datetime, not {time!r:.80}.")
    for text in (name, group, conversation, before, *(metadata or ())):
        if text is not None:
            check_label(text, "A filter")
    wanted = listing.Filter(
        name=name,
        status=status,
        metadata=jsonable(metadata or {}),
        since=since,
        until=until,
        group=group,
        conversation=conversation,
        before=before,
    )
    most = None if limit is None else check_count(limit, "limit")
    return [RunSummary.of(*row) for row in await database().read(listing.newest, wanted, most)]


async def waits(*, limit: int = 100, offset: int = 0) -> builtins.list[Wait]:
    """The open waits of all runs, oldest first."""
    page = check_count(limit, "limit"), check_count(offset, "offset", least=0)
    return [Wait.of(node) for node in await database().read(listing.open_waits, *page)]


async def join_group(group: str, *, timeout: float | None = None) -> builtins.list[RunSummary]:
    """Return a group's runs, oldest first, once all have ended. Raises `TimeoutError`."""
    check_label(group, "A group")
    async with asyncio.timeout(timeout):
        for pause in poll_intervals():
            if not await database().read(creation.group_is_busy, group):
                break
            await asyncio.sleep(pause)
    return (await list(group=group, limit=None))[::-1]


load_sync = sync_version(load)
list_sync = sync_version(list)
waits_sync = sync_version(waits)
join_group_sync = sync_version(join_group)
