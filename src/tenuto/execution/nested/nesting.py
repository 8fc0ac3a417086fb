"""Joins an agent, workflow or tool that plain Python calls to the run around it."""

import asyncio
from collections.abc import Coroutine, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar

from pydantic_core import from_json, to_json

from tenuto.checks import check_name
from tenuto.errors import TenutoError
from tenuto.execution import compatibility
from tenuto.execution.halts import Changed
from tenuto.execution.host import Host
from tenuto.execution.nested import identity
from tenuto.execution.nested.identity import Identity
from tenuto.execution.runnable import Runnable, prepare_all
from tenuto.execution.scope import Scope
from tenuto.journal.runs.records import Snapshot
from tenuto.nodes import Blob, Detail, Node, kinds
from tenuto.pricing.limits import Caps
from tenuto.runs.run import Run
from tenuto.values import Saved, drained, in_order, traits
from tenuto.values.traits import Traits

T = TypeVar("T")

_MOST_SEGMENTS = 100


def can_nest(scope: Scope) -> bool:
    return scope.node.kind in kinds.RUNS_USER_CODE and not scope.nested.is_closed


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
    definition: Runnable | None = None,
    **inherited: Any,
) -> Node:
    """The completed node. Raises `NodeFailed` or a `Halt`.

    Args:
        step: Names the call, which is otherwise known by its `Identity`.
        deps: In the place of the scope's own.
        definition: What the caller named, if `runnable` only stands for that.
        inherited: Further arguments for `Scope.enter_at`.
    """
    if scope.node.kind not in kinds.RUNS_USER_CODE:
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
    work = _call(scope, runnable, definition or runnable, drained(input), step, inherited)
    return await on_walk_loop(scope, work)


async def _call(
    scope: Scope,
    runnable: Runnable,
    definition: Runnable,
    input: Any,
    step: str | None,
    inherited: dict[str, Any],
) -> Node:
    nested, matcher = scope.nested, scope.nested.replay.matcher
    is_alone = nested.is_alone()
    call = None if step else _identify(scope, runnable, definition, input, inherited)
    if call:
        nested.check_distinct(call)
    if nested.is_closed:
        nested.check_open()
    known = matcher.find(call) if call else matcher.by_step(step or "")
    if not known and matcher.has_plain_calls:
        known = matcher.by_plain_input(runnable.name, _plain_hash(runnable.unwrap(input)))
    accepted = None
    if not (known and scope.tree.get(known)):  # A saved call goes on beside one that waits.
        nested.check_open()
        accepted = input if isinstance(input, Saved) else runnable.accept(input)
    given = Blob.of(accepted, f"The input of {runnable.name!r}")
    if not known and matcher.has_plain_calls:
        known = matcher.by_plain_input(runnable.name, Blob.of(given.value).hash)

    async def find() -> str:
        if known or not call:
            return known or ""
        was_edited = cache(lambda: nested.replay.was_edited(definition))
        return await matcher.find_or_add(
            call, is_alone=is_alone, was_edited=was_edited, check=nested.check_halt
        )

    async def enter(path: str, pause: float | None) -> Node:
        saved = scope.tree.get(path)
        if saved:
            if saved.name != runnable.name:
                raise Changed(f"{path!r} was a call to {saved.name!r}, not {runnable.name!r}")
            compatibility.verify(runnable, scope.tree, saved)
        if not (saved and saved.is_settled):
            await prepare_all(runnable, scope.walk.model)
        notes = Detail()
        if call:
            notes.identity = call.digests
        if pause and not saved:
            notes.pause = pause
        try:
            await scope.enter_at(
                path, runnable, input, accepted=accepted, notes=notes, state=None, **inherited
            )
        finally:
            if call and "deps" in inherited:
                now = traits.of_deps(inherited["deps"]).digests
                nested.replay.note_changing(traits.differing(call.digests, now))
        return scope.tree.attempts(path)[-1]

    return await nested.run(find, enter)


def _identify(
    scope: Scope, runnable: Runnable, definition: Runnable, input: Any, inherited: dict[str, Any]
) -> Identity:
    own = Traits({"own deps": str("deps" in inherited)})
    deps = traits.of_deps(inherited["deps"]) if "deps" in inherited else Traits()
    caps: Caps = inherited.get("caps", runnable.caps)
    if caps.has_own or caps.shared:
        shared = sorted(budget.name or "" for budget in caps.shared)
        own.digests["shared budgets"] = traits.digests_of(str(shared))
        own.digests["budget"] = traits.loosened(f"{caps.usd},{caps.calls}")
    return identity.identify(runnable, input, own, deps, scope.nested.replay.traits_of(definition))


def _plain_hash(input: Any) -> str:
    """Calls with no identity were saved with the `str()` of whatever JSON has no form for."""

    def unknown(value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict(value)
        return value.tolist() if hasattr(value, "tolist") else str(value)

    with suppress(ValueError):
        text = to_json(input, bytes_mode="base64", inf_nan_mode="strings", fallback=unknown)
        return Blob.of(in_order(from_json(text), input)).hash
    return ""


def nested_run(scope: Scope, host: Host, path: str) -> Run[Any]:
    walk = scope.walk
    return Run(walk.db, Snapshot(replace(walk.run, id=walk.run.root_id), walk.tree), host, path)
