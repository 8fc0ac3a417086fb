"""Server-sent events."""

import asyncio
import json
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

_KEEP_ALIVE_SECONDS = 15


def frame(data: Any, id: int | None = None) -> str:
    """One event. Its data is JSON on one line, so no text can end the frame or add a field."""
    return ("" if id is None else f"id: {id}\n") + f"data: {json.dumps(data)}\n\n"


class EventStream(StreamingResponse):
    """A response that closes its source as soon as the client leaves, even while it is idle."""

    def __init__(
        self, frames: AsyncGenerator[str, None], headers: Mapping[str, str] | None = None
    ) -> None:
        unbuffered = {"cache-control": "no-cache", "x-accel-buffering": "no", **(headers or {})}
        super().__init__(frames, headers=unbuffered, media_type="text/event-stream")
        self._frames = frames

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(text: str, *, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        async def pump() -> None:
            async with aclosing(self._frames):
                async for text in self._frames:
                    await write(text)

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        pumping = asyncio.create_task(pump())
        leaving = asyncio.create_task(self.listen_for_disconnect(receive))
        tasks = [pumping, leaving]
        try:
            # Comments keep proxies from closing a stream that is quiet during a long tool call.
            while not await _any_ends(tasks, within=_KEEP_ALIVE_SECONDS):
                await write(":\n\n")
            if pumping.done():
                pumping.result()
                await write("", more=False)
        except OSError:
            pass  # How some servers report that the client has left.
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)


async def _any_ends(tasks: list[asyncio.Task[None]], within: float) -> bool:
    done, _ = await asyncio.wait(tasks, timeout=within, return_when=asyncio.FIRST_COMPLETED)
    return bool(done)
