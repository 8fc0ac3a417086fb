"""Passes a run's events to the listeners in this process, without making the walk wait for them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from itertools import pairwise
from typing import Any

from tenuto.errors import InputError, RunFailed
from tenuto.events import Event, Retracted, RunEnded, TextDelta, ToolCalled, ToolReturned
from tenuto.execution import Host
from tenuto.execution.concurrency.blocking import keep_until_done
from tenuto.execution.hooks import HookDispatcher
from tenuto.journal.database import Database, database
from tenuto.journal.runs import RunRecord, feed, lifecycle
from tenuto.nodes import paths

_unawaited: set[asyncio.Future[Any]] = set()


@contextlib.asynccontextmanager
async def stream_of(
    host: Host, execute: Callable[[], Awaitable[Any]], *, cancels: bool = False
) -> AsyncIterator[AsyncIterator[Event]]:
    """The events of a walk, ending with `RunEnded`.

    Args:
        execute: Walks a run on this host, and returns its `Run`.
        cancels: If the reader leaves first, cancel the run, and let the calls under way finish
            unseen. Otherwise the walk is only broken off.
    """
    queue: asyncio.Queue[Event | None] = asyncio.Queue()
    host.listeners, host.may_be_left = (queue.put_nowait,), cancels
    task = asyncio.ensure_future(execute())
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

    async def leave() -> None:
        if not host.is_left:
            task.cancel()
            await asyncio.wait([task])
        if cancels and host.run_id:
            with contextlib.suppress(InputError):  # It got to its end first.
                await database().write(lifecycle.cancel, host.run_id)
            await HookDispatcher(database(), host.run_id, host.hooks).finish()

    try:
        yield events()
    finally:
        keep_until_done(task, _unawaited)
        if not task.done():
            if cancels and host.run_id:
                host.leave()
            # Shielded, because a web server cancels a dropped request's task again and again.
            await asyncio.shield(keep_until_done(asyncio.create_task(leave()), _unawaited))


async def relay(db: Database, run: RunRecord, host: Host, after: int) -> int:
    """Pass on what a worker has saved since the run last waited. Returns the position reached."""
    _, events, position = await db.read(feed.read, run.id, after)
    if not after:
        stops = (
            n for n, e in enumerate(events) if isinstance(e, RunEnded) and e.status != "completed"
        )
        events = events[max(stops, default=0) :]
    for event in events:
        if not isinstance(event, RunEnded):
            for listener in host.listeners:
                listener(event)
    return position


class Previews:
    """Turns a sub-agent's text into preliminary results of the tool call that it is behind.

    This is done by the reader, because to store each text so far would take quadratic space.
    """

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._texts: dict[str, dict[str, str]] = {}

    def expand(self, event: Event) -> Iterator[Event]:
        yield event
        if isinstance(event, ToolCalled):
            self._names[event.path] = event.name
        elif isinstance(event, ToolReturned):
            self._texts.pop(event.path, None)
        elif isinstance(event, TextDelta | Retracted):
            for path, child in _calls_above(event.path):
                texts = self._texts.setdefault(path, {})
                if isinstance(event, TextDelta):
                    texts[event.path] = texts.get(event.path, "") + event.text
                elif texts.pop(event.path, None) is None:
                    continue
                name, text = self._names.get(path, child), "\n\n".join(texts.values())
                yield ToolReturned(path=path, name=name, content=text, preliminary=True)


def _calls_above(path: str) -> Iterator[tuple[str, str]]:
    """The path of each tool call that `path` is inside, with the name of what it called."""
    for above, below in pairwise(paths.lineage(path)):
        if paths.label_of(above) == paths.TOOL:
            yield above, paths.name_of(below)
