"""Puts a run on a queue, in the same transaction that makes it ready."""

import contextlib
from datetime import UTC, datetime

from dbos import DBOS, DBOSClient, DBOSPortableJSONSerializer, EnqueueOptions, error
from sqlalchemy import Connection

from tenuto.engine import logs
from tenuto.errors import DatabaseError
from tenuto.journal.database import Database
from tenuto.journal.db import sqlite
from tenuto.journal.runs.records import RunRecord
from tenuto.journal.runs.wakeups import Enqueue
from tenuto.redaction import redact

APPLICATION = "tenuto"
SCHEMA = "tenuto_engine"
SEGMENT = "tenuto.segment"
"""The one DBOS workflow. It takes a run's id, and walks that run until it ends or waits."""
VERSION = "1"
"""Fixed, because by default each deploy would strand what the last one queued."""

_DROPPED_AT_ONCE = 500


def connect(db: Database) -> DBOSClient:
    """Brings the engine's tables up to date, so it blocks."""
    logs.quieten()
    with db.explaining():
        engine = db.engine
        file = db.url.database or ""
        try:
            with sqlite.postponing_forks(file) if db.is_sqlite else contextlib.nullcontext():
                DBOS.migrate(engine.url.render_as_string(hide_password=False), schema=SCHEMA)
        except error.DBOSException as problem:
            raise DatabaseError(
                f"Cannot migrate the queues' tables: {redact(str(problem))}"
            ) from None
        return DBOSClient(
            system_database_engine=engine,
            dbos_system_schema=SCHEMA,
            serializer=DBOSPortableJSONSerializer(),
            application_name=APPLICATION,
            retry_connection_errors=False,
        )


def enqueuer(client: DBOSClient) -> Enqueue:
    def enqueue(conn: Connection, run: RunRecord, queue: str, delay: float) -> None:
        options = EnqueueOptions(
            workflow_name=SEGMENT,
            queue_name=queue_name(queue),
            workflow_id=f"{run.id}/{run.created_at}/{run.wakeups}",
            app_version=VERSION,
        )
        if delay:
            options["delay_seconds"] = delay
        client.enqueue_in_transaction(conn, options, run.id, queue)

    return enqueue


def queue_name(queue: str) -> str:
    return f"tenuto:{queue}"  # DBOS reserves some names.


def drop_finished_segments(db: Database, before: float) -> int:
    """Delete the queue entries that ended before this time, and say how many. Blocks."""
    client, dropped = connect(db), 0
    with db.explaining():
        while ended := client.list_workflows(
            status=["SUCCESS", "ERROR"],
            completed_before=datetime.fromtimestamp(before, UTC).isoformat(),
            limit=_DROPPED_AT_ONCE,
            load_input=False,
            load_output=False,
        ):
            client.delete_workflows([segment.workflow_id for segment in ended])
            dropped += len(ended)
    return dropped
