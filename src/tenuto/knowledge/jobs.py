"""An add or a search as a node of the run around it, or as a run of its own."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from tenuto.execution.concurrency.threads import current_scope
from tenuto.execution.scope import Scope
from tenuto.nodes import kinds
from tenuto.pricing.limits import Budget
from tenuto.runs.definition import Definition
from tenuto.values import Codec

T = TypeVar("T")

# The number of calls follows from the documents and cannot run away, so only dollars are capped.
_ANY_NUMBER_OF_CALLS = Budget(calls=2**31 - 1)


class Job(Definition[T]):
    """Its input only describes the work, which keeps documents out of the journal."""

    kind = kinds.KNOWLEDGE

    def __init__(self, name: str, output: Codec[T], work: Callable[[Scope], Awaitable[T]]) -> None:
        budget = None if current_scope.get() else _ANY_NUMBER_OF_CALLS
        super().__init__(name, budget=budget)
        self.output_codec = output
        self._work = work

    async def execute(self, scope: Scope, input: Any) -> T:
        return await self._work(scope)
