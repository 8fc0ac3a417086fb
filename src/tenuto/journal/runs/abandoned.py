"""Runs whose owner is alive, but could not save the end of their walk."""

import time

from sqlalchemy import Connection

from tenuto.errors import RunNotFound
from tenuto.journal.runs import calls, records
from tenuto.journal.runs.records import RunRecord


def release(conn: Connection, claimed: RunRecord, for_workers: bool) -> None:
    """Leave the run as a crash would, with its holds booked, unless it has changed hands since."""
    try:
        run = records.lock(conn, claimed.id, claimed.root_id)
    except RunNotFound:
        return
    if run.ticket is None or run.ticket != claimed.ticket:
        return
    calls.book_open_holds(conn, run)
    is_due = not run.is_finished and (for_workers or run.queue is not None)
    records.change(conn, run, owner=None, ticket=None, wake_at=time.time() if is_due else None)
