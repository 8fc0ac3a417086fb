"""`parallel` and `map`: branches that run side by side."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, repeat
from typing import Any

from pydantic import BaseModel

from tenuto.checks import check_count, check_label
from tenuto.errors import ConfigError, InputError
from tenuto.execution import branches, compatibility
from tenuto.execution.decisions import Decision
from tenuto.execution.halts import NodeFailed
from tenuto.execution.scope import Scope
from tenuto.nodes import Kind, Node, Tree, kinds
from tenuto.values import Codec, Saved, drained
from tenuto.workflows.fields import check_functions, typed_like
from tenuto.workflows.rendering import handed_on
from tenuto.workflows.state import State
from tenuto.workflows.step import Control, Step, named_steps

_ITEMS = "items:1"
_NOT_LISTS = (str, bytes, Mapping, BaseModel)


@dataclass(frozen=True)
class Failed:
    """Stands for the output of a failed branch, where failures are collected."""

    type: str
    error: str

    @classmethod
    def of(cls, node: Node) -> "Failed":
        assert node.error is not None
        return cls(node.error["type"], node.error["message"])


class FanOut(Control):
    def __init__(
        self, name: str, concurrency: int | None, collect_failures: bool, queue: str | None
    ) -> None:
        self.name = name
        self.concurrency = None if concurrency is None else check_count(concurrency, "concurrency")
        self.collect_failures = collect_failures
        self.queue = None if queue is None else check_label(queue, "A queue")

    @abstractmethod
    async def branches(self, scope: Scope) -> dict[str, Callable[..., Any]]:
        """How to run each branch, by its path segment."""

    def output_of(self, tree: Tree, child: Node) -> Any:
        return Failed.of(child) if child.status == "failed" else super().output_of(tree, child)

    async def _run_branches(self, scope: Scope) -> list[Any]:
        runs = [
            # A branch that has been queued stays with the workers, even if `queue=` is removed.
            partial(run, queue=part.queue if part else self.queue)
            for segment, run in (await self.branches(scope)).items()
            for part in [scope.walk.parts.get(f"{scope.path}/{segment}")]
        ]
        begun = len(scope.tree.declared_children(scope.node))
        results = await branches.run_all(
            scope, runs, limit=self.concurrency, collect=self.collect_failures, begun=begun
        )
        return [Failed.of(r.node) if isinstance(r, NodeFailed) else r for r in results]


class Parallel(FanOut):
    kind = kinds.PARALLEL

    def __init__(self, name: str, steps: Sequence[Step], **options: Any) -> None:
        super().__init__(name, **options)
        if not steps:
            raise ConfigError(f"The parallel step {name!r} needs at least one branch.")
        self.steps = named_steps(steps, repr(name))

    async def branches(self, scope: Scope) -> dict[str, Callable[..., Any]]:
        return {name: partial(step.run, scope) for name, step in self.steps.items()}

    async def execute(self, scope: Scope, input: Any) -> dict[str, Any]:
        return dict(zip(self.steps, await self._run_branches(scope), strict=True))

    def check_shape(self, tree: Tree, node: Node) -> None:
        compatibility.check_nothing_added(tree, node, self.steps)

    def restore(self, tree: Tree, node: Node) -> dict[str, Any]:
        return {
            name: self.output_of(tree, tree.attempts(f"{node.path}/{name}")[-1])
            for name in node.result
        }


class Map(FanOut):
    kind = Kind("map")
    local = ("item", "index")

    def __init__(
        self,
        name: str,
        body: Step,
        over: Callable[[State], Iterable[Any]] | None,
        max_items: int,
        **options: Any,
    ) -> None:
        super().__init__(name, **options)
        check_functions(name, over=over)
        self.body = body
        self.over = over
        self.max_items = check_count(max_items, "max_items")
        self.steps = {body.name: body}

    async def branches(self, scope: Scope) -> dict[str, Callable[..., Any]]:
        return {
            f"item:{index}": partial(
                self.body.run, scope, f"item:{index}", item, item=item, index=index
            )
            for index, item in enumerate(await self._items(scope))
        }

    async def execute(self, scope: Scope, input: Any) -> list[Any]:
        return await self._run_branches(scope)

    def restore(self, tree: Tree, node: Node) -> list[Any]:
        items = tree.declared_children(node)
        items.sort(key=lambda item: int(item.segment.partition(":")[2]))
        return [self.output_of(tree, item) for item in items]

    async def _items(self, scope: Scope) -> list[Any]:
        """The saved list decides. Today's only supplies the types."""
        known = scope.tree.child(scope.node, _ITEMS)
        try:
            fresh = await self._list(scope)
        except Exception:
            if not (known and known.status == "completed"):
                raise
            fresh = []  # What the list was read from may be gone by now.

        codec = Codec.around(fresh)

        async def fix(_: Scope) -> Saved:
            if len(fresh) > self.max_items:
                raise InputError(
                    f"The map {self.name!r} has more than max_items={self.max_items} items."
                )
            return codec.store(fresh, f"The list of {self.name!r}")

        items: list[Any] = await scope.enter(_ITEMS, Decision("items", fix, codec))
        if known and known.output and not known.output.exact:
            samples = chain(fresh, repeat(fresh[-1])) if fresh else repeat(None)
            return list(map(typed_like, items, samples))
        return items

    async def _list(self, scope: Scope) -> list[Any]:
        listed = await scope.call(self.over, scope.state) if self.over else scope.state.previous
        if not isinstance(listed, Iterable):
            listed = handed_on(listed)
        if isinstance(listed, _NOT_LISTS) or not isinstance(listed, Iterable):
            raise InputError(
                f"The map {self.name!r} needs a list, not {type(listed).__name__}. "
                "Pick one with over=, as in over=lambda state: state.previous.tasks."
            )
        items: list[Any] = drained(list(islice(listed, self.max_items + 1)))
        return items
