"""Separate runs that are begun inside another, each once however often that one replays."""

from collections.abc import Awaitable, Callable, Iterator
from itertools import count
from typing import Any

from tenuto.errors import InputError
from tenuto.journal.blobs import Blob, digest
from tenuto.runtime import failures
from tenuto.runtime.decisions import Decision
from tenuto.runtime.halts import NodeFailed
from tenuto.runtime.host import Host
from tenuto.runtime.launch import Launch
from tenuto.runtime.nesting import call_nested, can_nest, on_walk_loop
from tenuto.runtime.processes import Parent, parent_process_run
from tenuto.runtime.scope import Scope, current_scope
from tenuto.values import Saved

Create = Callable[[Saved, Parent, str], Awaitable[str]]
"""Saves the run with this input, parent and default id, and returns the id that it has."""

_DISTINCTIVE = ("id", "metadata", "conversation", "key", "group")


class _Beginning(Decision):
    """The node that records a detached run. Its output is that run's id."""

    allows_clock = True

    def __init__(self, parent: Parent, host: Host, launch: Launch, create: Create) -> None:
        super().__init__(host.definition.name, self._begin)
        self._parent, self._host, self._launch, self._create = parent, host, launch, create

    def compared_input(self, input: Any) -> tuple[Any, list[Any]]:
        data, hidden = self._host.definition.compared_input(input)
        options = {name: self._launch.options.get(name) for name in _DISTINCTIVE}
        return ["detached", data, super().compared_input(options)[0], self._launch.after], hidden

    def traits(self) -> tuple[Any, ...]:
        return self._host.definition, self._host.model

    def accept(self, input: Any) -> Saved:
        return _accepted(self._host, self._launch, input)

    async def _begin(self, scope: Scope) -> str:
        node, input = scope.node, scope.node.saved_input
        if not node.noted("run"):
            taken = {other.noted("run") for other in scope.tree.children(self._parent.path)}
            node.note(run=_free_id(self._parent, self.name, input, taken))
        scope.walk.stage(node)
        await scope.walk.start()
        return await self._create(input, self._parent, node.noted("run"))


async def begin(host: Host, launch: Launch, input: Any, create: Create) -> str | None:
    """The id of the detached run, now saved. None if this code is not inside any run."""
    scope = current_scope.get()
    if (parent := Parent.of(scope) if scope else parent_process_run()) is None:
        return None
    if not (scope and can_nest(scope)):
        saved = _accepted(host, launch, input)
        return await create(saved, parent, _free_id(parent, host.definition.name, saved, set()))
    beginning = _Beginning(parent, host, launch, create)
    try:
        node = await call_nested(scope, beginning, input, launch.options.get("step"), host.deps)
    except NodeFailed as failed:
        raise failures.origin(failed) or InputError(str(failed)) from failed
    return str(node.result)


async def record_return(run_id: str) -> None:
    """Give a detached run's return its place among the nested calls, for `as_completed`."""

    async def record(scope: Scope) -> None:
        if can_nest(scope) and not scope.nested.halt:
            scope.nested.counts[run_id] += 1
            step = f"returned-{digest(run_id)[:12]}-{scope.nested.counts[run_id]}"
            await call_nested(scope, Decision("returned", nothing), run_id, step)

    async def nothing(_: Scope) -> None:
        return None

    if scope := current_scope.get():
        await on_walk_loop(scope, record(scope))


def _accepted(host: Host, launch: Launch, input: Any) -> Saved:
    if isinstance(input, Saved) or (input is None and launch.options.get("id")):
        return input or Saved(None)
    return host.definition.accept(input)


def _free_id(parent: Parent, name: str, input: Saved, taken: set[str]) -> str:
    call = f"{parent.run_id}\n{parent.path}{parent.child}\n{name}\n{Blob.of(input.data).hash}"
    ids: Iterator[str] = (digest(f"{call}\n{number}")[:20] for number in count(1))
    run_id = next(id for id in ids if id not in taken and not parent.counts[f"id {id}"])
    parent.counts[f"id {run_id}"] = 1
    return run_id
