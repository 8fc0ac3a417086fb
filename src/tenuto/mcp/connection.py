"""One connection to a server, shared by all that use it on an event loop."""

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager

from mcp import Client

from tenuto import forks
from tenuto.execution.concurrency.threads import current_scope

Connect = Callable[[], AbstractAsyncContextManager[Client]]

_GOODBYE_SECONDS = 5


def abortable() -> AbstractAsyncContextManager[None]:
    """Lets a run that is aborted break off its wait for a server."""
    scope = current_scope.get()
    return scope.walk.host.abortable() if scope else contextlib.nullcontext()


class _Link:
    """Has a task of its own, because a client must be closed by the task that opened it."""

    def __init__(self, connect: Connect) -> None:
        self.users = 0
        self.is_broken = False
        self.successor: _Link | None = None
        self.client: asyncio.Future[Client] = asyncio.Future()
        self.unwanted = asyncio.Event()
        self.task = asyncio.create_task(self._hold(connect), context=contextvars.Context())

    async def _hold(self, connect: Connect) -> None:
        try:
            async with connect() as client:
                self.client.set_result(client)
                await self.unwanted.wait()
        except Exception as error:
            if not self.client.done():  # Later, each call under way gets an error of its own.
                self.client.set_exception(error)
        finally:
            self.is_broken = True

    async def close(self) -> None:
        self.unwanted.set()
        try:
            if self.client.done():
                await asyncio.wait([self.task], timeout=_GOODBYE_SECONDS)
        finally:
            self.task.cancel()
        await asyncio.wait([self.task])


class SharedConnection:
    def __init__(self, connect: Connect) -> None:
        self._connect = connect
        self._links: dict[asyncio.AbstractEventLoop, _Link] = {}
        forks.renew_in_child(self)

    def after_fork(self) -> None:
        """The servers and sessions stay the parent's. A child opens its own."""
        if self._links:
            forks.leave_to_parent(self._links)
            self._links = {}

    @contextlib.asynccontextmanager
    async def use(self) -> AsyncIterator[Client]:
        """The first user opens it, and the last closes it."""
        loop = asyncio.get_running_loop()
        link = self._links.get(loop)
        if link is None or link.is_broken:
            broken, link = link, _Link(self._connect)
            self._links[loop] = link
            if broken:  # Its users keep the new one open, or each of their calls would connect.
                broken.successor = link
                link.users += 1
        link.users += 1
        try:
            async with abortable():
                client = await asyncio.shield(link.client)
            yield client
        finally:
            await self._leave(link)

    async def _leave(self, link: _Link | None) -> None:
        loop, unused = asyncio.get_running_loop(), []
        while link:
            link.users -= 1
            if link.users:
                break
            if self._links.get(loop) is link:
                del self._links[loop]
            unused.append(link)
            link = link.successor
        await asyncio.gather(*(each.close() for each in unused))

    def discard(self, client: Client) -> None:
        """The next user gets a new connection."""
        link = self._links.get(asyncio.get_running_loop())
        if link and link.client.done() and not link.is_broken and link.client.result() is client:
            link.is_broken = True
