"""Puts a run on a queue, in the same transaction that makes it ready."""

from dbos import DBOS, DBOSClient, DBOSPortableJSONSerializer, EnqueueOptions
from sqlalchemy import Connection

from tenuto.journal.database import Database
from tenuto.journal.runs import RunRecord
from tenuto.journal.wakeups import Enqueue

SCHEMA = "tenuto_engine"
SEGMENT = "tenuto.segment"
VERSION = "1"
"""Fixed, because by default each deploy would strand what the last one queued."""


def connect(db: Database) -> Enqueue:
    engine = db.engine
    DBOS.migrate(db.url.render_as_string(hide_password=False), schema=SCHEMA)
    client = DBOSClient(
        system_database_engine=engine,
        dbos_system_schema=SCHEMA,
        serializer=DBOSPortableJSONSerializer(),
    )

    def enqueue(conn: Connection, run: RunRecord, delay: float) -> None:
        options = EnqueueOptions(
            workflow_name=SEGMENT,
            queue_name=run.queue or "default",
            workflow_id=f"{run.id}/{run.created_at}/{run.wakeups}",
            app_version=VERSION,
        )
        if delay:
            options["delay_seconds"] = delay
        client.enqueue_in_transaction(conn, options, run.id)

    return enqueue
