"""Tells a child process which run started it. It cannot join that run, only begin detached ones."""

import functools
import os
import sys
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from tenuto.errors import TenutoError
from tenuto.runtime.blocking import this_thread, walk_loop
from tenuto.runtime.identity import traits_of_deps
from tenuto.runtime.scope import Scope
from tenuto.runtime.threads import Member, current_scope, scope_to_carry

_POOL_METHODS = "apply_async map map_async starmap starmap_async imap imap_unordered"


@dataclass(frozen=True)
class Parent:
    """What a detached run keeps of the run that it is begun in."""

    run_id: str
    path: str
    shared_accounts: tuple[str, ...]
    metadata: dict[str, Any]
    child: str = ""
    """Which child process or piece of a pool's work this is, in the same way on every replay."""
    counts: Counter[str] = field(default_factory=Counter)
    """How often each detached run has been asked for."""

    @classmethod
    def of(cls, scope: Scope) -> "Parent":
        shared = tuple(key for key in scope.accounts if key.startswith("shared:"))
        metadata = scope.walk.run.metadata
        return cls(scope.node.run_id, scope.path, shared, metadata, counts=scope.nested.counts)

    def for_child(self, *arguments: Any) -> "Parent":
        work = traits_of_deps(arguments).digest
        self.counts[work] += 1
        return replace(self, child=f"{self.child}/{work}.{self.counts[work]}", counts=Counter())


class _ThisProcess:
    forked_in: Parent | None = None
    working_for: Parent | None = None
    """While it does a piece of a pool's work."""


_forking: ContextVar[Parent | None] = ContextVar("tenuto_forking", default=None)


def parent_process_run() -> Parent | None:
    """Set in a process that was started, or given its work, inside a run."""
    module = sys.modules.get("multiprocessing.process")
    started = getattr(module.current_process(), "_tenuto_parent", None) if module else None
    return _ThisProcess.working_for or started or _ThisProcess.forked_in


def refuse_in_child(name: str, way_out: str) -> None:
    if parent := parent_process_run():
        raise TenutoError(
            f"{name!r} was called in a child process of run {parent.run_id}, where it would be "
            f"outside that run's budget and journal. Use threads, or {way_out}."
        )


def _parent_here() -> Parent | None:
    scope = scope_to_carry()
    return Parent.of(scope) if scope else parent_process_run()


class _Work:
    """A pool's function, with the run that it was given in. It is pickled once for each chunk."""

    def __init__(self, function: Callable[..., Any], parent: Parent) -> None:
        self._function, self._parent, self._chunks = function, parent, count()

    def __reduce__(self) -> tuple[Any, ...]:
        chunk = replace(self._parent, child=f"{self._parent.child}.{next(self._chunks)}")
        return _Work, (self._function, chunk)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        _ThisProcess.working_for = self._parent
        try:
            return self._function(*args, **kwargs)
        finally:
            _ThisProcess.working_for = None


def _before_fork() -> None:
    scope = scope_to_carry()
    _forking.set(Parent.of(scope).for_child() if scope else None)


def _after_fork() -> None:
    _ThisProcess.forked_in = _forking.get() or _ThisProcess.forked_in
    current_scope.set(None)
    walk_loop.set(None)
    this_thread.member = None


@functools.cache
def install() -> None:
    """Wrap the standard library's ways to start a process, or to hand work to one."""
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing.pool import Pool, ThreadPool
    from multiprocessing.process import BaseProcess

    def start(original: Callable[..., Any], process: Any) -> Any:
        if parent := _parent_here():
            process._tenuto_parent = parent.for_child(*getattr(process, "_args", ()))
        return apart(original, process)

    def apart(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with current_scope.hidden():
            return original(*args, **kwargs)

    def hand_over(original: Callable[..., Any], pool: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (args or "func" in kwargs) or not (parent := _parent_here()):
            return original(pool, *args, **kwargs)
        function, *rest = args or [kwargs.pop("func")]
        if not isinstance(pool, ThreadPool):
            function = _Work(function, parent.for_child(*rest))
        elif scope := scope_to_carry():
            member = Member(scope, is_thread=False, carries_halts=False)
            function = functools.partial(member.run, function)
        return apart(original, pool, function, *rest, **kwargs)

    _wrap(BaseProcess, "start", start)
    _wrap(Pool, "__init__", apart)
    _wrap(ProcessPoolExecutor, "submit", hand_over)
    for name in _POOL_METHODS.split():
        _wrap(Pool, name, hand_over)
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)


def _wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)
