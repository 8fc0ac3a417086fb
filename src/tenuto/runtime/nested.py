"""The calls that plain Python makes inside one node."""

import asyncio
import contextlib
import inspect
import math
import secrets
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from tenuto.errors import TenutoError
from tenuto.journal.nodes import Node
from tenuto.runtime import failures, identity
from tenuto.runtime.blocking import BlockedCall
from tenuto.runtime.halts import Changed, Halt, NodeFailed, Waiting, most_urgent
from tenuto.runtime.identity import Identity
from tenuto.runtime.matching import Matcher
from tenuto.runtime.ordering import FinishOrder, receiver
from tenuto.runtime.runnable import Runnable
from tenuto.runtime.shape import NESTED
from tenuto.runtime.walk import Walk
from tenuto.settings import settings
from tenuto.values.traits import Traits

if TYPE_CHECKING:
    from tenuto.runtime.threads import Member

T = TypeVar("T")

_IDLE_THREAD_SECONDS = 0.25
"""How long a node that is ending waits for the next call from a thread that it started."""
_LONGEST_BUSY_SECONDS = 1
_MARGIN_SECONDS = 0.25


class _Timeout(NamedTuple):
    """The code stopped waiting for a call. A replay holds the result back until it does again."""

    seconds: float
    at: float
    is_cancelled: bool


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
        self.counts: Counter[str] = Counter()
        """How often each detached run has returned."""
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
        self._traits: dict[int, tuple[Any, Traits]] = {}
        self._failed: list[Node] = []
        self._unhandled: set[str] = set()
        self._is_wrapped = False
        self._began = time.monotonic()
        self._last_turn = 0.0

    @cached_property
    def token(self) -> str:
        """Tells this call of its code from every other."""
        return secrets.token_hex(8)

    @cached_property
    def matcher(self) -> Matcher:
        return Matcher(self._node, self._saved, self._optional)

    @cached_property
    def order(self) -> FinishOrder:
        cancelled = {call for call, timeout in self._timeouts.items() if timeout.is_cancelled}
        kept = [call for call in self._saved if call.segment not in cancelled]
        kept.sort(key=lambda call: (self._turn_of(call), call.ended_at or 0))
        dropped = set(self._node.noted("dropped") or ())
        expected = [call for call in kept if call.segment not in dropped]
        return FinishOrder(kept, expected, self._optional, self._began)

    def traits_of(self, definition: Runnable) -> Traits:
        """As at its first call, since a replay skips the tools that have changed it since."""
        if id(definition) not in self._traits:
            self._traits[id(definition)] = definition, identity.traits_of(definition)
            if not self._node.noted("source") and (source := identity.source_of(self.code)):
                self._note(source=source)
        return self._traits[id(definition)][1]

    def was_edited(self, definition: Runnable) -> bool:
        """Whether it can differ from a saved call's only through a deploy, and not through data."""
        has_new_source = self._node.noted("source") != identity.source_of(self.code)
        return has_new_source or identity.is_in_a_variable(definition, self.code)

    def note_changing(self, fields: list[str]) -> None:
        """These fields of a call's deps were changed by its tools, which a replay skips."""
        if set(fields) - (known := set(self._node.noted("changing") or ())):
            self._note(changing=sorted(known.union(fields)))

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
        order, failed_before, is_wanted = self.order, len(self._failed), True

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
                self._note_turn(path, was_settled=was_settled)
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
            self.matcher.check_distinct(call)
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
        if "order" in vars(self):
            self.order.stop_waiting()
            self._note_dropped()
        return self.halt

    def check_awaited(self) -> None:
        for call in self.promised:
            if inspect.getcoroutinestate(call) == inspect.CORO_CREATED:
                call.close()
                raise TenutoError("A tool was called from async code without `await`.")

    def blamed_for(self, error: BaseException) -> list[str]:
        """The calls that `retry` is to try afresh, now that the code has raised this."""
        if any(isinstance(link, TimeoutError) for link in failures.chain(error)):
            self._forget_timeouts()
        elif timeouts := self._timeouts:  # Or they were cancelled by this error.
            last = max((c.started_at for c in self._walk.tree.children(self._node.path)), default=0)
            self._note(timeouts={call: each for call, each in timeouts.items() if each.at < last})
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
        replayed = [call for call in self._failed if call in self._saved]
        is_fresh = any(call not in replayed for call in self._raised_in(error))
        if self.halt or is_fresh or not (replayed or self._timeouts):
            return False
        self._forget_timeouts()
        for call in replayed:
            self._reopen(call)
        self._failed, self._unhandled, self.promised = [], set(), []
        self._last_turn = 0
        self.counts.clear()
        self._traits.clear()
        for name in ("_saved", "_optional", "matcher", "order", "token"):
            vars(self).pop(name, None)
        return True

    @property
    def _is_restartable(self) -> bool:
        return self.can_restart and not self._is_wrapped

    @cached_property
    def _saved(self) -> dict[Node, None]:
        """The calls of earlier walks."""
        children = self._walk.tree.children(self._node.path)
        return dict.fromkeys(node for node in children if NESTED in node.segment)

    @cached_property
    def _optional(self) -> set[str]:
        """The saved calls that are tried afresh, and those made in view of their failure."""
        dropped = set(self._node.noted("dropped") or ())
        if reopened := [c for c in self._saved if c.reopened and c.segment not in dropped]:
            self._outdate(min(call.ended_at or 0 for call in reopened))
        outdated = set(self._node.noted("outdated") or ())
        return {call.path for call in self._saved if call.reopened or call.segment in outdated}

    def _note_dropped(self) -> None:
        """An optional call that was made again counts once more. The others are not waited for."""
        if self._optional:
            left = sorted(path.rpartition("/")[2] for path in self._optional - self.matcher.claimed)
            self._note(outdated=left, dropped=left)

    def _outdate(self, since: float) -> None:
        calls = self._walk.tree.children(self._node.path)
        later = {call.segment for call in calls if call.started_at >= since}
        self._note(outdated=sorted(later.union(self._node.noted("outdated") or ())))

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
        timeout = self._timeouts.get(path.rpartition("/")[2])
        if timeout and not isinstance(error, Halt):
            if timeout.is_cancelled:
                self.order.leave(path)
            await asyncio.sleep(began + timeout.seconds - time.monotonic())
        if isinstance(caller := receiver(), BlockedCall) and caller.timed_out_after:
            self._note_timeout(path, caller.timed_out_after + _MARGIN_SECONDS, is_cancelled=False)
        while time.monotonic() < min(self.busy_until, began + _LONGEST_BUSY_SECONDS):  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        is_waiting = isinstance(error, Waiting)
        await self.order.turn_of(path, is_alone=self.is_alone(), is_waiting=is_waiting)

    def _note_turn(self, path: str, *, was_settled: bool) -> None:
        """A call is numbered as it ends. If it reached the code later, that is what counts."""
        if (call := self._walk.tree.get(path)) and call.is_settled:
            if not was_settled and self._turn_of(call) < self._last_turn:
                turn = math.nextafter(self._last_turn, math.inf)
                self._note(turns={**(self._node.noted("turns") or {}), call.segment: turn})
            self._last_turn = max(self._last_turn, self._turn_of(call))

    def _turn_of(self, call: Node) -> float:
        return float((self._node.noted("turns") or {}).get(call.segment, call.noted("order") or 0))

    @property
    def _timeouts(self) -> dict[str, _Timeout]:
        """By each call's segment."""
        return {call: _Timeout(*row) for call, row in (self._node.noted("timeouts") or {}).items()}

    def _note_timeout(self, path: str, seconds: float, *, is_cancelled: bool) -> None:
        if not (self._walk.host.is_stopping or self.is_closed):
            timeout = _Timeout(seconds, time.time(), is_cancelled)
            self._note(timeouts={path.rpartition("/")[2]: timeout} | self._timeouts)

    def _forget_timeouts(self) -> None:
        if timeouts := self._timeouts:
            self._outdate(min(timeout.at for timeout in timeouts.values()))
            self._note(timeouts=None)

    def _note(self, **detail: Any) -> None:
        self._node.note(**detail)
        self._walk.stage(self._node)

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
