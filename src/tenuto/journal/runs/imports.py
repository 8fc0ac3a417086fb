"""Saving history from elsewhere, as a run that has completed from the start."""

from dataclasses import replace

from sqlalchemy import Connection

from tenuto.errors import InputError
from tenuto.journal.db.dialects import lock_name
from tenuto.journal.runs import blobs, creation, nodes, records
from tenuto.journal.runs.records import RunRecord
from tenuto.nodes import Blob, Node
from tenuto.pricing import Caps


def create(conn: Connection, run: RunRecord, messages: Blob, counts: Blob) -> None:
    """Give it the next turn of its conversation, unless it has been saved before.

    It need not wait for earlier messages, since none of them reads a later turn.
    """
    lock_name(conn, f"run:{run.id}")
    if saved := records.find(conn, run.id):
        if (saved.kind, saved.conversation, saved.input) != (run.kind, run.conversation, run.input):
            raise InputError(f"The id {run.id!r} has been used for something else. Use a new one.")
        creation.check_caller(saved, run)
        return
    now = run.created_at
    done = replace(run, status="completed", ended_at=now)
    saved = creation.create(conn, done, messages, Caps().with_defaults(), any_input=False)
    records.change(conn, saved, blocked=False)
    root = Node(run.id, "", 1, run.id, 0, run.kind, run.name, "completed")
    root.input, root.output, root.started_at, root.ended_at = messages, counts, now, now
    blobs.store(conn, [counts])
    nodes.save(conn, [root.row()])
