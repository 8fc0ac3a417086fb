"""Takes a run as far as it can go: walks it when that is this process's job, else follows it."""

import asyncio
import contextvars
import time
from collections.abc import Coroutine, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from tenuto.errors import DatabaseError, DefinitionChanged
from tenuto.events import Event, RunEnded, RunResumed, RunStarted
from tenuto.execution import compatibility, failures
from tenuto.execution.concurrency import processes, queues, threads
from tenuto.execution.concurrency.blocking import blocked_call, walk_loop, winding_down
from tenuto.execution.concurrency.threads import current_scope
from tenuto.execution.halts import Changed, NodeFailed, OverBudget, Stopped, Waiting
from tenuto.execution.hooks import HookDispatcher
from tenuto.execution.host import Host
from tenuto.execution.lease import abandon, lease_of, may_judge_others
from tenuto.execution.nested import identity
from tenuto.execution.runnable import prepare_all
from tenuto.execution.scope import Scope
from tenuto.execution.walk import Walk
from tenuto.journal.database import Database
from tenuto.journal.runs import blobs, creation, feed, lifecycle, records, waits
from tenuto.journal.runs.lifecycle import Outcome
from tenuto.journal.runs.records import RunRecord, Snapshot
from tenuto.nodes import Blob, Failure, Node, Tree
from tenuto.values.traits import differing

T = TypeVar("T")

LOOK_AGAIN_SECONDS = 5
"""How long a run that one process's code does not match is left before a worker tries."""
_WIND_DOWN_SECONDS = 5


async def hosted(
    host: Host, work: Coroutine[Any, Any, T], context: contextvars.Context | None = None
) -> T:
    """Run `work` in a task that is never cancelled. Cancelling the caller aborts it in order."""
    context = contextvars.copy_context() if context is None else context
    context.run(current_scope.set, None)
    context.run(blocked_call.set, None)
    context.run(walk_loop.set, asyncio.get_running_loop())
    task = asyncio.create_task(work, context=context)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        host.abort()
        winding_down.add(task)
        task.add_done_callback(_forget)
        await asyncio.wait([task], timeout=_WIND_DOWN_SECONDS)
        raise


def _forget(task: asyncio.Task[Any]) -> None:
    winding_down.discard(task)
    if not task.cancelled():
        task.exception()


def poll_intervals() -> Iterator[float]:
    pause = 0.02
    while True:
        yield pause
        pause = min(pause * 1.5, 0.5)


async def drive(db: Database, run: RunRecord, host: Host, input: Blob | None = None) -> Snapshot:
    """Return once the run has ended or waits for an answer, or the host is stopping."""
    relayed = 0
    async with lease_of(db).held():
        for pause in poll_intervals():
            if run.queue and host.listeners:
                relayed = await _relay(db, run, host, relayed)
            if run.queue is None and run.ticket != host.ticket:
                run = await claim(db, run, host)
            if run.ticket == host.ticket:
                snapshot = await walk(db, run, host, input)
                run, input = snapshot.record, None
                if run.is_finished or run.status == "waiting" or host.is_stopping:
                    return snapshot
            elif host.is_stopping:
                if run.blocked and run.conversation and run.id == host.run_id:
                    await db.write(lifecycle.leave_in_line, run.id)
                break
            elif await _has_come_to_rest(db, run, host):
                break
            await asyncio.sleep(pause)
            run = await db.read(records.get, run.id)
    if run.queue is None:  # The process that walked it may have died before it told the hooks.
        await HookDispatcher(db, run.root_id, host.hooks).finish()
    return await db.read(records.snapshot, run.id)


async def _relay(db: Database, run: RunRecord, host: Host, after: int) -> int:
    """Pass on what a worker has saved since the run last waited. Returns the position reached."""
    _, events, position = await db.read(feed.read, run.id, after)
    if not after:
        rests = (n for n, event in enumerate(events) if _is_a_rest(event))
        events = events[max(rests, default=0) :]
    for event in events:
        if not isinstance(event, RunEnded):
            for listener in host.listeners:
                listener(event)
    return position


def _is_a_rest(event: Event) -> bool:
    return isinstance(event, RunEnded) and event.status != "completed"


async def _has_come_to_rest(db: Database, run: RunRecord, host: Host) -> bool:
    if run.blocked and run.conversation and not run.is_finished:
        head = await db.read(creation.head_of, run.conversation)
        if head and head.id != run.id and head.queue is None:
            head = await _move_along(db, head, host)
        if head and head.status == "waiting":
            await db.write(lifecycle.leave_in_line, run.id)
            return True
        return False
    if run.status == "waiting":
        return run.queue is None or not await db.read(waits.only_sleeps, run.id)
    return run.is_finished


async def _move_along(db: Database, head: RunRecord, host: Host) -> RunRecord:
    """Walk or drop the message ahead, if its sender has not come for it in time."""
    if head.status == "waiting":
        await db.write(waits.touch, head.id)
        head = await db.read(records.get, head.id)
    if not head.has_work or time.time() < lifecycle.left_to_sender_until(head):
        return head
    is_over = time.time() >= lifecycle.left_to_workers_until(head)
    if may_stand_in(host, head):
        try:
            return await stand_in(db, head, host)
        except DefinitionChanged:
            head, is_over = await db.read(records.get, head.id), True
    if is_over and may_judge_others(db) and await db.read(lifecycle.is_claimable, head):
        return await db.write(lifecycle.drop_message, head)
    return head


