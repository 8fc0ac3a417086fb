"""Getting a run walked again: by whoever is at hand, or through a worker's queue."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from sqlalchemy import Connection, Engine, exists, or_

from tenuto.events import RunResumed
from tenuto.journal.db.tables import runs as table
from tenuto.journal.runs import feed, owners, records
from tenuto.journal.runs.records import RunRecord

Enqueue = Callable[[Connection, RunRecord, str, float], None]
"""Puts a run on a queue in the caller's transaction, to be walked after a delay in seconds."""

_HEAD_START_SECONDS = 3
"""How long workers leave a run begun with `run()` to the process that answered it."""


@dataclass(frozen=True)
class Abilities:
    """What a worker can walk. Definitions are given by kind and name."""

    definitions: Collection[tuple[str, str]]
    with_deps: Collection[tuple[str, str]]
    """Those that can rebuild the deps that a run was passed."""
    queues: Sequence[str]


def use_queue(engine: Engine, enqueue: Enqueue) -> None:
    engine.update_execution_options(tenuto_enqueue=enqueue)


def schedule(conn: Connection, run: RunRecord, at: float) -> RunRecord:
    """Have a worker look at the run at this time. Where it is not queued here, one sweeps it up."""
    enqueue: Enqueue | None = conn.engine.get_execution_options().get("tenuto_enqueue")
    if (queue := run.queue) is None or enqueue is None:
        return records.change(conn, run, wake_at=at)
    # Each entry needs a count of its own: the queue drops one that it has seen before.
    run = records.change(conn, run, wake_at=None, wakeups=run.wakeups + 1)
    enqueue(conn, run, queue, max(at - time.time(), 0))
    return run


def wake(conn: Connection, run: RunRecord) -> RunRecord:
    """Something that the run waits for has happened. An owner sees the count, and walks again."""
    if run.is_finished:
        return run
    run = records.change(conn, run, wakeups=run.wakeups + 1)
    if run.owner or run.blocked or run.status == "queued":
        return run
    run = records.change(conn, run, status="queued")
    parent = records.get(conn, run.parent_id) if run.parent_id else None
    while parent and parent.status == "waiting":
        records.change(conn, parent, status="running", parked=True)
        if parent.parent_id is None:
            feed.record(conn, parent, [RunResumed()])
        parent = records.get(conn, parent.parent_id) if parent.parent_id else None
    return schedule(conn, run, time.time() + (0 if run.queue else _HEAD_START_SECONDS))


def due(conn: Connection, worker: Abilities) -> list[RunRecord]:
    """Some of the runs that no queue entry stands for, and that this worker could walk."""
    needs_deps = table.c.options["needs_deps"].as_boolean().is_(True)
    begun_with_run = table.c.queue.is_(None) & (~needs_deps | records.is_one_of(worker.with_deps))
    begun_with_run &= table.c.options["needs_model"].as_boolean().is_not(True)
    begun_with_run &= table.c.options["tools"].as_string().is_(None)
    return records.where(
        conn,
        table.c.wake_at <= time.time(),
        records.is_one_of(worker.definitions),
        or_(table.c.queue.in_(worker.queues), begun_with_run),
        limit=200,
    )


def stranded_messages(conn: Connection) -> list[RunRecord]:
    """Messages sent with `run()` that no live process has, with one for a worker behind them."""
    later = table.alias("later")
    holds_up = exists().where(
        later.c.conversation == table.c.conversation,
        later.c.turn > table.c.turn,
        later.c.status == "queued",
        later.c.queue.is_not(None),
    )
    is_ready = table.c.parent_id.is_(None), table.c.status.in_(("queued", "running"))
    is_free = table.c.queue.is_(None), ~table.c.blocked, ~owners.is_alive(table.c.owner)
    return records.where(conn, *is_ready, *is_free, holds_up, limit=200)


def requeue(conn: Connection, run: RunRecord, queue: str) -> None:
    """Queue a run that `due` found, unless another worker has."""
    run = records.lock(conn, run.id, run.root_id)
    if run.wake_at is not None and run.wake_at <= time.time():
        run = records.change(conn, run, wake_at=None, wakeups=run.wakeups + 1)
        conn.engine.get_execution_options()["tenuto_enqueue"](conn, run, queue, 0)
