"""A worker's round, once a second, for all that no queue entry stands for."""

import asyncio
import contextlib
import logging
import time
import traceback
from collections.abc import AsyncIterator, Sequence
from typing import TYPE_CHECKING

from tenuto.execution.concurrency.blocking import in_thread
from tenuto.execution.hooks import HookDispatcher
from tenuto.execution.lease import may_judge_others
from tenuto.journal.database import Database, DatabaseUnreachable
from tenuto.journal.runs import feed, lifecycle, owners, wakeups
from tenuto.redaction import redact
from tenuto.settings import settings
from tenuto.workers.catalog import Definitions

if TYPE_CHECKING:
    from tenuto.engine.consumer import Consumer

_ROUND_SECONDS = 1
_ROLL_CALL_SECONDS = 60
logger = logging.getLogger("tenuto")


class Sweep:
    def __init__(
        self, db: Database, consumer: "Consumer", catalog: Definitions, queues: Sequence[str]
    ) -> None:
        self._db = db
        self._consumer = consumer
        self._catalog = catalog
        self._abilities = wakeups.Abilities(
            definitions=list(catalog),
            with_deps=[key for key, each in catalog.items() if each.rebuilds_deps],
            queues=queues,
        )
        self._deliveries: dict[str, asyncio.Task[None]] = {}
        self._known_lapses: tuple[int, float | None] | None = None
        self._next_roll_call = self._next_clearing = 0.0

    @contextlib.asynccontextmanager
    async def going(self) -> AsyncIterator[None]:
        rounds = asyncio.create_task(self._go_round())
        try:
            yield
        finally:
            tasks = [rounds, *self._deliveries.values()]
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _go_round(self) -> None:
        while True:
            try:
                await self._recover_dead_workers()
                await self._queue_due_runs()
                await self._clear_conversations()
                await self._deliver_notices()
            except DatabaseUnreachable:
                pass  # It has been logged, and the next round tries again.
            except Exception:
                logger.error("The worker's sweep failed. %s", redact(traceback.format_exc()))
            await asyncio.sleep(_ROUND_SECONDS)

    async def _recover_dead_workers(self) -> None:
        if not may_judge_others(self._db):
            return
        # On SQLite, asking the queues reads their whole history, so it takes a reason.
        lapses, now = await self._db.read(owners.lapses), time.monotonic()
        if lapses == self._known_lapses and now < self._next_roll_call:
            return
        busy = await in_thread(self._consumer.other_busy_workers)
        dead = await self._db.read(owners.dead_among, busy)
        if not dead:
            self._known_lapses, self._next_roll_call = lapses, now + _ROLL_CALL_SECONDS
        elif may_judge_others(self._db):
            logger.warning("Taking over the runs of %d worker(s) whose lease lapsed.", len(dead))
            await in_thread(self._consumer.recover, dead)

    async def _queue_due_runs(self) -> None:
        for run in await self._db.read(wakeups.due, self._abilities):
            queue = run.queue or self._abilities.queues[0]
            await self._db.write(wakeups.requeue, run, queue)
            # First in line for it, as another worker may lack its definition.
            self._consumer.poll_now(queue)

    async def _clear_conversations(self) -> None:
        """Offer each abandoned message to the workers, and drop it if none of them can walk it."""
        if time.monotonic() < self._next_clearing or not may_judge_others(self._db):
            return
        self._next_clearing = time.monotonic() + settings().lease_seconds
        for message in await self._db.read(wakeups.stranded_messages):
            if time.time() < lifecycle.left_to_workers_until(message):
                continue
            if message.wake_at is None:
                await self._db.write(lifecycle.pass_on, message, None, 0)
            else:
                await self._db.write(lifecycle.drop_message, message)

    async def _deliver_notices(self) -> None:
        self._deliveries = {id: task for id, task in self._deliveries.items() if not task.done()}
        hooked = [key for key, each in self._catalog.items() if each.hooks]
        for run in await self._db.read(feed.runs_with_due_notices, hooked) if hooked else ():
            if run.id not in self._deliveries:
                courier = HookDispatcher(self._db, run.id, self._catalog[run.kind, run.name].hooks)
                self._deliveries[run.id] = asyncio.create_task(courier.finish())
