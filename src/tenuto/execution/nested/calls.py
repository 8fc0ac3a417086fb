"""The calls that plain Python makes inside one node."""

import asyncio
import contextlib
import inspect
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

from tenuto.errors import TenutoError
from tenuto.execution import failures
from tenuto.execution.concurrency.blocking import BlockedCall
from tenuto.execution.halts import Changed, Halt, NodeFailed, Waiting, most_urgent
from tenuto.execution.nested.identity import Identity
from tenuto.execution.nested.ordering import receiver
from tenuto.execution.nested.replay import Replay
from tenuto.execution.walk import Walk
from tenuto.nodes import Node, paths
from tenuto.settings import settings

if TYPE_CHECKING:
    from tenuto.execution.concurrency.threads import Member

T = TypeVar("T")

_IDLE_THREAD_SECONDS = 0.25
"""How long a node that is ending waits for the next call from a thread that it started."""
_LONGEST_BUSY_SECONDS = 1
_MARGIN_SECONDS = 0.25


class NestedCalls:
    """Owns each call as a task, so that the caller can neither cancel nor orphan it."""

    def __init__(self, walk: Walk, node: Node) -> None:
        self.halt: BaseException | None = None
        self.promised: list[Coroutine[Any, Any, Any]] = []
        """Calls to blocking tools that async code has yet to await."""
        self.threads: set[Member] = set()
        """The threads and the pools' work that its code has started, until they end."""
        self.busy_until = 0.0
        """While its code is still handing out work, results wait for it to begin collecting."""
        self.has_lost_thread = False
        """A halt has ended one of its threads, whose work will now never be done."""
        self.is_closed = False
        self.code: Callable[..., Any] | None = None
        """The function of its step or tool."""
        self.can_restart = False
        """Whether its code is a function that may simply be called again."""
        self._walk = walk
        self._node = node
        self._own_task = asyncio.current_task()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._failed: list[Node] = []
        self._unhandled: set[str] = set()
        self._is_wrapped = False
        self._began = time.monotonic()
        self._replay: Replay | None = None

    @property
    def replay(self) -> Replay:
        """Made on first use, since most nodes have no nested calls."""
        self._replay = self._replay or Replay(self._walk, self._node, self.code, self._began)
        return self._replay

    @property
    def token(self) -> str:
        """Tells this call of the node's code from every other, in any process."""
        return f"{self._walk.run.epoch}:{self._began}"

    def is_alone(self) -> bool:
        """Whether the current caller is the code itself, which can make no other call meanwhile."""
        caller = receiver()
        return caller is self._own_task or (isinstance(caller, BlockedCall) and not self.threads)

    async def run(
        self, find: Callable[[], Awaitable[str]], enter: Callable[[str, float | None], Awaitable[T]]
    ) -> T:
        """`find` this call's path, `enter` it, and return in its turn."""
        path, began, earlier = "", time.monotonic(), set(self._unhandled)
        was_settled = False
        order, failed_before, is_wanted = self.replay.order, len(self._failed), True

        async def call() -> T:
            nonlocal path, was_settled
            path = await find()
            was_settled = bool((saved := self._walk.tree.get(path)) and saved.is_settled)
            pause = order.arrive(path)
            if not is_wanted:
                order.leave(path)
            try:
                result = await enter(path, pause)
            except NodeFailed as failed:
                self._failed.append(failed.node)
                self._unhandled.add(path)
                raise
            self._unhandled -= earlier  # Code that gets on after a failure has dealt with it.
            return result

        task = self._start(call)
        try:
            await asyncio.wait([task])
            if path:
                await self._take_turn(path, task, began)
                self.replay.note_turn(path, was_settled=was_settled)
        except asyncio.CancelledError:
            is_wanted = False
            if path and not (self.halt or self._failed[failed_before:]):
                seconds = time.monotonic() - began + settings().match_seconds
                self._note_timeout(path, seconds, is_cancelled=True)
            raise
        finally:
            order.leave(path)
        return task.result()

    async def own(self, work: Callable[[], Awaitable[T]]) -> T:
        """Run the node's own work, which middleware has wrapped."""
        self._is_wrapped = True
        self.check_open()
        return await asyncio.shield(self._start(work))

    def check_distinct(self, call: Identity) -> None:
        try:
            self.replay.matcher.check_distinct(call)
        except Changed as change:
            self.halt = most_urgent(filter(None, (self.halt, change)))
            raise

    def check_halt(self) -> None:
        if self.halt:
            raise self.halt

    def check_open(self) -> None:
        self.check_halt()
        if self.is_closed:
            raise TenutoError(
                "This call was made after its step or tool had ended. Wait for it there, or pass "
                "detach=True to make it a run of its own."
            )

    async def close(self) -> BaseException | None:
        await self._wait_for_threads()
        self.is_closed = True
        for member in list(self.threads):
            member.stay_if_busy()
        await self._wait_for_calls()
        if self._replay:
            self._replay.end()
        return self.halt

    def check_awaited(self) -> None:
        for call in self.promised:
            if inspect.getcoroutinestate(call) == inspect.CORO_CREATED:
                call.close()
                raise TenutoError("A tool was called from async code without `await`.")

    def blamed_for(self, error: BaseException) -> list[str]:
        """The calls that `retry` is to try afresh, now that the code has raised this."""
        if any(isinstance(link, TimeoutError) for link in failures.chain(error)):
            self.replay.forget_timeouts()
        elif self._replay:
            self._replay.forget_last_timeouts()
        raised = self._raised_in(error)
        suspects = [] if raised or self._is_restartable else self._failed
        return [*sorted(self._unhandled), *(call.path for call in (*raised, *suspects))]

    async def restart(self, error: BaseException) -> bool:
        """Whether to call the code again, having reopened the failures that it had caught.

        A retry first replays those, so that a fallback which has acted is not joined by the call
        that it stood in for. Only if the code then fails again were they the cause.
        """
        if self._node.attempt == 1 or not self._is_restartable:
            return False
        await self._wait_for_threads()
        await self._wait_for_calls()
        replayed = [call for call in self._failed if call in self.replay.saved]
        is_fresh = any(call not in replayed for call in self._raised_in(error))
        if self.halt or is_fresh or not (replayed or self.replay.timeouts):
            return False
        self.replay.forget_timeouts()
        for call in replayed:
            self._reopen(call)
        self._failed, self._unhandled, self.promised = [], set(), []
        self._replay, self._began = None, time.monotonic()
        return True

    @property
    def _is_restartable(self) -> bool:
        return self.can_restart and not self._is_wrapped

    def _reopen(self, node: Node) -> None:
        node.reopened = True
        self._walk.stage(node)
        for cause in node.error.get("causes", []) if node.error else []:
            if child := self._walk.tree.get(cause):
                self._reopen(child)

    def _raised_in(self, error: BaseException) -> list[Node]:
        links = (link for link in failures.chain(error) if isinstance(link, NodeFailed))
        return [link.node for link in links if link.node in self._failed]

    async def _take_turn(self, path: str, task: asyncio.Task[Any], began: float) -> None:
        error = None if task.cancelled() else task.exception()
        if isinstance(error, Halt) and not isinstance(error, Waiting):
            return
        timeout = self.replay.timeouts.get(paths.segment_of(path))
        if timeout and not isinstance(error, Halt):
            if timeout.is_cancelled:
                self.replay.order.leave(path)
            await asyncio.sleep(began + timeout.seconds - time.monotonic())
        if isinstance(caller := receiver(), BlockedCall) and caller.timed_out_after:
            self._note_timeout(path, caller.timed_out_after + _MARGIN_SECONDS, is_cancelled=False)
        while time.monotonic() < min(self.busy_until, began + _LONGEST_BUSY_SECONDS):  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        is_waiting = isinstance(error, Waiting)
        await self.replay.order.turn_of(path, is_alone=self.is_alone(), is_waiting=is_waiting)

    def _note_timeout(self, path: str, seconds: float, *, is_cancelled: bool) -> None:
        if not (self._walk.host.is_stopping or self.is_closed):
            self.replay.note_timeout(path, seconds, is_cancelled=is_cancelled)

    def _start(self, work: Callable[[], Awaitable[T]]) -> asyncio.Task[T]:
        async def marking_halts() -> T:
            try:
                return await work()
            except Halt as halt:
                self.halt = most_urgent(filter(None, (self.halt, halt)))
                raise

        task = asyncio.create_task(marking_halts())
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        with contextlib.suppress(asyncio.CancelledError):
            task.exception()

    async def _wait_for_calls(self) -> None:
        while self._tasks:
            await asyncio.gather(*self._tasks, return_exceptions=True)
            await asyncio.sleep(0)

    async def _wait_for_threads(self) -> None:
        """A thread that keeps making calls is doing this node's work. One that is idle is not."""
        last_call = time.monotonic()
        while self.threads and time.monotonic() < last_call + _IDLE_THREAD_SECONDS:
            await asyncio.sleep(0.002)
            if self._tasks and not self.halt:
                await self._wait_for_calls()
                last_call = time.monotonic()
