"""Joins an agent, workflow or tool that plain Python calls to the run around it."""

import asyncio
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any, TypeVar

from tenuto.budget.limits import Caps
from tenuto.checks import check_name
from tenuto.errors import TenutoError
from tenuto.journal.blobs import Blob
from tenuto.journal.nodes import Node
from tenuto.journal.runs import Snapshot
from tenuto.runtime import identity, shape
from tenuto.runtime.halts import Changed
from tenuto.runtime.host import Host
from tenuto.runtime.identity import Identity, Traits
from tenuto.runtime.run import Run
from tenuto.runtime.runnable import Runnable, prepare_all
from tenuto.runtime.scope import Scope
from tenuto.values import Saved, drained

T = TypeVar("T")

_MOST_SEGMENTS = 100
_RUNS_CODE = ("agent", "decision", "function", "tool", "tool_call", "turn")


def can_nest(scope: Scope) -> bool:
    return scope.node.kind in _RUNS_CODE and not scope.nested.is_closed


async def on_walk_loop(scope: Scope, work: Coroutine[Any, Any, T]) -> T:
    """Await `work` on the run's own event loop, from a thread that may have another."""
    if asyncio.get_running_loop() is scope.walk.loop:
        return await work
    if scope.nested.is_closed:  # That loop may be gone.
        work.close()
        scope.nested.check_open()
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, scope.walk.loop))


async def call_nested(
    scope: Scope,
    runnable: Runnable,
    input: Any,
    step: str | None = None,
    deps: Any = None,
    **inherited: Any,
) -> Node:
    """The completed node. Raises `NodeFailed` or a `Halt`.

    Args:
        step: Names the call, which is otherwise known by its `Identity`.
        deps: In the place of the scope's own.
        inherited: Further arguments for `Scope.enter_at`.
    """
    if scope.node.kind not in _RUNS_CODE:
        raise TenutoError(
            f"{runnable.name!r} was called while a prompt or list was being built, where its "
            "result cannot be saved. Call it in a step of its own."
        )
    if scope.path.count("/") > _MOST_SEGMENTS:
        raise TenutoError(f"Calls are nested more than {_MOST_SEGMENTS} deep.")
    if step is not None:
        check_name(step, "A step")
    if deps is not None and deps is not scope.deps:
        inherited |= {"deps": deps, "has_local_deps": True}
    return await on_walk_loop(scope, _call(scope, runnable, drained(input), step, inherited))


async def _call(
    scope: Scope, runnable: Runnable, input: Any, step: str | None, inherited: dict[str, Any]
) -> Node:
    nested, matcher = scope.nested, scope.nested.matcher
    call = None if step else _identify(scope, runnable, input, inherited)
    if call:
        nested.check_distinct(call)
    if nested.is_closed:
        nested.check_open()
    known = matcher.find(call) if call else matcher.by_step(step or "")
    accepted = None
    if not (known and scope.tree.get(known)):  # A saved call goes on beside one that waits.
        nested.check_open()
        accepted = input if isinstance(input, Saved) else runnable.accept(input)
    given = Blob.of(accepted, f"The input of {runnable.name!r}")

    async def find() -> str:
        return (
            await matcher.find_or_add(call, given, nested.check_halt)
            if call and not known
            else known or ""
        )

    async def enter(path: str) -> Node:
        saved = scope.tree.get(path)
        if saved:
            if saved.name != runnable.name:
                raise Changed(f"{path!r} was a call to {saved.name!r}, not {runnable.name!r}")
            shape.verify(runnable, scope.tree, saved)
        if not (saved and saved.is_settled):
            await prepare_all(runnable, scope.walk.model)
        notes = {"identity": call.saved} if call else {}
        await scope.enter_at(
            path, runnable, input, accepted=accepted, notes=notes, state=None, **inherited
        )
        return scope.tree.attempts(path)[-1]

    return await nested.run(find, enter)


def _identify(scope: Scope, runnable: Runnable, input: Any, inherited: dict[str, Any]) -> Identity:
    traits = scope.nested.traits
    deps = traits(inherited["deps"], identity.traits_of_deps) if "deps" in inherited else Traits()
    definition = traits(runnable, identity.traits_of)
    caps: Caps = inherited.get("caps", runnable.caps)
    if caps != runnable.caps:
        shared = sorted(budget.name or "" for budget in caps.shared)
        definition = identity.traits_of((definition, str([caps.usd, caps.calls, shared])))
    return identity.identify(runnable, input, deps, definition)


def nested_run(scope: Scope, host: Host, path: str) -> Run[Any]:
    walk = scope.walk
    return Run(walk.db, Snapshot(replace(walk.run, id=walk.run.root_id), walk.tree), host, path)
