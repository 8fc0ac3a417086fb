"""Carries a run into the threads and thread pools that its code uses.

Python starts a thread with an empty context. So, as tracing libraries do, this wraps the standard
library's ways to hand work to one. They act only inside a run, and carry only Tenuto's variables.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar, Token
from typing import TYPE_CHECKING, Any

from tenuto.runtime.blocking import this_thread, walk_loop
from tenuto.runtime.halts import Halt, HaltedInThread
from tenuto.runtime.host import must_finish

if TYPE_CHECKING:
    from tenuto.runtime.scope import Scope

_SUBMITTING_SECONDS = 0.01


class _CurrentScope:
    """A context variable, which a thread lets go of once it has outlived its node."""

    def __init__(self) -> None:
        self.variable: ContextVar[Scope | None] = ContextVar("tenuto_scope", default=None)

    def get(self) -> Scope | None:
        if this_thread.member:
            this_thread.member.let_go_if_over()
        return self.variable.get()

    def set(self, scope: Scope | None) -> Token[Scope | None]:
        return self.variable.set(scope)

    def reset(self, token: Token[Scope | None]) -> None:
        self.variable.reset(token)

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        """A pool's own threads and processes belong to no run, whoever causes them to start."""
        token = self.set(None)
        try:
            yield
        finally:
            self.reset(token)


current_scope = _CurrentScope()


class Member:
    """A thread, or one piece of a pool's work, that a node's code has started.

    Args:
        is_thread: It may live on to do other work, as a pool's piece of work does not.
        carries_halts: What runs it hands on any `BaseException`, as a future does.
    """

    def __init__(self, scope: Scope, *, is_thread: bool, carries_halts: bool) -> None:
        self.scope = scope
        self.carries_halts = carries_halts
        self._is_thread = is_thread
        self._must_finish = must_finish.get()
        self._has_called = False
        self._is_released = False
        if is_thread:
            _threads.setdefault(_place(scope), weakref.WeakSet()).add(self)

    def let_go_if_over(self) -> None:
        """Leave the run, if this is a thread that has outlived its node.

        One that was working for a node which did not finish stays, and is refused its calls,
        because the node's next attempt will make them.
        """
        if not self.scope.nested.is_closed:
            self._has_called = True
            return
        is_free = self._is_thread and (self._is_released or not self._has_called)
        if is_free and current_scope.variable.get() is self.scope:
            current_scope.set(None)
            must_finish.set(False)

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        loop = None if self._is_thread else self.scope.walk.loop
        scope, finish = current_scope.set(self.scope), must_finish.set(self._must_finish)
        loop_token, outer = walk_loop.set(loop), this_thread.member
        this_thread.member = self
        try:
            return function(*args, **kwargs)
        finally:
            this_thread.move_on()
            this_thread.member = outer
            walk_loop.reset(loop_token)
            must_finish.reset(finish)
            current_scope.reset(scope)

    def join(self) -> None:
        self.scope.nested.threads.add(self)
        if len(self.scope.nested.threads) > 1:
            self.scope.nested.busy_until = time.monotonic() + _SUBMITTING_SECONDS

    def leave(self, *_: object) -> None:
        self.scope.nested.threads.discard(self)
        if self._is_thread and (members := _threads.get(place := _place(self.scope))) is not None:
            members.discard(self)
            if not members:
                _threads.pop(place, None)


_threads: dict[tuple[str, str], weakref.WeakSet[Member]] = {}


def _place(scope: Scope) -> tuple[str, str]:
    return scope.node.run_id, scope.path


def release(scope: Scope) -> None:
    """The node has completed, so the threads that any attempt at it started may begin runs."""
    for member in list(_threads.pop(_place(scope), ())) if _threads else ():
        member._is_released = True


def scope_to_carry() -> Scope | None:
    """That of the user's code, if it is running here."""
    scope = current_scope.get()
    return scope if scope and scope.runs_user_code else None


@functools.cache
def install() -> None:
    """Wrap `Thread.start` and `ThreadPoolExecutor.submit`, once."""
    start = threading.Thread.start
    submit: Callable[..., Future[Any]] = ThreadPoolExecutor.submit

    @functools.wraps(start)
    def start_in_run(thread: threading.Thread) -> None:
        if thread.name.startswith("tenuto-") or not (scope := scope_to_carry()):
            return start(thread)
        member, run = Member(scope, is_thread=True, carries_halts=False), thread.run

        def run_as_member() -> None:
            try:
                with contextlib.suppress(Halt, HaltedInThread):  # The node raises it itself.
                    member.run(run)
            finally:
                member.leave()
                vars(thread).pop("run", None)

        vars(thread)["run"] = run_as_member
        member.join()
        try:
            start(thread)
        except BaseException:
            member.leave()
            raise

    @functools.wraps(submit)
    def submit_in_run(
        pool: ThreadPoolExecutor, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Future[Any]:
        if str(pool._thread_name_prefix).startswith("tenuto-") or not (scope := scope_to_carry()):
            return submit(pool, function, *args, **kwargs)
        member = Member(scope, is_thread=False, carries_halts=True)
        member.join()
        try:
            with current_scope.hidden():
                future = submit(pool, member.run, function, *args, **kwargs)
        except BaseException:
            member.leave()
            raise
        future.add_done_callback(member.leave)
        return future

    threading.Thread.start = start_in_run  # type: ignore[method-assign, assignment]
    ThreadPoolExecutor.submit = submit_in_run  # type: ignore[method-assign, assignment]
