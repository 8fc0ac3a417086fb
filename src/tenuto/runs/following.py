"""Watching a run from outside, in any process."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from itertools import chain
from typing import Any

from tenuto.checks import check_label
from tenuto.events import Event, RunEnded
from tenuto.journal.database import Database
from tenuto.journal.runs import feed, records, waits
from tenuto.journal.runs.records import RunRecord, Snapshot
from tenuto.runs.driver import poll_intervals
from tenuto.runs.previews import Previews

_FOLLOW_SECONDS = 0.1


async def read_current(db: Database, run_id: str) -> Snapshot:
    """The run as it stands, with any deadline that has passed in force."""
    snapshot = await db.read(records.snapshot, check_label(run_id, "A run's id"))
    deadlines = (n.deadline for n in snapshot.tree.below() if n.status == "waiting" and n.deadline)
    if min(deadlines, default=float("inf")) <= time.time() and not snapshot.record.is_finished:
        await db.write(waits.touch, snapshot.record.root_id)
        return await db.read(records.snapshot, run_id)
    return snapshot


async def until_at_rest(db: Database, run_id: str, *, through_waits: bool) -> Snapshot:
    intervals = poll_intervals()
    while True:
        record = await db.read(records.get, run_id)
        if record.is_finished or (not through_waits and await _is_stuck(db, record)):
            snapshot = await read_current(db, run_id)
            if snapshot.record.status == record.status:  # A deadline or an answer may have come.
                return snapshot
        await asyncio.sleep(next(intervals))


async def events_of(
    db: Database, run_id: str, after: int, as_run: Callable[[Snapshot], Any]
) -> AsyncIterator[Event]:
    previews, cursor, position = Previews(), 0, 0
    while True:
        record, stored, position = await db.read(feed.read, run_id, position)
        for event in chain.from_iterable(map(previews.expand, stored)):
            if not isinstance(event, RunEnded) and (cursor := cursor + 1) > after:
                yield replace(event, cursor=cursor)
        if record.is_finished or await _is_stuck(db, record):
            run = as_run(await read_current(db, run_id))
            if run.snapshot.record.feed_length == position and run.status == record.status:
                yield RunEnded(status=run.status, error=run.error, run=run, cursor=cursor)
                return
        await asyncio.sleep(_FOLLOW_SECONDS)


async def _is_stuck(db: Database, record: RunRecord) -> bool:
    if record.status != "waiting":
        return False
    return record.queue is None or not await db.read(waits.only_sleeps, record.id)
