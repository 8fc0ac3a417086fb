"""A worker: walks queued runs, and takes over from workers that have died."""

import asyncio
import contextlib
import contextvars
import logging
import os
from collections.abc import AsyncIterator, Coroutine, Iterable
from typing import Any, Self

from tenuto import forks
from tenuto.checks import Duration, check_count, check_label, check_seconds
from tenuto.errors import ConfigError, DatabaseError
from tenuto.execution import current_scope, in_thread, queueing
from tenuto.execution.concurrency.blocking import walk_loop
from tenuto.execution.lease import Lease
from tenuto.execution.runnable import prepare_all
from tenuto.journal.database import database
from tenuto.journal.runs import owners
from tenuto.runs.definition import Definition
from tenuto.workers.schedule import Schedule, distinct
from tenuto.workers.segments import Segments, catalog_of

DEFAULT_CONCURRENCY = 32
DEFAULT_GRACE_SECONDS = 300
_WIND_DOWN_SECONDS = 5
logger = logging.getLogger("tenuto")


class Worker:
    """Executes queued runs for as long as its `async with` block lasts. A process can have one.

    Entering the block checks every model's key and price, and loads local models. Leaving it
    starts nothing new, and returns unfinished runs to their queues.

    Args:
        definitions: The agents and workflows to serve, and the schedules to fire. All that they
            use is served too.
        queues: The name of the queue to take runs from, or several names.
        concurrency: The most runs to execute at once from each queue. A waiting run counts for
            nothing.
        grace: How long calls in flight get to finish when the block ends, in seconds or as a
            `timedelta`. After that they are broken off.

    Raises:
        ConfigError: If an argument is invalid. On entering, if a model cannot be used, or the
            process already has a worker or runs DBOS itself.
    """

    def __init__(
        self,
        definitions: Iterable[Definition[Any] | Schedule],
        *,
        queues: str | Iterable[str] = queueing.DEFAULT_QUEUE,
        concurrency: int = DEFAULT_CONCURRENCY,
        grace: Duration = DEFAULT_GRACE_SECONDS,
    ) -> None:
        given = list(definitions) if isinstance(definitions, Iterable) else []
        if not given or not all(isinstance(each, Definition | Schedule) for each in given):
            raise ConfigError(
                f"A Worker takes a list of agents and workflows, or schedules of them, "
                f"not {definitions!r:.80}."
            )
        named = [queues] if isinstance(queues, str) else queues
        self.queues = tuple(dict.fromkeys(check_label(queue, "A queue") for queue in named))
        if not self.queues:
            raise ConfigError("A Worker needs at least one queue.")
        self.catalog = catalog_of([e.definition if isinstance(e, Schedule) else e for e in given])
        """The definitions that the worker serves and all that they use, by kind and name."""
        self._given_schedules = distinct(each for each in given if isinstance(each, Schedule))
        self.schedules = [each for each in self._given_schedules if each.queue in self.queues]
        """The schedules that it fires: those whose queue it serves."""
        self.concurrency = check_count(concurrency, "concurrency")
        self.grace = check_seconds(grace, "grace")
        self.left_behind = 0
        """After the worker stops, how many runs were still in a call that cannot be broken off."""
        self._stack = contextlib.AsyncExitStack()

    async def __aenter__(self) -> Self:
        self._pid = os.getpid()
        await self._stack.enter_async_context(self._serving())
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._pid == os.getpid():
            await self._stack.aclose()
        else:  # A forked child that leaves the block must not retire its parent's worker.
            forks.leave_to_parent(self._stack.pop_all())

    @contextlib.asynccontextmanager
    async def _serving(self) -> AsyncIterator[None]:
        # Importing DBOS takes half a second, which a process with no worker is spared.
        from tenuto.engine.consumer import Consumer
        from tenuto.workers.scheduler import Scheduler
        from tenuto.workers.sweep import Sweep

        # A missing key shows now, and no run waits while a local model loads.
        for definition in self.catalog.values():
            await definition.prepare(None)
        for schedule in self.schedules:
            if schedule.model:
                await prepare_all(schedule.definition, schedule.model)
        for queue in sorted({each.queue for each in self._given_schedules} - set(self.queues)):
            logger.warning("The schedules of the queue %r are left to its own workers.", queue)
        db, loop = database(), asyncio.get_running_loop()
        await queueing.attach(db)
        await db.write(owners.delete_expired)

        lease = Lease(db)
        segments = Segments(db, lease.owner, self.catalog, self.concurrency)
        scheduler = Scheduler(db, lease.owner, self.schedules)
        context = contextvars.copy_context()
        context.run(current_scope.set, None)
        context.run(walk_loop.set, loop)

        def run_on_loop(work: Coroutine[Any, Any, None]) -> None:
            context.copy().run(asyncio.run_coroutine_threadsafe, work, loop).result()

        consumer = Consumer(
            db,
            lease.owner,
            serve=lambda run_id, queue: run_on_loop(segments.serve(run_id, queue)),
            on_tick=lambda schedule_id, at: run_on_loop(scheduler.on_tick(schedule_id, at)),
        )
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(_retire, lease)
            await stack.enter_async_context(lease.held())
            starting = asyncio.create_task(
                in_thread(consumer.start, self.queues, self.concurrency, scheduler.set_id)
            )

            async def stop_serving() -> None:
                await asyncio.wait([starting])  # A thread goes on, even if its caller does not.
                if starting.exception() is None:
                    timeout = self.grace + _WIND_DOWN_SECONDS
                    stopping = asyncio.create_task(in_thread(consumer.stop, timeout))
                    self.left_behind = await segments.close(self.grace, _WIND_DOWN_SECONDS)
                    await stopping

            stack.push_async_callback(stop_serving)
            await asyncio.shield(starting)
            sweep = Sweep(db, consumer, self.catalog, self.queues)
            async with sweep.running(), scheduler.running(consumer.timers):
                yield


async def _retire(lease: Lease) -> None:
    """End the worker's lease, so that others take at once whatever it could not hand back."""
    try:
        await lease.db.write(owners.renew, lease.owner, 0)
    except DatabaseError as error:
        logger.warning("The worker's lease is left to lapse. %s", error)
