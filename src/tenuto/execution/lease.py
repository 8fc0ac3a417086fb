"""Keeps this process's lease alive, from a thread that a busy event loop cannot stall."""

import asyncio
import contextlib
import threading
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator

from tenuto import forks
from tenuto.errors import DatabaseError
from tenuto.journal.database import Database
from tenuto.journal.runs import RunRecord, lifecycle, owners
from tenuto.settings import settings

_BEATS_PER_LEASE = 5


class Lease:
    """Shows other processes that the owner of some runs is alive."""

    def __init__(self, db: Database) -> None:
        self.owner = uuid.uuid4().hex
        self.db = db
        self._users: Counter[asyncio.AbstractEventLoop] = Counter()
        self._renewed_at = float("-inf")
        self._lock = forks.Lock()
        self._beating = False

    @contextlib.asynccontextmanager
    async def held(self) -> AsyncIterator[str]:
        """Yields the owner's id, which stays alive until the block ends."""
        loop = asyncio.get_running_loop()
        with self._lock:
            self._users[loop] += 1
            if not self._beating:
                self._beating = True
                threading.Thread(target=self._beat, name="tenuto-lease", daemon=True).start()
        try:
            seconds, now = settings().lease_seconds, time.monotonic()
            if now - self._renewed_at > 2 * seconds / _BEATS_PER_LEASE:
                await self.db.write(owners.renew, self.owner, seconds)
                self._renewed_at = now
            yield self.owner
        finally:
            with self._lock:
                self._users -= Counter([loop])

    def _beat(self) -> None:
        while True:
            seconds = settings().lease_seconds
            time.sleep(seconds / _BEATS_PER_LEASE)
            with self._lock:
                self._beating = not self.db.closed and any(
                    not loop.is_closed() for loop in self._users
                )
                if not self._beating:
                    return
            now = time.monotonic()
            with contextlib.suppress(DatabaseError):
                self.db.write_urgently(owners.renew, self.owner, seconds)
                self._renewed_at = now


_leases: dict[Database, Lease] = {}
forks.register(in_child=_leases.clear)  # A child that lived on must not keep its parent's runs.


def lease_of(db: Database) -> Lease:
    return _leases.get(db) or _leases.setdefault(db, Lease(db))


def abandon(db: Database, run: RunRecord, *, for_workers: bool) -> None:
    """Give up a claimed run whose walk ended on a database error, once a write succeeds again.

    The process's other runs keep the lease alive, so nobody could ever take this one over.
    `for_workers` has a worker's sweep pick it up, even if it was begun with `run()`.
    """

    def keep_trying() -> None:
        while not db.closed:
            with contextlib.suppress(DatabaseError):
                db.write_urgently(lifecycle.abandon, run, for_workers)
                return
            time.sleep(settings().lease_seconds / _BEATS_PER_LEASE)

    threading.Thread(target=keep_trying, name="tenuto-abandon", daemon=True).start()


def may_judge_others(db: Database) -> bool:
    """Whether a lapsed lease means a dead process. Just after an outage, every lease looks so."""
    return time.monotonic() - db.last_outage_at > settings().lease_seconds
