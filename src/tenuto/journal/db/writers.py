"""The threads that commit a database's writes."""

import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from sqlalchemy import Connection

from tenuto.journal.db.engines import POOL_SIZE, is_read_only, is_transient

_LARGEST_GROUP = 64


class Write(NamedTuple):
    """A transaction that waits for a writer thread."""

    query: Callable[[Connection], Any]
    done: Callable[[Any, Exception | None], None]
    """Called on the writer's thread with the result, or the error."""


class Writers:
    """The writer threads of one database, and their queue.

    SQLite gets one thread, which commits all the writes that have queued up with a single sync to
    disk. PostgreSQL gets several, which commit one write each.
    """

    def __init__(self, connect: Callable[[], Connection], *, is_sqlite: bool) -> None:
        self._connect = connect
        self._is_sqlite = is_sqlite
        self._kept: Connection | None = None
        self._writes: queue.SimpleQueue[Write | None] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=self._serve, name="tenuto-write", daemon=True)
            for _ in range(1 if is_sqlite else POOL_SIZE)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, write: Write) -> None:
        self._writes.put(write)

    def close(self) -> None:
        for _ in self._threads:
            self._writes.put(None)
        for thread in self._threads:
            thread.join()
        if self._kept:
            self._kept.close()

    def _serve(self) -> None:
        most = _LARGEST_GROUP if self._is_sqlite else 1
        while write := self._writes.get():
            group = [write]
            with contextlib.suppress(queue.Empty):
                while len(group) < most and (write := self._writes.get_nowait()):
                    group.append(write)
            self._commit(group)
            if write is None:
                return

    def _commit(self, group: list[Write]) -> None:
        try:
            results = self._transact(group)
        except Exception as error:
            must_separate = len(group) > 1 and not is_transient(error)
            for write in group:
                if must_separate:  # One write's error must not undo the others.
                    self._commit([write])
                else:
                    write.done(None, error)
        else:
            for write, result in zip(group, results, strict=True):
                write.done(result, None)

    def _transact(self, group: list[Write]) -> list[Any]:
        conn, self._kept = self._kept or self._connect(), None
        try:
            with conn.begin():
                results = [write.query(conn) for write in group]
            if self._is_sqlite:  # A trip through the pool costs as much as a small write.
                self._kept = conn
            return results
        except Exception as error:
            # SQLAlchemy does this itself, but never sees the errors of a prepared statement.
            if is_read_only(error) and not conn.invalidated:
                conn.invalidate()
                conn.engine.dispose()
            raise
        finally:
            if conn is not self._kept:
                conn.close()
