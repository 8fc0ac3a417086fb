"""Choices made by users' code, saved so that a replay takes the same path."""

from collections.abc import Awaitable, Callable
from typing import Any

from tenuto.execution.runnable import Runnable
from tenuto.execution.scope import Scope
from tenuto.nodes import kinds
from tenuto.values import Codec


class Decision(Runnable):
    kind = kinds.DECISION

    def __init__(
        self,
        name: str,
        decide: Callable[[Scope], Awaitable[Any]],
        codec: Codec[Any] = Runnable.output_codec,
    ) -> None:
        self.output_codec = codec
        self.name = name
        self._decide = decide

    async def execute(self, scope: Scope, input: Any) -> Any:
        return await self._decide(scope)


async def decide(scope: Scope, segment: str, choose: Callable[[Scope], Awaitable[Any]]) -> Any:
    """The choice as JSON data, made the first time and read from the journal after that."""
    return await scope.enter(segment, Decision(segment.partition(":")[0], choose))


async def holds(scope: Scope, segment: str, predicate: Callable[..., Any], *args: Any) -> bool:
    async def choose(inner: Scope) -> bool:
        return bool(await inner.call(predicate, *args))

    return bool(await decide(scope, segment, choose))
