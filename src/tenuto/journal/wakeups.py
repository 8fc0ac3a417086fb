"""Getting a run walked again: by whoever is at hand, or through a worker's queue."""

import time
from collections.abc import Callable, Collection

from sqlalchemy import Connection, Engine, or_, select

from tenuto.journal import owners, runs
from tenuto.journal.runs import RunRecord
from tenuto.journal.tables import runs as table

Enqueue = Callable[[Connection, RunRecord, float], None]
"""Queues a run in the caller's transaction, to be walked after a delay in seconds."""

_HEAD_START_SECONDS = 3
"""How long workers leave a run begun with `run()` to the process that answered it."""


def use_queue(engine: Engine, enqueue: Enqueue) -> None:
    engine.update_execution_options(tenuto_enqueue=enqueue)


def schedule(conn: Connection, run: RunRecord, at: float) -> RunRecord:
    """Have a worker look at the run at this time. Where it is not queued here, one sweeps it up."""
    enqueue: Enqueue | None = conn.engine.get_execution_options().get("tenuto_enqueue")
    if run.queue is None or enqueue is None:
        return runs.change(conn, run, wake_at=at)
    # Each entry needs a count of its own: the queue drops one that it has seen before.
    run = runs.change(conn, run, wake_at=None, wakeups=run.wakeups + 1)
    enqueue(conn, run, max(at - time.time(), 0))
    return run


def wake(conn: Connection, run: RunRecord) -> RunRecord:
    """Something that the run waits for has happened. An owner sees the count, and walks again."""
    if run.is_finished:
        return run
    run = runs.change(conn, run, wakeups=run.wakeups + 1)
    if run.owner or run.blocked or run.status == "queued":
        return run
    run = runs.change(conn, run, status="queued", parked=False)
    parent = runs.get(conn, run.parent_id) if run.parent_id else None
    while parent and parent.status == "waiting":
        runs.change(conn, parent, status="running", parked=True)
        parent = runs.get(conn, parent.parent_id) if parent.parent_id else None
    return schedule(conn, run, time.time() + (0 if run.queue else _HEAD_START_SECONDS))


def postpone(conn: Connection, run_id: str, seconds: float) -> None:
    """Leave a run that this worker cannot walk to one that can."""
    run = runs.lock(conn, run_id, runs.get(conn, run_id).root_id)
    if not run.is_finished:
        runs.change(conn, run, wake_at=time.time() + seconds)


def due(conn: Connection, names: Collection[str], queues: Collection[str | None]) -> list[str]:
    """Runs that no queue entry stands for: left to workers, or held by a dead one."""
    in_queues = or_(*(table.c.queue == queue for queue in queues))
    mine = select(table.c.id).where(table.c.name.in_(names), in_queues).limit(200)
    orphaned = table.c.owner.is_not(None), table.c.queue.is_not(None), table.c.status == "running"
    return [
        *conn.scalars(mine.where(table.c.wake_at <= time.time())),
        *conn.scalars(mine.where(*orphaned, ~owners.is_alive(table.c.owner))),
    ]


def requeue(conn: Connection, run_id: str) -> None:
    """Queue a run that `due` found."""
    run = runs.lock(conn, run_id, runs.get(conn, run_id).root_id)
    run = runs.change(conn, run, wake_at=None, wakeups=run.wakeups + 1)
    if not run.is_finished:
        conn.engine.get_execution_options()["tenuto_enqueue"](conn, run, 0)
