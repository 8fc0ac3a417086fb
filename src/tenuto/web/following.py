"""A queued run's events for a browser, from a cursor. The application decides who may see it."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

from starlette.requests import HTTPConnection, Request
from starlette.responses import PlainTextResponse, Response
from starlette.websockets import WebSocket, WebSocketDisconnect

from tenuto.events import EVENTS, Event, RunEnded
from tenuto.runs.run import Run
from tenuto.web.sse import EventStream, frame

_BAD_CURSOR = "The cursor must be a whole number."
_POLICY_VIOLATION = 1008


def follow_over_sse(request: Request, run: Run[Any]) -> Response:
    """Stream a run's events as server-sent events, each with its JSON as the data.

    Args:
        request: The browser's request. The stream goes on from its `Last-Event-ID`, which a browser
            sends when it reconnects, or else from the cursor in `?after=`.
        run: The run to follow. Check first that the visitor may see it.

    Returns:
        The streaming response, or a 400 if the cursor is not a whole number.
    """
    if (after := _cursor(request)) is None:
        return PlainTextResponse(_BAD_CURSOR, 400)

    async def frames() -> AsyncGenerator[str, None]:
        async for event in run.follow(after=after):
            yield frame(_as_json(event), event.cursor)

    return EventStream(frames())


async def follow_over_websocket(websocket: WebSocket, run: Run[Any]) -> None:
    """Accept a WebSocket, send each of a run's events as JSON, and close it.

    Args:
        websocket: A socket that is not yet accepted. The events begin after the cursor in its
            `?after=`. It is closed with code 1008 if that is not a whole number.
        run: The run to follow. Check first that the visitor may see it.
    """
    if (after := _cursor(websocket)) is None:
        await websocket.close(_POLICY_VIOLATION, _BAD_CURSOR)
        return
    await websocket.accept()

    async def send_events() -> None:
        async for event in run.follow(after=after):
            await websocket.send_json(_as_json(event))
        await websocket.close()

    async def notice_leaving() -> None:
        while (await websocket.receive())["type"] != "websocket.disconnect":
            pass

    tasks = [asyncio.create_task(send_events()), asyncio.create_task(notice_leaving())]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    except WebSocketDisconnect:
        pass
    finally:
        for task in tasks:
            task.cancel()


def _cursor(connection: HTTPConnection) -> int | None:
    text = connection.headers.get("last-event-id") or connection.query_params.get("after") or "0"
    return int(text) if text.isdecimal() and len(text) < 19 else None


def _as_json(event: Event) -> dict[str, Any]:
    data: dict[str, Any] = EVENTS.dump(event)
    if isinstance(event, RunEnded):
        tree = event.run.tree
        data["output"] = tree.output if tree else None
    return data
