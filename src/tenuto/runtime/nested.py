"""Calls that plain Python makes inside a node, and how a replay finds each one's saved result."""

import asyncio
import inspect
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from functools import cached_property
from typing import Any, TypeVar

from tenuto.errors import InputError, TenutoError
from tenuto.journal.nodes import Node
from tenuto.journal.tree import Tree, join
from tenuto.runtime import failures
from tenuto.runtime.halts import Changed, Halt, NodeFailed, most_urgent
from tenuto.runtime.shape import NESTED
from tenuto.settings import settings

T = TypeVar("T")


class NestedCalls:
    """Owns each call as a task, so that the caller can neither cancel nor orphan it."""

    def __init__(self, tree: Tree, path: str) -> None:
        self.halt: BaseException | None = None
        self.promised: list[Coroutine[Any, Any, Any]] = []
        """Calls to blocking tools that async code has yet to await."""
        self.detached: Counter[str] = Counter()
        """How often each separate run has been asked for."""
        self._tree = tree
        self._path = path
        self._tasks: list[asyncio.Task[Any]] = []
        self._claimed: set[str] = set()
        self._unhandled: list[str] = []
        self._is_closed = False

    async def run(
        self, name: str, input_hash: str, step: str | None, enter: Callable[[str], Awaitable[T]]
    ) -> T:
        """Find this call's path, and `enter` it."""

        async def call() -> T:
            path = self._by_step(step) if step else await self._by_input(name, input_hash)
            self._claimed.add(path)
            try:
                return await enter(path)
            except NodeFailed:
                self._unhandled.append(path)
                raise

        self._unhandled.clear()  # Code that goes on after a failure has dealt with it.
        return await self.own(call)

    async def own(self, work: Callable[[], Awaitable[T]]) -> T:
        self._check_open()
        task = asyncio.create_task(self._marking_halts(work))
        self._tasks.append(task)
        return await asyncio.shield(task)

    async def close(self) -> BaseException | None:
        self._is_closed = True
        if self._tasks:
            await asyncio.gather(*self._tasks, return_exceptions=True)
        return self.halt

    def check_awaited(self) -> None:
        for call in self.promised:
            if inspect.getcoroutinestate(call) == inspect.CORO_CREATED:
                call.close()
                raise TenutoError("A tool was called from async code without `await`.")

    def blamed_for(self, error: BaseException) -> list[str]:
        raised = (link.node.path for link in failures.chain(error) if isinstance(link, NodeFailed))
        return [*self._unhandled, *(path for path in raised if path in self._claimed)]

    def _check_open(self) -> None:
        if self.halt:
            raise self.halt
        if self._is_closed:
            raise TenutoError(
                "This call was made after its step or tool had ended. Await it there, or pass "
                "detach=True to make it a run of its own."
            )

    async def _marking_halts(self, work: Callable[[], Awaitable[T]]) -> T:
        try:
            return await work()
        except Halt as halt:
            self.halt = most_urgent(filter(None, (self.halt, halt)))
            raise

    @cached_property
    def _saved(self) -> dict[str, list[Node]]:
        """The calls of earlier walks that this one has not repeated yet, by name."""
        saved: dict[str, list[Node]] = {}
        for node in self._tree.children(self._path):
            if node.segment.find(NESTED) > 0:
                saved.setdefault(node.name, []).append(node)
        return saved

    @cached_property
    def _last_number(self) -> Counter[str]:
        numbers: Counter[str] = Counter()
        for name, calls in self._saved.items():
            numbers[name] = max(int(call.segment.partition(NESTED)[2]) for call in calls)
        return numbers

    def _by_step(self, step: str) -> str:
        path = join(self._path, NESTED + step)
        if path in self._claimed:
            raise InputError(f"Two calls here have step={step!r}. Give each its own name.")
        return path

    async def _by_input(self, name: str, input_hash: str) -> str:
        numbers, saved = self._last_number, self._saved.get(name, [])
        for call in saved:
            if call.input and call.input.hash == input_hash:
                saved.remove(call)
                return call.path
        await self._wait_until_repeated(saved)
        numbers[name] += 1
        return join(self._path, f"{name}{NESTED}{numbers[name]}")

    async def _wait_until_repeated(self, saved: list[Node]) -> None:
        """A call with unseen input is new only if the saved ones all turn up as well.

        Otherwise it is one of them with changed input, and running it could repeat a side effect.
        """
        left, give_up = 0, 0.0
        while missing := [call for call in saved if not call.reopened]:
            self._check_open()
            if len(missing) != left:
                left, give_up = len(missing), time.monotonic() + settings().match_seconds
            elif time.monotonic() > give_up:
                raise Changed(
                    f"{missing[0].path!r} was called with other input than it is now. Code "
                    "around a nested call runs again on replay: compute what varies in a tool "
                    "or an earlier step, or name the call with step="
                )
            await asyncio.sleep(0.01)
