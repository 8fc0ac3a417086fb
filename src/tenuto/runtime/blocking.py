"""Between blocking code and the event loop, in both directions."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar

from tenuto.errors import TenutoError

P = ParamSpec("P")
T = TypeVar("T")

walk_loop: contextvars.ContextVar[asyncio.AbstractEventLoop | None] = contextvars.ContextVar(
    "tenuto_loop", default=None
)
"""The loop of the walk that this code runs under."""


@functools.cache
def _threads() -> ThreadPoolExecutor:
    # A blocking tool may wait on a nested one, so a small pool could deadlock.
    return ThreadPoolExecutor(4096, "tenuto-tool")


@functools.cache
def _background_loop() -> asyncio.AbstractEventLoop:
    """One loop for every blocking call, which keeps connections open and works in notebooks."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="tenuto-loop", daemon=True).start()
    return loop


os.register_at_fork(after_in_child=_threads.cache_clear)
os.register_at_fork(after_in_child=_background_loop.cache_clear)


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


async def in_thread(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    call = functools.partial(contextvars.copy_context().run, function, *args, **kwargs)
    return await asyncio.get_running_loop().run_in_executor(_threads(), _without_stop, call)


def _without_stop(call: Callable[[], T]) -> T:
    try:
        return call()
    except StopIteration as error:  # A future cannot carry one, and would never finish.
        raise RuntimeError("The function raised StopIteration.") from error


async def call_either(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a user's function, async or not, without blocking the loop."""
    if is_async(function):
        return await function(*args, **kwargs)
    result = await in_thread(function, *args, **kwargs)
    return await result if inspect.isawaitable(result) else result


def block_on(coroutine: Coroutine[Any, Any, T]) -> T:
    loop = walk_loop.get() or _background_loop()
    if loop is running_loop():
        coroutine.close()
        raise TenutoError("A blocking call would stall this run. In async code, await the call.")
    done = threading.Event()

    async def tracked() -> T:
        try:
            return await coroutine
        finally:
            done.set()

    future = asyncio.run_coroutine_threadsafe(tracked(), loop)
    try:
        return future.result()
    except KeyboardInterrupt:
        future.cancel()
        with contextlib.suppress(KeyboardInterrupt):
            done.wait(10)  # The walk settles its holds first.
        raise


def twin(function: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    """The `_sync` form of a coroutine function."""

    @functools.wraps(function)
    def blocking(*args: P.args, **kwargs: P.kwargs) -> T:
        return block_on(function(*args, **kwargs))

    blocking.__name__ += "_sync"
    return blocking
