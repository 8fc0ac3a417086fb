"""Separate runs that are begun inside another, each once however often that one replays."""

import secrets
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from itertools import count
from typing import Any

from tenuto.errors import InputError
from tenuto.execution import failures
from tenuto.execution.concurrency.processes import Parent, parent_process_run
from tenuto.execution.concurrency.threads import current_scope
from tenuto.execution.decisions import Decision
from tenuto.execution.halts import NodeFailed
from tenuto.execution.host import Host
from tenuto.execution.nested import identity
from tenuto.execution.nested.nesting import call_nested, can_nest, on_walk_loop
from tenuto.execution.scope import Scope
from tenuto.journal.database import Database
from tenuto.journal.runs import creation
from tenuto.journal.runs.records import RunRecord
from tenuto.nodes import Blob, digest
from tenuto.pricing.limits import Caps
from tenuto.runs.launch import Launch
from tenuto.values import Saved, as_text, traits
from tenuto.values.inputs import split

FirstRow = Callable[[Saved, Parent, str], Awaitable[tuple[RunRecord, Blob, Caps]]]
"""Makes the run's row from this input, parent and default id."""

_DISTINCTIVE = ("id", "metadata", "conversation", "key", "group")


class _Beginning(Decision):
    """The node that records a detached run. Its output is that run's id."""

    allows_clock = True

    def __init__(
        self, db: Database, parent: Parent, host: Host, launch: Launch, first_row: FirstRow
    ) -> None:
        super().__init__(host.definition.name, self._begin)
        self._db, self._parent, self._host, self._launch = db, parent, host, launch
        self._first_row = first_row

    def compared_input(self, input: Any) -> tuple[Any, list[Any]]:
        data, hidden = self._host.definition.compared_input(input)
        options = {name: self._launch.options.get(name) for name in _DISTINCTIVE}
        metadata = dict(self._launch.options.get("metadata") or {})
        options["metadata"] = {k: v for k, v in metadata.items() if not traits.is_transient(str(k))}
        model = getattr(self._host.model, "name", self._host.model)
        others = [super().compared_input(options)[0], self._launch.after, model]
        return ["detached", data, *others], [*hidden, self._host.model]

    def accept(self, input: Any) -> Saved:
        if isinstance(input, Saved) or (input is None and self._launch.options.get("id")):
            return input or Saved(None)
        return self._host.definition.accept(input)

    async def without_a_node(self, input: Any) -> str:
        """In a child process or a prompt's function. The run's own row says which call it is."""
        host, parent, step = self._host, self._parent, self._launch.options.get("step")
        deps = traits.Traits() if host.deps is None else traits.of_deps(host.deps)
        call = identity.identify(self, input, deps, identity.traits_of(host.definition))
        shown, hidden = split(self.compared_input(input)[0])
        parties = [each.tagged for each in hidden if each.names_a_party]
        timeless = traits.CLOCK.sub("", as_text([shown, parties]))
        alike = step or [timeless, traits.of_caller(host.deps)]
        prefix = digest(as_text([parent.run_id, parent.path, self.name, alike]))[:16]
        record, given, caps = await self._first_row(self.accept(input), parent, prefix)
        if self._launch.options.get("id"):
            return (
                await self._db.retry_forever(creation.create, record, given, caps, input is None)
            ).id

        def differences(run: RunRecord) -> list[str]:
            return traits.differing(run.options["identity"], call.digests)

        def is_excused(run: RunRecord, name: str) -> bool:
            if name == identity.DEFINITION:
                return identity.is_in_a_variable(host.definition)
            return traits.is_loose(name, run.options["identity"], call.digests)

        def choose(saved: list[RunRecord]) -> RunRecord | None:
            near = [r for r in saved if step or all(is_excused(r, n) for n in differences(r))]
            return min(near, key=lambda run: len(differences(run)), default=None)

        asked_by = [parent.walk, secrets.token_hex(4)]
        record = replace(
            record, options={**record.options, "identity": call.digests, "asked_by": asked_by}
        )
        return (
            await self._db.retry_forever(creation.create_or_find, record, given, caps, choose)
        ).id

    async def _begin(self, scope: Scope) -> str:
        node, input = scope.node, scope.node.saved_input
        if not node.detail.run:
            taken = {other.detail.run for other in scope.tree.children(self._parent.path)}
            node.detail.run = _free_id(self._parent, self.name, input, taken)
        scope.walk.stage(node)
        await scope.walk.start()
        row = await self._first_row(input, self._parent, node.detail.run)
        return (await self._db.retry_forever(creation.create, *row, input.data is None)).id


async def begin(
    db: Database, host: Host, launch: Launch, input: Any, first_row: FirstRow
) -> str | None:
    """The id of the detached run, now saved. None if this code is not inside any run."""
    scope = current_scope.get()
    if (parent := Parent.of(scope) if scope else parent_process_run()) is None:
        return None
    beginning = _Beginning(db, parent, host, launch, first_row)
    if not (scope and can_nest(scope)):
        return await beginning.without_a_node(input)
    try:
        step = launch.options.get("step")
        node = await call_nested(scope, beginning, input, step, host.deps, host.definition)
    except NodeFailed as failed:
        raise failures.origin(failed) or InputError(str(failed)) from failed
    return str(node.result)


async def record_return(run_id: str) -> None:
    """Give a detached run's return its place among the nested calls, for `as_completed`."""

    async def record(scope: Scope) -> None:
        if can_nest(scope) and not scope.nested.halt:
            returns = scope.nested.replay.returns
            returns[run_id] += 1
            step = f"returned-{digest(run_id)[:12]}-{returns[run_id]}"
            await call_nested(scope, Decision("returned", nothing), run_id, step)

    async def nothing(_: Scope) -> None:
        return None

    if scope := current_scope.get():
        await on_walk_loop(scope, record(scope))


def _free_id(parent: Parent, name: str, input: Saved, taken: set[str | None]) -> str:
    call = f"{parent.run_id}\n{parent.path}\n{name}\n{Blob.of(input.data).hash}"
    ids: Iterator[str] = (digest(f"{call}\n{number}")[:20] for number in count(1))
    return next(id for id in ids if id not in taken)
