"""Follows work through a `queue.Queue` to the thread that does it.

A thread that one run started may be the worker of a whole application. Each job that it takes
belongs to the run that queued it, or to none.
"""

import functools
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, Full, LifoQueue, PriorityQueue, Queue
from typing import Any

from tenuto.runtime.blocking import running_loop, this_thread
from tenuto.runtime.halts import HaltedInThread
from tenuto.runtime.scope import Scope
from tenuto.runtime.threads import scope_to_carry, wrap

_CHECK_SECONDS = 0.1
_SENDERS = "_tenuto_senders"


class _Senders:
    """Who put each item into one queue, since a thread of a run first took from it."""

    def __init__(self) -> None:
        self.by_item = defaultdict[int, deque[Scope | None]](deque)
        self.takers: set[threading.Thread] = set()
        self.is_lent = False
        """Its takers put items back, so it holds connections or the like, and not jobs."""


def _put(original: Callable[..., Any], queue: Queue[Any], item: Any) -> Any:
    if senders := vars(queue).get(_SENDERS):
        senders.is_lent = senders.is_lent or threading.current_thread() in senders.takers
        if not senders.is_lent and item is not None:
            senders.by_item[id(item)].append(scope_to_carry())
    return original(queue, item)


def _get(original: Callable[..., Any], queue: Queue[Any]) -> Any:
    item = original(queue)
    if senders := vars(queue).get(_SENDERS):
        thread, known = threading.current_thread(), senders.by_item.pop(id(item), None)
        # One item could be a loan. A daemon, or a thread that comes back for more, is a worker.
        is_worker = (thread.daemon or thread in senders.takers) and not senders.is_lent
        senders.takers = {each for each in senders.takers if each.is_alive()} | {thread}
        scopes = [known.popleft()] if known else []
        if known:
            senders.by_item[id(item)] = known
        if is_worker and _is_own_thread():
            this_thread.member.work_for(*scopes)
    return item


def _is_own_thread() -> bool:
    """Whether this is the plain code of a thread that a run started."""
    return bool(this_thread.member and this_thread.member.is_thread and not running_loop())


def _take(
    original: Callable[..., Any],
    queue: Queue[Any],
    block: bool = True,
    timeout: float | None = None,
) -> Any:
    if _is_own_thread():
        if _SENDERS not in vars(queue) and not isinstance(queue, LifoQueue):
            vars(queue).setdefault(_SENDERS, _Senders())
    elif block and timeout is None and (scope := scope_to_carry()):
        return _unless_halted(scope, functools.partial(original, queue, True, _CHECK_SECONDS))
    return original(queue, block, timeout)


def _offer(
    original: Callable[..., Any],
    queue: Queue[Any],
    item: Any,
    block: bool = True,
    timeout: float | None = None,
) -> Any:
    if queue.maxsize > 0 and block and timeout is None and (scope := scope_to_carry()):
        return _unless_halted(scope, functools.partial(original, queue, item, True, _CHECK_SECONDS))
    return original(queue, item, block, timeout)


def _join(original: Callable[..., Any], queue: Queue[Any]) -> Any:
    def briefly() -> None:
        with queue.all_tasks_done:
            done = queue.all_tasks_done.wait_for(lambda: not queue.unfinished_tasks, _CHECK_SECONDS)
        if not done:
            raise Empty

    scope = scope_to_carry()
    return _unless_halted(scope, briefly) if scope else original(queue)


def _unless_halted(scope: Scope, attempt: Callable[[], Any]) -> Any:
    """Keep trying, until a wait or a budget stop has ended a thread that this may depend on."""
    while True:
        with suppress(Empty, Full):
            return attempt()
        if scope.nested.has_lost_thread:
            raise HaltedInThread


@functools.cache
def install() -> None:
    """Wrap the queues' methods, once."""
    for kind in Queue, PriorityQueue:
        wrap(kind, "_put", _put)
        wrap(kind, "_get", _get)
    wrap(Queue, "get", _take)
    wrap(Queue, "put", _offer)
    wrap(Queue, "join", _join)
