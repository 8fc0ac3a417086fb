"""A real HTTP server for an ASGI application, on the test's own event loop."""

import asyncio
import contextlib
import json

import uvicorn

from tests.support.processes import until


@contextlib.asynccontextmanager
async def serving_app(app):
    server = uvicorn.Server(uvicorn.Config(app, "127.0.0.1", 0, log_level="warning"))
    server.capture_signals = contextlib.nullcontext
    task = asyncio.create_task(server.serve())
    await until(lambda: server.started or task.done())
    try:
        yield f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    finally:
        server.should_exit = True
        await task


async def data_of(response):
    """The JSON of each server-sent event."""
    async for line in response.aiter_lines():
        if line.startswith("data: {"):
            yield json.loads(line.removeprefix("data: "))