def may_stand_in(host: Host, message: RunRecord) -> bool:
    """Whether it can be walked here as its sender would, with nothing of this host's caller."""
    definition = host.definition
    if message.name != definition.name or "tools" in message.options:
        return False
    if host.standing_in().lacks_objects_of(message):
        return False
    token, digests = message.options.get("definition", (None, None))
    if token == definition.token:
        return True
    # An agent that is built for each request may close over its caller in ways that do not show.
    mine = contextvars.Context().run(identity.traits_of, definition).digests
    is_alike = not (digests and differing({identity.DEFINITION: digests}, mine))
    return is_alike and identity.is_in_a_variable(definition)


async def stand_in(db: Database, message: RunRecord, host: Host) -> RunRecord:
    """Walk another sender's message if it is free, without this caller's context variables."""
    other = host.standing_in()

    async def walk_if_free() -> RunRecord:
        run = await claim(db, message, other)
        return (await walk(db, run, other)).record if run.ticket == other.ticket else run

    return await hosted(other, walk_if_free(), contextvars.Context())


def check_definition(host: Host, snapshot: Snapshot) -> None:
    root = snapshot.tree.get("")
    try:
        if root and not snapshot.record.parent_id:
            compatibility.verify(host.definition, snapshot.tree, root)
    except Changed as change:
        raise _changed(snapshot.record, change) from None


async def claim(db: Database, run: RunRecord, host: Host, owner: str | None = None) -> RunRecord:
    """The run as it now stands, with the host's ticket if it could be taken."""
    if run.status == "waiting" or (run.parked and await db.read(lifecycle.is_overdue, run)):
        await db.write(waits.touch, run.root_id)
        run = await db.read(records.get, run.id)
    if (run.owner and not may_judge_others(db)) or not await db.read(lifecycle.is_claimable, run):
        return run
    if run.epoch:
        check_definition(host, await db.read(records.snapshot, run.id))
    return await db.retry_forever(lifecycle.claim, run, owner or lease_of(db).owner, host.ticket)


async def walk(db: Database, run: RunRecord, host: Host, input: Blob | None = None) -> Snapshot:
    """Walk a claimed run until it is released. `input` marks one that has only just been saved."""
    threads.install()
    queues.install()
    processes.install()
    host.run_id, claimed = run.id, run
    courier = HookDispatcher(db, run.root_id, host.hooks)
    courier.nudge()
    for listener in host.listeners:
        listener(RunStarted() if run.epoch == 1 else RunResumed())
    try:
        snapshot = (
            Snapshot(run, Tree()) if input else await db.retry_forever(records.snapshot, run.id)
        )
        while snapshot.record.ticket == host.ticket:
            run = await _walk_once(Walk(db, snapshot, host, courier), input)
            if run.status == "completed" and not snapshot.parts and not run.parent_id:
                return replace(snapshot, record=run)
            snapshot = await db.retry_forever(records.snapshot, run.id)
        return snapshot
    except DatabaseError:
        abandon(db, claimed, for_workers=host.is_worker)
        raise
    finally:
        await courier.finish()


async def _walk_once(walk: Walk, input: Blob | None) -> RunRecord:
    outcome: Outcome = "interrupted"
    error: Failure | None = None
    try:
        await (_enter_branch(walk) if walk.run.parent_id else _enter_root(walk, input))
        outcome = "completed"
    except Waiting:
        outcome = "waiting"
    except Stopped as stop:
        if isinstance(stop.__cause__, DatabaseError):
            await _release(walk, outcome, None)
            raise stop.__cause__ from None
    except Changed as change:
        walk.end()
        await walk.write(lifecycle.decline, LOOK_AGAIN_SECONDS)
        raise _changed(walk.run, change) from None
    except (NodeFailed, OverBudget) as failed:
        outcome, error = "failed", failed.error
        walk.host.failure = failures.origin(failed)
    except Exception as failed:
        outcome, error = "failed", failures.describe(failed, walk.run.path)
    except BaseException:
        await _release(walk, outcome, None)
        raise
    return await _release(walk, outcome, error)


async def _release(walk: Walk, outcome: Outcome, error: Failure | None) -> RunRecord:
    walk.end()
    try:
        return await walk.write(lifecycle.release, outcome, error)
    except Stopped as stop:
        if isinstance(stop.__cause__, DatabaseError):
            raise stop.__cause__ from None
        return walk.run


def _scope(walk: Walk, node: Node) -> Scope:
    options, host = walk.run.options, walk.host
    accounts, depth = tuple(options["accounts"]), options.get("depth", 0)
    is_muted = options.get("is_muted", False)
    return Scope(walk, node, accounts, depth, host.deps, None, host.listeners, is_muted)


async def _enter_root(walk: Walk, input: Blob | None) -> None:
    run, definition = walk.run, walk.host.definition
    await prepare_all(definition, walk.model)
    if walk.tree.get("") is None:
        input = input or (await walk.db.retry_forever(blobs.fetch, [run.input]))[run.input]
        walk.tree.add(Node(run.id, "", 1, run.id, 0, run.kind, run.name, input=input))
    root = walk.tree.attempts("")[-1]
    await _scope(walk, root).enter_at("", definition, root.saved_input)


async def _enter_branch(walk: Walk) -> None:
    host, path = walk.host, walk.run.path
    *_, workflow_node, step = walk.tree.ancestors(path)
    *above, workflow, _ = compatibility.lineage(host.definition, walk.tree, path, host.catalog)
    if workflow is None:
        raise Changed(f"the workflow {workflow_node.name!r} is not among this worker's modules")
    await prepare_all(workflow, walk.model)
    scope = _scope(walk, workflow_node)
    if owner := next((r for r in (*above, workflow) if r and r.make_deps), None):
        scope.deps = await owner.build_deps(scope)
    await workflow.execute_branch(scope, step, walk.tree.attempts(path)[-1])


def _changed(run: RunRecord, change: Changed) -> DefinitionChanged:
    return DefinitionChanged(f"Run {run.root_id} cannot go on with this code: {change}.")
