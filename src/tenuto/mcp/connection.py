"""One connection to a server, shared by all that use it on an event loop."""

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager

from mcp import Client

Connect = Callable[[], AbstractAsyncContextManager[Client]]


class _Link:
    """Has a task of its own, because a client must be closed by the task that opened it."""

    def __init__(self, connect: Connect) -> None:
        self.users = 0
        self.is_broken = False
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


class SharedConnection:
    def __init__(self, connect: Connect) -> None:
        self._connect = connect
        self._links: dict[asyncio.AbstractEventLoop, _Link] = {}

    @contextlib.asynccontextmanager
    async def use(self) -> AsyncIterator[Client]:
        """The first user opens it, and the last closes it."""
        loop = asyncio.get_running_loop()
        link = self._links.get(loop)
        if link is None or link.is_broken:
            link = self._links[loop] = _Link(self._connect)
        link.users += 1
        try:
            yield await asyncio.shield(link.client)
        finally:
            link.users -= 1
            if not link.users:
                if self._links.get(loop) is link:
                    del self._links[loop]
                link.unwanted.set()
                await asyncio.wait([link.task])

    def discard(self, client: Client) -> None:
        """The next user gets a new connection."""
        link = self._links.get(asyncio.get_running_loop())
        if link and link.client.done() and not link.is_broken and link.client.result() is client:
            link.is_broken = True
