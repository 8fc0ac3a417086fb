"""The writes of a walk. Each checks, in its own transaction, that the walk still owns the run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, bindparam, select

from tenuto.events import Event
from tenuto.journal.db.prepared import Prepared
from tenuto.journal.db.tables import runs
from tenuto.journal.runs import blobs, feed, nodes
from tenuto.journal.runs.records import RunRecord
from tenuto.nodes import Blob


class Superseded(Exception):
    """Another process has taken the run over, or it has been deleted."""


class Cancelled(Exception):
    """The run was cancelled, so nothing new may start."""


class NewMessages(Exception):
    """The run has steering messages that the walk must learn of before it writes again."""

    def __init__(self, steered: int) -> None:
        super().__init__(steered)
        self.steered = steered


@dataclass(frozen=True)
class Batch:
    """What a walk has done since its last write. `run` is the record as the walk claimed it."""

    run: RunRecord
    rows: Sequence[dict[str, Any]] = ()
    blobs: Sequence[Blob] = ()
    events: Sequence[Event] = ()


_state = select(*runs.c["epoch", "status", "steered", "created_at"]).filter_by(id=bindparam("id"))
_STATE = Prepared(lambda _: _state)
_LOCK = Prepared(lambda _: _state.with_for_update())


def check_owner(conn: Connection, run: RunRecord, *, starting: bool = False) -> None:
    """Lock the run, and raise `Superseded` if it has changed hands since it was claimed.

    With `starting`, also raise `Cancelled` if it has been cancelled. Raises `NewMessages` if the
    record's count of steering messages is out of date.
    """
    found = root = _LOCK.rows(conn, {"id": run.root_id})
    if run.parent_id:
        found = _STATE.rows(conn, {"id": run.id})
    epoch, status, _, created_at = found[0] if found else (None,) * 4
    # A new run may have taken the id of a deleted one, and reached the same epoch.
    if (created_at, epoch) != (run.created_at, run.epoch):
        raise Superseded
    if starting and status == "cancelled":
        raise Cancelled
    if (steered := root[0][2]) != run.steered:
        raise NewMessages(steered)


def apply(conn: Connection, batch: Batch, *events: Event) -> None:
    """Write a batch and further events. The caller has checked the owner."""
    nodes.save(conn, batch.rows)
    blobs.store(conn, batch.blobs)
    feed.record(conn, batch.run, [*batch.events, *events])


def save(conn: Connection, batch: Batch) -> None:
    """Save results. A cancelled run still keeps what it has paid for."""
    check_owner(conn, batch.run)
    apply(conn, batch)


def start(conn: Connection, batch: Batch) -> None:
    """Save that something is about to start, unless the run has been cancelled."""
    check_owner(conn, batch.run, starting=True)
    apply(conn, batch)
