"""Stored events: the feed that other processes follow, and the outbox for hooks."""

import time
import uuid
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, bindparam, delete, insert, select, update

from tenuto.events import (
    EVENTS,
    Event,
    RunEnded,
    RunResumed,
    RunStarted,
    StepFinished,
    ThresholdCrossed,
    WaitOpened,
)
from tenuto.journal.runs import RunRecord, get
from tenuto.journal.tables import feed, notices, runs

_DELIVERY_SECONDS = 30
_RESERVE = (
    update(runs)
    .where(runs.c.id == bindparam("run_id"))
    .values(feed_length=runs.c.feed_length + bindparam("count"))
    .returning(runs.c.feed_length)
)


@dataclass(frozen=True)
class Notice:
    """What a hook is told. It may come more than once, always with the same `id`."""

    id: str
    run_id: str
    name: str
    metadata: dict[str, Any]
    event: Event
    tries: int


def is_for_hooks(event: Event) -> bool:
    if isinstance(event, RunEnded):
        return event.status != "waiting"
    if isinstance(event, StepFinished):
        return event.error is None
    return isinstance(event, RunStarted | RunResumed | WaitOpened | ThresholdCrossed)


def record(conn: Connection, run: RunRecord, events: Sequence[Event]) -> None:
    """The caller holds the root's lock, so positions commit in order."""
    followed = events if run.options.get("has_feed") else []
    hooked = list(filter(is_for_hooks, events)) if run.options.get("has_hooks") else []
    if not (followed or hooked):
        return
    count = max(len(hooked), 1)
    end = conn.execute(_RESERVE, {"run_id": run.root_id, "count": count}).scalar_one()
    if followed:
        batch = [EVENTS.dump(event) for event in followed]
        conn.execute(insert(feed), {"run_id": run.root_id, "position": end, "events": batch})
    for position, event in enumerate(hooked, end - count + 1):
        row = {"run_id": run.root_id, "position": position, "event": EVENTS.dump(event)}
        conn.execute(insert(notices), {"id": uuid.uuid4().hex, "tries": 0, "due_at": 0, **row})


def read(conn: Connection, run_id: str, after: int) -> tuple[RunRecord, list[Event], int]:
    """The run, its events past a position, and the position that they reach."""
    run = get(conn, run_id)
    query = select(feed.c.events).where(feed.c.run_id == run_id, feed.c.position > after)
    batches = conn.scalars(query.order_by(feed.c.position))
    return run, [EVENTS.load(event) for batch in batches for event in batch], run.feed_length


def take_notices(conn: Connection, run_id: str) -> list[Notice]:
    """Those that are due. Unless they are acknowledged, they fall due again."""
    now = time.time()
    rows = conn.execute(
        update(notices)
        .where(notices.c.run_id == run_id, notices.c.due_at <= now)
        .values(due_at=now + _DELIVERY_SECONDS, tries=notices.c.tries + 1)
        .returning(notices)
    ).all()
    if not rows:
        return []
    run = get(conn, run_id)
    return [
        Notice(row.id, run_id, run.name, run.metadata, EVENTS.load(row.event), row.tries)
        for row in sorted(rows, key=lambda row: row.position)
    ]


def acknowledge(conn: Connection, notice_ids: Collection[str]) -> None:
    conn.execute(delete(notices).where(notices.c.id.in_(notice_ids)))


def runs_with_due_notices(conn: Connection, names: Collection[str]) -> list[tuple[str, str]]:
    """The id and name of each."""
    query = (
        select(runs.c.id, runs.c.name)
        .join(notices, notices.c.run_id == runs.c.id)
        .where(notices.c.due_at <= time.time(), runs.c.name.in_(names))
    )
    return list(conn.execute(query.distinct().limit(100)).tuples())
