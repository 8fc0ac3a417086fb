"""Keeps a run from deadlocking on the event loop's default executor.

`asyncio.to_thread(agent.run_sync, ...)` holds one of its few threads until the call is over, and
that call needs another, if only to look up the provider's address. So each level of such waiting
gets a pool of its own.
"""

import functools
import os
import socket
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context, ContextVar
from typing import Any

from tenuto.execution.concurrency.blocking import running_loop

occupied: ContextVar[tuple[ThreadPoolExecutor, ...]] = ContextVar("tenuto_executors", default=())
"""The default executor of each thread that this code runs in, or that may be waiting for it."""
_used_by_runs = weakref.WeakSet[ThreadPoolExecutor]()


def is_default(pool: ThreadPoolExecutor) -> bool:
    return pool is getattr(running_loop(), "_default_executor", None)


def for_user_code(default: ThreadPoolExecutor) -> ThreadPoolExecutor:
    """The default pool, or a spare one if a thread of the default is waiting for this code."""
    pools = occupied.get()
    return _spare(len(pools), default._max_workers) if default in pools else default


def for_other_work(
    default: ThreadPoolExecutor, function: Callable[..., Any], *, is_in_run: bool
) -> ThreadPoolExecutor:
    """A spare pool for what a run may be waiting for: Tenuto's own work, or a DNS look-up."""
    is_needed = is_in_run or (function is socket.getaddrinfo and default in _used_by_runs)
    return _spare(0, default._max_workers) if is_needed else default


def occupy(default: ThreadPoolExecutor, function: Callable[..., Any]) -> tuple[Any, ...]:
    """Note that this work takes a thread of the pool, and return its value of `occupied`."""
    _used_by_runs.add(default)
    pools = (*occupied.get(), default)
    context = getattr(getattr(function, "func", None), "__self__", None)
    if isinstance(context, Context):  # `to_thread` has made its copy already.
        with suppress(RuntimeError):  # The user's own copy may be in use.
            context.run(occupied.set, pools)
    return pools


@functools.cache
def _spare(level: int, size: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(size, f"tenuto-executor-{level}")


os.register_at_fork(after_in_child=_spare.cache_clear)
