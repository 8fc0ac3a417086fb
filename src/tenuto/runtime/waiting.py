"""Waiting inside a walk: save a row, and unwind until it has an answer."""

import time
from datetime import UTC, datetime
from typing import Any

from pydantic import ValidationError

from tenuto.errors import InputError, ToolError
from tenuto.events import WaitKind, WaitOpened
from tenuto.journal import waits
from tenuto.journal.blobs import digest
from tenuto.journal.nodes import Node
from tenuto.journal.tree import join
from tenuto.runtime.halts import Stopped, Waiting
from tenuto.runtime.runnable import Runnable
from tenuto.runtime.scope import Scope
from tenuto.settings import settings
from tenuto.values import Saved, Unreadable, explain

_RECHECK_SECONDS = 1.0


def wait_id(wait: Node) -> str:
    """A wait that is reopened after a bad answer keeps its id. One that waits afresh does not."""
    return str(wait.noted("id") or digest(f"{wait.run_id}\n{wait.path}\n{wait.attempt}")[:12])


def moment(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


async def wait_for(
    scope: Scope,
    segment: str,
    asker: Runnable,
    kind: WaitKind,
    reason: str,
    *,
    timeout: float | None = None,
    **detail: Any,
) -> Node:
    """The wait, once it is answered or has timed out. Until then, raises `Waiting`."""
    path = join(scope.path, segment)
    wait = scope.tree.get(path)
    detail |= {"kind": kind, "reason": reason}
    if wait is None or wait.reopened or wait.status == "withdrawn":
        deadline = None if timeout is None else time.time() + timeout
        wait = await _open(scope, path, asker.name, deadline, detail)
    while True:
        if kind == "sleep":
            await _sit_through(scope, wait)
        if wait.status != "completed":
            raise Waiting
        # A process without the definition could check the answer only against its JSON Schema.
        is_late = wait.result.get("timed_out")
        if is_late or not (refusal := objection(asker, wait, waits.value_of(wait))):
            return wait
        again = {**(wait.detail or {}), "refusal": refusal, "id": wait_id(wait)}
        again["schema"] = detail.get("schema")
        wait = await _open(scope, path, asker.name, wait.deadline, again)


async def _open(
    scope: Scope, path: str, name: str, deadline: float | None, detail: dict[str, Any]
) -> Node:
    host = scope.walk.host
    host.check()
    wait = scope.new_node(path, "wait", name)
    wait.status, wait.deadline, wait.detail = "waiting", deadline, detail
    if host.stop_before and host.stop_before(wait):
        wait.status = "withdrawn"  # On record, but never open to an answer.
        scope.tree.add(wait)
        scope.walk.stage(wait)
        host.drain()
        raise Stopped
    opened = WaitOpened(
        path=path,
        wait_id=wait_id(wait),
        kind=detail["kind"],
        name=name,
        reason=detail["reason"],
        arguments=detail.get("arguments"),
        deadline=moment(deadline),
    )
    wait = await scope.walk.write(waits.open_wait, wait, opened)
    scope.tree.add(wait)
    if wait.status == "waiting":
        scope.walk.waits.append(wait)
        scope.walk.courier.nudge()
        scope.publish(opened)
    return wait


async def _sit_through(scope: Scope, wait: Node) -> None:
    host = scope.walk.host
    longest = 0 if host.is_worker else settings().short_sleep_seconds
    while wait.status == "waiting" and (left := (wait.deadline or 0) - time.time()) <= longest:
        await host.pause(min(max(left, 0), _RECHECK_SECONDS))
        now = await scope.walk.write(waits.recheck, wait)
        wait.status, wait.output, wait.ended_at = now.status, now.output, now.ended_at


def objection(asker: Runnable, wait: Node, answer: Saved) -> str | None:
    """Why this does not answer the wait."""
    try:
        asker.check_answer(wait, answer)
    except ValidationError as error:
        return explain(error)
    except (InputError, ToolError, Unreadable) as error:
        return str(error).rstrip(".")
    return None
