"""Joins an agent, workflow or tool that plain Python calls to the run around it."""

import asyncio
from dataclasses import replace
from typing import Any

from tenuto.checks import check_name
from tenuto.errors import TenutoError
from tenuto.journal.blobs import Blob, digest
from tenuto.journal.nodes import Node
from tenuto.journal.runs import Snapshot
from tenuto.runtime import shape
from tenuto.runtime.halts import Changed
from tenuto.runtime.host import Host
from tenuto.runtime.run import Run
from tenuto.runtime.runnable import Runnable, prepare_all
from tenuto.runtime.scope import Scope
from tenuto.values import Saved, drained

_MOST_SEGMENTS = 100
_RUNS_CODE = ("agent", "decision", "function", "tool", "tool_call", "turn")


async def call_nested(
    scope: Scope, runnable: Runnable, input: Any, *, step: str | None = None, **inherited: Any
) -> Node:
    """The completed node. Raises `NodeFailed` or a `Halt`."""
    if asyncio.get_running_loop() is not scope.walk.loop:  # `asyncio.run` in a blocking tool.
        call = call_nested(scope, runnable, input, step=step, **inherited)
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call, scope.walk.loop))
    if scope.node.kind not in _RUNS_CODE:
        raise TenutoError(
            f"{runnable.name!r} was called while a prompt or list was being built, where its "
            "result cannot be saved. Call it in a step of its own."
        )
    if scope.path.count("/") > _MOST_SEGMENTS:
        raise TenutoError(f"Calls are nested more than {_MOST_SEGMENTS} deep.")
    if step is not None:
        check_name(step, "A step")
    input = input if isinstance(input, Saved) else drained(input)
    given = Blob.of(input if isinstance(input, Saved) else runnable.accept(input), "The input")

    async def enter(path: str) -> Node:
        saved = scope.tree.get(path)
        if saved:
            if saved.name != runnable.name:
                raise Changed(f"{path!r} was a call to {saved.name!r}, not {runnable.name!r}")
            shape.verify(runnable, scope.tree, saved)
        if not (saved and saved.is_settled):
            await prepare_all(runnable, scope.walk.model)
        await scope.enter_at(path, runnable, input, state=None, **inherited)
        return scope.tree.attempts(path)[-1]

    return await scope.nested.run(runnable.name, given.hash, step, enter)


def nested_run(scope: Scope, host: Host, path: str) -> Run[Any]:
    walk = scope.walk
    return Run(walk.db, Snapshot(replace(walk.run, id=walk.run.root_id), walk.tree), host, path)


def detached_id(scope: Scope, runnable: Runnable, input: Blob) -> str:
    """The same id on every replay, so that a detached run is begun once."""
    call = f"{scope.node.run_id}\n{scope.path}\n{runnable.name}\n{input.hash}"
    scope.nested.detached[call] += 1
    return digest(f"{call}\n{scope.nested.detached[call]}")[:20]
