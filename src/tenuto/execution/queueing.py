"""Connects a database to the workers' queues, only once a run needs them."""

from tenuto import forks
from tenuto.execution.concurrency.blocking import in_thread
from tenuto.journal.database import Database
from tenuto.journal.runs import wakeups

DEFAULT_QUEUE = "default"

_attaching = forks.Lock()


async def attach(db: Database) -> None:
    if not db.can_enqueue:
        await in_thread(_attach, db)


def _attach(db: Database) -> None:
    from tenuto.engine.client import connect, dequeuer, enqueuer  # Takes half a second.

    with _attaching:
        if not db.can_enqueue:
            client = connect(db)
            wakeups.use_queue(db.engine, enqueuer(client))
            wakeups.use_dequeue(db.engine, dequeuer(client))
            db.can_enqueue = True
