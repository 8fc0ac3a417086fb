"""Hands a walk's events to one consumer, without making the walk wait for it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from tenuto.errors import RunFailed
from tenuto.events import Event, RunEnded
from tenuto.execution.host import Listener
from tenuto.runs.previews import Previews
from tenuto.runs.run import Run


@contextlib.asynccontextmanager
async def stream_of(
    execute: Callable[[Listener], Awaitable[Run[Any]]], cancel: Callable[[], Awaitable[None]]
) -> AsyncIterator[AsyncIterator[Event]]:
    queue: asyncio.Queue[Event | None] = asyncio.Queue()
    task = asyncio.ensure_future(execute(queue.put_nowait))
    task.add_done_callback(lambda _: queue.put_nowait(None))

    async def events() -> AsyncIterator[Event]:
        previews = Previews()
        while event := await queue.get():
            for expanded in previews.expand(event):
                yield expanded
        try:
            run = task.result()
        except RunFailed as failed:
            yield RunEnded(status="failed", error=failed.run.error, run=failed.run)
            raise
        yield RunEnded(status=run.status, run=run)

    async def abandon() -> None:
        task.cancel()
        await asyncio.wait([task])
        await cancel()

    try:
        yield events()
    finally:
        if not task.done():
            # Shielded, because a web server cancels a dropped request's task again and again.
            cleanup = asyncio.create_task(abandon())
            _abandoning.add(cleanup)
            cleanup.add_done_callback(_abandoning.discard)
            await asyncio.shield(cleanup)
        if not task.cancelled():
            task.exception()


_abandoning: set[asyncio.Task[None]] = set()
