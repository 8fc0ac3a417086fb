"""Hands nested calls' results to their callers one at a time, and on a replay in the saved order.

That is what lets `as_completed` and `wait` take the same path every time.
"""

import asyncio
import time
from collections import deque
from collections.abc import Collection, Iterable

from tenuto.runtime.blocking import BlockedCall, blocked_call
from tenuto.settings import settings

_LOOP_TURNS = 25
"""For a result to get through a chain of tasks and callbacks to the code that awaits it."""
_THREAD_SECONDS = 0.025
_LONGEST_PAUSE_SECONDS = 2

Receiver = asyncio.Task[object] | BlockedCall | None


def receiver() -> Receiver:
    """The task or blocked thread that the current call returns to."""
    return blocked_call.get() or asyncio.current_task()


class FinishOrder:
    """The turns of one node's nested calls.

    Args:
        recorded: The paths of the saved calls, in the order in which they finished.
        expected: The saved calls that the code is sure to make again, finished or not.
    """

    def __init__(self, recorded: Iterable[str], expected: Collection[str]) -> None:
        self._recorded = deque(recorded)
        self._absent = set(expected)
        self._running: set[str] = set()
        self._ready: dict[str, asyncio.Future[None]] = {}
        self._waiting: set[str] = set()
        self._alone: set[str] = set()
        self._giving_up: asyncio.TimerHandle | None = None
        self._handing_over = asyncio.Lock()
        self._last: Receiver = None

    def arrive(self, path: str) -> None:
        self._absent.discard(path)
        self._running.add(path)
        self._advance()

    def leave(self, path: str) -> None:
        """Its result has been handed over, or nobody wants it any more."""
        self._running.discard(path)
        self._ready.pop(path, None)
        self._alone.discard(path)
        self._advance()

    def stop_waiting(self) -> None:
        """Go on without the saved calls that have not been made again."""
        self._absent.clear()
        self._advance()

    async def turn_of(self, path: str, *, is_alone: bool, is_waiting: bool) -> None:
        """Return when this call's outcome may reach its caller.

        Args:
            is_alone: Its caller is the code itself, which can make no other call until then.
            is_waiting: It ends the walk, so the other saved calls must get their chance first.
        """
        self._ready[path] = turn = asyncio.get_running_loop().create_future()
        if is_alone:
            self._alone.add(path)
        if is_waiting:
            self._waiting.add(path)
        asyncio.get_running_loop().call_soon(self._advance)  # So that all wake in the order set.
        await turn
        async with self._handing_over:
            await self._let_settle(self._last, mine := receiver())
            self._last = mine

    def _advance(self) -> None:
        line = self._recorded
        while line and line[0] not in self._absent:
            if line[0] in self._running and line[0] not in self._ready:
                break
            path = line.popleft()
            self._release(path)
        is_blocked = bool(line) and line[0] in self._absent
        for path in list(self._ready if not line else self._alone if is_blocked else ()):
            if path in self._alone or not (self._absent and path in self._waiting):
                self._running.discard(path)
                self._release(path)
        if self._giving_up:
            self._giving_up.cancel()
        if self._ready and self._absent and (is_blocked or not line):
            later = asyncio.get_running_loop().call_later
            self._giving_up = later(settings().match_seconds, self.stop_waiting)

    def _release(self, path: str) -> None:
        if (turn := self._ready.pop(path, None)) and not turn.done():
            turn.set_result(None)

    async def _let_settle(self, last: Receiver, mine: Receiver) -> None:
        give_up = time.monotonic() + _LONGEST_PAUSE_SECONDS
        while last is not mine and _is_receiving(last) and time.monotonic() < give_up:  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        is_same_thread = isinstance(last, BlockedCall) and last.is_followed_by(mine)
        if last is not None and last is not mine and not is_same_thread:
            for _ in range(_LOOP_TURNS):
                await asyncio.sleep(0)


def _is_receiving(last: Receiver) -> bool:
    if not isinstance(last, BlockedCall) or last.has_moved_on:
        return False
    return last.returned_at is None or time.monotonic() < last.returned_at + _THREAD_SECONDS
