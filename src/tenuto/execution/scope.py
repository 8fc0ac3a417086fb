"""To execute a node: return its saved result if it has one, else do the work and save that."""

from __future__ import annotations

import asyncio
import inspect
import time
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

from tenuto.events import Event, StepFinished, StepStarted
from tenuto.execution import compatibility, failures, tracing
from tenuto.execution.concurrency import threads
from tenuto.execution.concurrency.blocking import blocked_call, is_async, start_thread, to_the_end
from tenuto.execution.concurrency.threads import current_scope
from tenuto.execution.halts import Aborted, Halt, NodeFailed, OverBudget, Stopped
from tenuto.execution.host import Listener
from tenuto.execution.nested.calls import NestedCalls
from tenuto.execution.runnable import Runnable
from tenuto.execution.walk import Walk
from tenuto.journal.ledger import accounts
from tenuto.nodes import Blob, Detail, Kind, Node, Tree, kinds, paths
from tenuto.pricing.limits import Caps
from tenuto.values import Saved

__all__ = ["Scope", "current_scope"]


@dataclass(eq=False)
class Scope:
    """A node that is being executed, and what it inherits from those above it."""

    walk: Walk
    node: Node
    accounts: tuple[str, ...]
    """The budgets above it, outermost first."""
    depth: int = 0
    """How many agents it is inside."""
    deps: Any = None
    state: Any = None
    """The state of the workflow that it is a step of."""
    listeners: tuple[Listener, ...] = ()
    is_muted: bool = False
    """Model text is not streamed, because middleware above has yet to pass it."""
    is_new: bool = False
    """Whether this walk began the attempt."""
    has_local_deps: bool = False
    """Its deps were passed to a nested call, so no other process can build them."""
    runs_user_code: bool = field(default=False, init=False)
    causes: list[str] = field(default_factory=list, init=False)
    """Should it fail, the children that `retry` is to try afresh."""
    ending: list[Event] = field(default_factory=list, init=False)
    """Events that are saved together with its result."""
    nested: NestedCalls = field(init=False)
    is_acting: bool = field(default=False, init=False)
    """Whether it was this walk, and not one that crashed, that set `node.acting`."""
    has_acted: bool = field(default=False, init=False)
    """Its side effect is over, so a failure from here on is no reason to repeat that."""

    def __post_init__(self) -> None:
        self.nested = NestedCalls(self.walk, self.node)

    @property
    def path(self) -> str:
        return self.node.path

    @property
    def tree(self) -> Tree:
        return self.walk.tree

    @property
    def is_watched(self) -> bool:
        return bool(self.listeners) or self.walk.is_followed

    @property
    def is_reported(self) -> bool:
        """Whether anyone is told of its results, which must then be saved first."""
        return self.is_watched or self.walk.run.options.get("has_hooks", False)

    async def enter(
        self, segment: str, runnable: Runnable, input: Any = None, **inherited: Any
    ) -> Any:
        """The child's output. Raises `NodeFailed` or a `Halt`."""
        return await self.enter_at(paths.join(self.path, segment), runnable, input, **inherited)

    async def enter_at(
        self,
        path: str,
        runnable: Runnable,
        input: Any,
        *,
        name: str | None = None,
        caps: Caps | None = None,
        accepted: Saved | None = None,
        notes: Detail | None = None,
        **inherited: Any,
    ) -> Any:
        """`enter`, at any path.

        Args:
            name, caps: In the place of the runnable's own.
            accepted: What `runnable.accept` has already made of the input.
            notes: For the node's detail.
            inherited: The fields in which the child's scope differs from this one.
        """
        saved = self.tree.get(path)
        if saved and saved.is_settled:
            if saved.status == "failed":
                raise NodeFailed(saved)
            return compatibility.restore(runnable, self.tree, saved)
        node = self.open(path, runnable, accepted or input, name or runnable.name)
        if notes:
            node.detail.update(notes)
        is_new = node is not saved or node.status == "queued"
        child = replace(self, node=node, is_new=is_new, **inherited)
        with tracing.span(self.walk.run, self.tree, node):
            return await child._run(runnable, input, caps or runnable.caps)

    def open(self, path: str, runnable: Runnable, input: Any, name: str) -> Node:
        """The attempt to work on at this path: the unfinished one, or else a new one."""
        saved = self.tree.get(path)
        if saved and not saved.reopened:
            compatibility.check_kind(runnable, saved)
            return saved
        # What its children have done belongs to the saved input. An unanswered call did nothing.
        children = self.tree.children(path)
        if saved and any(c.kind != kinds.MODEL or c.status == "completed" for c in children):
            given = saved.input
        else:
            accepted = input if isinstance(input, Saved) else runnable.accept(input)
            given = Blob.of(accepted, f"The input of {name!r}")
        node = self.new_node(path, runnable.kind, name)
        node.input = given
        if saved and saved.status == "failed":  # What it did, or may have done, stays done.
            node.output, node.acting, node.detail = saved.output, saved.acting, copy(saved.detail)
        self.tree.add(node)
        return node

    def new_node(self, path: str, kind: Kind, name: str) -> Node:
        last, run = self.tree.get(path), self.walk.run
        position = last.position if last else self.tree.next_position(paths.parent_of(path))
        return Node(
            run.root_id, path, last.attempt + 1 if last else 1, run.id, position, kind, name
        )

    def emit(self, event: Event) -> None:
        self.walk.record(event)
        self.publish(event)

    def publish(self, *events: Event) -> None:
        for event in events:
            for listener in self.listeners:
                listener(event)

    async def act(self) -> None:
        """Save that a side effect is about to begin."""
        self.node.acting = self.is_acting = True
        self.walk.stage(self.node)
        try:
            await self.walk.start()
        except Stopped:
            self.node.acting = self.is_acting = False
            raise

    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call the user's code. If it swallows a nested call's halt, that is raised here."""
        await self.walk.save_results()
        self.runs_user_code = True
        try:
            if is_async(function):
                async with self.walk.host.abortable():
                    result = await function(*args, **kwargs)
            else:
                result = await to_the_end(start_thread(function, *args, **kwargs))
                result = await result if inspect.isawaitable(result) else result
        except (SystemExit, asyncio.CancelledError) as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise RuntimeError(f"The function raised {error!r}.") from error
        if self.nested.halt:
            raise self.nested.halt
        return result

    async def _run(self, runnable: Runnable, input: Any, caps: Caps) -> Any:
        node, above = self.node, self.accounts
        node.status = "running"
        self.walk.stage(node)
        token, caller = current_scope.set(self), blocked_call.set(None)
        try:
            await self._begin(runnable, caps)
            return await self._complete(runnable, await self._execute(runnable, input))
        except Halt as halt:
            if isinstance(halt, OverBudget) and halt.error["account"] not in above:
                raise await self._fail(halt) from None  # The budget is this node's own.
            await self._suspend(halt)
            raise
        except Exception as error:
            raise await self._fail(error) from error
        finally:
            current_scope.reset(token)
            blocked_call.reset(caller)

    async def _begin(self, runnable: Runnable, caps: Caps) -> None:
        node, host = self.node, self.walk.host
        if host.stop_before and host.stop_before(node):
            host.drain()
            raise Stopped
        if self.is_new and node.kind not in kinds.UNANNOUNCED and node.path:
            self.emit(StepStarted(path=node.path, name=node.name, kind=node.kind))
        if caps.has_own or caps.shared:
            own = accounts.node_key(node.run_id, node.path)
            keys = await self.walk.db.retry_forever(accounts.declare, own, node.run_id, caps)
            self.accounts = tuple(dict.fromkeys([*self.accounts, *keys]))
        if self.deps is None and runnable.make_deps:
            self.deps = await runnable.build_deps(self)

    async def _execute(self, runnable: Runnable, input: Any) -> Any:
        try:
            value = await runnable.execute(self, input)
        except BaseException as error:
            await self._drain(error)
            raise
        await self._drain(None)
        return value

    async def _drain(self, error: BaseException | None) -> None:
        """Nested calls run to their end, and their halt outranks whatever the code made of it."""
        halt = await self.nested.close()
        if halt and not isinstance(error, Aborted):
            raise halt
        if error is None:
            self.nested.check_awaited()
        else:
            self.causes += self.nested.blamed_for(error)

    async def _complete(self, runnable: Runnable, value: Any) -> Any:
        node = self.node
        saved = value if isinstance(value, Saved) else runnable.output_codec.dump(value)
        node.output = Blob.of(saved, f"The output of {node.name!r}")
        output = runnable.restore(self.tree, node)  # A first run sees what a replay will.
        node.status = "completed"
        threads.release(self)
        for wait in self.walk.waits:
            if wait.status == "waiting" and paths.is_under(wait.path, node.path):
                wait.status = "withdrawn"
                self.walk.stage(wait)
        await self._end(None)
        return output

    async def _fail(self, error: BaseException) -> NodeFailed:
        failure = failures.describe(error, self.path)
        if isinstance(error, NodeFailed):
            self.causes.append(error.node.path)
        failure["causes"] = list(dict.fromkeys(self.causes))
        self.node.status, self.node.error = "failed", failure
        if self.has_acted:
            self.node.detail.unsaved = failure["message"]
        await self._end(failure["message"])
        return NodeFailed(self.node)

    async def _end(self, error: str | None) -> None:
        node = self.node
        node.ended_at = time.time()
        if paths.is_nested(node.path) and not node.detail.order:
            self.walk.finished_calls += 1
            node.detail.order = self.walk.finished_calls
        node.acting = node.acting and not self.is_acting and error is not None
        if node.kind not in kinds.UNANNOUNCED and node.path:
            self.ending.append(
                StepFinished(path=node.path, name=node.name, kind=node.kind, error=error)
            )
        self.walk.stage(node)
        for event in self.ending:
            self.walk.record(event)
        if node.kind == kinds.TOOL_CALL and not self.is_reported:
            self.walk.save_soon()
        elif node.path != self.walk.run.path:  # The top node is saved as the run is released.
            await self.walk.save()
        self.publish(*self.ending)

    async def _suspend(self, halt: Halt) -> None:
        node = self.node
        if node.status != "running":
            return
        node.status = "suspended"
        self.walk.stage(node)
        if self.is_acting and not isinstance(halt, Stopped):  # Or its outcome is in doubt.
            node.acting = False
            await self.walk.save()
