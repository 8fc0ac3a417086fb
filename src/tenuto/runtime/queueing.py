"""Connects a database to the workers' queues, only once a run needs them."""

from tenuto.journal import wakeups
from tenuto.journal.database import Database
from tenuto.runtime.blocking import in_thread

DEFAULT_QUEUE = "default"


async def attach(db: Database) -> None:
    if not db.can_enqueue:
        await in_thread(_attach, db)


def _attach(db: Database) -> None:
    from tenuto.engine.client import connect  # Importing the engine takes half a second.

    wakeups.use_queue(db.engine, connect(db))
    db.can_enqueue = True
