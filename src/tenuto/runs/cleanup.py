"""Freeing the space of runs that are over."""

import time
from collections.abc import Collection

from tenuto.checks import Duration, check_seconds
from tenuto.execution import in_thread, sync_version
from tenuto.journal.database import Database, database
from tenuto.journal.ledger import periods
from tenuto.journal.queries import evals
from tenuto.journal.runs import pruning

_BLOBS_AT_ONCE = 1000


async def prune(older_than: Duration, *, dry_run: bool = False) -> int:
    """Delete the runs that ended longer ago than this, and return how many there were.

    Shared budgets and daily totals keep what those runs spent.

    Args:
        older_than: A `timedelta`, or seconds.
        dry_run: Count them, and delete nothing.
    """
    db, cutoff = database(), time.time() - check_seconds(older_than, "older_than")
    if dry_run:
        return await db.read(pruning.count_old, cutoff)
    pruned = 0
    while deleted := await db.write(pruning.delete_old, cutoff):
        pruned += deleted
    await db.write(evals.delete_old, cutoff)
    await db.write(periods.forget_old, time.time())
    await in_thread(_drop_queue_entries, db, cutoff)
    await drop_unused_content(db)
    return pruned


prune_sync = sync_version(prune)


async def drop_unused_content(db: Database, among: Collection[str] | None = None) -> None:
    """Delete the content that no run refers to, and erase all that is deleted from the files."""
    unused = await db.read(pruning.unused_blobs, among)
    for start in range(0, len(unused), _BLOBS_AT_ONCE):
        await db.write(pruning.delete_blobs, unused[start : start + _BLOBS_AT_ONCE])
    await in_thread(db.erase_deleted)


def _drop_queue_entries(db: Database, cutoff: float) -> None:
    from tenuto.engine.client import drop_finished_segments  # Slow to import.

    drop_finished_segments(db, cutoff)
