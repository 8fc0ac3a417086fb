"""Calling a tool or a step's function, and converting its result where it was made."""

import inspect
from collections.abc import AsyncIterable, Callable
from dataclasses import dataclass
from typing import Any

from tenuto.execution.concurrency.blocking import is_async
from tenuto.execution.scope import Scope
from tenuto.values import Saved, imports
from tenuto.values.plain import is_generator, listed


@dataclass(frozen=True)
class Returned:
    """What a function returned, with its saved form or else the reason that it has none."""

    value: Any
    outcome: Saved | Exception

    def saved(self) -> Saved:
        if isinstance(self.outcome, Exception):
            raise self.outcome
        return self.outcome


async def result_of(
    scope: Scope,
    function: Callable[..., Any],
    save: Callable[[Any], Saved],
    /,
    *args: Any,
    **kwargs: Any,
) -> Returned:
    """Raises what the function raises. A generator's work counts as the function's own."""

    def finish(value: Any) -> Returned:
        value = listed(value) if is_generator(value) else value
        try:
            return Returned(value, save(value))
        except Exception as error:
            return Returned(value, error)

    def blocking() -> Any:
        """A cursor or a lazy query can be read only in the thread that made it."""
        value = function(*args, **kwargs)
        return value if inspect.isawaitable(value) or _is_only_async(value) else finish(value)

    async def awaiting() -> Any:
        return await function(*args, **kwargs)

    code = awaiting if is_async(function) else blocking
    scope.nested.code = function
    scope.nested.can_restart = not any(map(is_generator, (*args, *kwargs.values())))
    with imports.watching(function):
        try:
            result = await scope.call(code)
        except Exception as error:
            if not await scope.nested.restart(error):
                raise
            result = await scope.call(code)
        if isinstance(result, Returned):
            return result
        if isinstance(result, AsyncIterable):
            result = await scope.call(_collect, result)
        returned: Returned = (
            await scope.call(finish, result) if is_generator(result) else finish(result)
        )
    return returned


def _is_only_async(value: Any) -> bool:
    return isinstance(value, AsyncIterable) and not hasattr(type(value), "__iter__")


async def _collect(items: AsyncIterable[Any]) -> list[Any]:
    return [item async for item in items]
