"""Having a run walked again, now or at a deadline.

A run on a queue gets a DBOS queue entry, with a delay for a timer. The column `wake_at` is for
what DBOS cannot do: a process that uses only `run()` never loads it, and it hands an entry to any
worker of the queue, whatever definitions that worker has. A worker that can walk such a run finds
it with `due`, and queues it then.
"""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial

from sqlalchemy import Connection, Engine, and_, exists, or_

from tenuto.events import RunResumed
from tenuto.journal.db.dialects import json_field
from tenuto.journal.db.tables import runs as table
from tenuto.journal.runs import feed, owners, records
from tenuto.journal.runs.records import RunRecord

Enqueue = Callable[[Connection, RunRecord, str, float], None]
"""Puts a run on a queue in the caller's transaction, to be walked after a delay in seconds."""
Dequeue = Callable[[Connection, Sequence[RunRecord]], None]
"""Deletes every queue entry that these runs have had, in the caller's transaction."""

_HEAD_START_SECONDS = 3
"""How long workers leave a run begun with `run()` to the process that answered it."""


@dataclass(frozen=True)
class Capabilities:
    """What a worker can walk. Definitions are given by kind and name."""

    definitions: Collection[tuple[str, str]]
    with_deps: Collection[tuple[str, str]]
    """The definitions that can rebuild the deps that a run was passed."""
    queues: Sequence[str]


def use_queue(engine: Engine, enqueue: Enqueue) -> None:
    """Have `schedule` put this engine's runs on queues with `enqueue`."""
    engine.update_execution_options(tenuto_enqueue=enqueue)


def use_dequeue(engine: Engine, dequeue: Dequeue) -> None:
    """Have `unschedule` delete the queue entries of this engine's runs with `dequeue`."""
    engine.update_execution_options(tenuto_dequeue=dequeue)


def unschedule(conn: Connection, runs: Sequence[RunRecord]) -> None:
    """Delete the queue entries of runs that are being deleted: past, present and delayed."""
    if woken := [run for run in runs if run.wakeups]:
        conn.engine.get_execution_options()["tenuto_dequeue"](conn, woken)


def schedule(conn: Connection, run: RunRecord, at: float) -> RunRecord:
    """Have a worker look at the run at this time: by a queue entry, or else by `wake_at`."""
    at = max(at, run.options.get("due_at", at))
    enqueue: Enqueue | None = conn.engine.get_execution_options().get("tenuto_enqueue")
    if (queue := run.queue) is None or enqueue is None:
        return records.change(conn, run, wake_at=at)
    # Each entry needs a count of its own: the queue drops one that it has seen before.
    run = records.change(conn, run, wake_at=None, wakeups=run.wakeups + 1)
    enqueue(conn, run, queue, max(at - time.time(), 0))
    return run


def wake(conn: Connection, run: RunRecord) -> RunRecord:
    """Note that something which the run waits for has happened.

    A run with an owner only has `wakeups` raised, which makes the owner walk it again. A waiting
    run is scheduled.
    """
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


def due(conn: Connection, worker: Capabilities) -> list[RunRecord]:
    """Some of the runs whose `wake_at` has come, and that this worker could walk."""
    option = partial(json_field, table.c.options)
    begun_with_run = and_(
        table.c.queue.is_(None),
        option("needs_deps").as_boolean().is_not(True) | records.is_one_of(worker.with_deps),
        option("needs_model").as_boolean().is_not(True),
        option("tools").as_string().is_(None),
    )
    return records.where(
        conn,
        table.c.wake_at <= time.time(),
        records.is_one_of(worker.definitions),
        or_(table.c.queue.in_(worker.queues), begun_with_run),
        limit=200,
    )


def stranded_messages(conn: Connection) -> list[RunRecord]:
    """Messages sent with `run()` that no live process owns, and that hold up a queued one."""
    later = table.alias("later")
    holds_up = exists().where(
        later.c.conversation == table.c.conversation,
        later.c.turn > table.c.turn,
        later.c.status == "queued",
        later.c.queue.is_not(None),
    )
    is_ready = records.IS_ROOT, table.c.status.in_(("queued", "running"))
    is_free = table.c.queue.is_(None), ~table.c.blocked, ~owners.is_alive(table.c.owner)
    return records.where(conn, *is_ready, *is_free, holds_up, limit=200)


def requeue(conn: Connection, run: RunRecord, queue: str) -> None:
    """Queue a run that `due` found, unless another worker has."""
    if not records.lock_if_exists(conn, run.root_id):
        return
    run = records.get(conn, run.id)
    if run.wake_at is not None and run.wake_at <= time.time():
        run = records.change(conn, run, wake_at=None, wakeups=run.wakeups + 1)
        conn.engine.get_execution_options()["tenuto_enqueue"](conn, run, queue, 0)
