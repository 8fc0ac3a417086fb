"""What a `Run` shows of its nodes."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from tenuto.events import WaitKind
from tenuto.execution.waiting import to_datetime, wait_id
from tenuto.nodes import Node, Tree, kinds
from tenuto.pricing.money import to_usd
from tenuto.usage import Usage


@dataclass(frozen=True)
class Wait:
    """Something that a run waits, or has waited, for."""

    id: str
    run_id: str
    path: str
    kind: WaitKind
    name: str
    """The step's or tool's."""
    reason: str
    schema: dict[str, Any] | None
    """The JSON Schema of an answer."""
    arguments: dict[str, Any] | None
    """Those of the tool call in question."""
    event: str | None
    opened_at: datetime
    deadline: datetime | None
    refusal: str | None
    """Why the previous answer was turned down."""
    answer: Any = None
    by: str | None = None
    answered_at: datetime | None = None
    timed_out: bool = False

    @classmethod
    def of(cls, node: Node) -> Wait:
        outcome = node.result or {}
        return cls(
            id=wait_id(node),
            run_id=node.run_id,
            path=node.path,
            kind=node.detail.kind,
            name=node.name,
            reason=node.detail.reason,
            schema=node.detail.schema,
            arguments=node.detail.arguments,
            event=node.detail.event,
            opened_at=datetime.fromtimestamp(node.started_at, UTC),
            deadline=to_datetime(node.deadline),
            refusal=node.detail.refusal,
            answer=outcome.get("value"),
            by=outcome.get("by"),
            answered_at=to_datetime(node.ended_at),
            timed_out=outcome.get("timed_out", False),
        )


@dataclass(frozen=True)
class ToolUse:
    """A call to a tool, and its result once it has one."""

    path: str
    name: str
    arguments: Any
    result: Any = None
    is_error: bool = False

    @classmethod
    def of(cls, node: Node) -> ToolUse:
        edited = node.detail.edited
        arguments = node.given if edited is None else edited
        if node.status != "completed":
            return cls(node.path, node.name, arguments)
        if node.kind == kinds.TOOL:
            return cls(node.path, node.name, arguments, node.result)
        result = node.result
        return cls(node.path, node.name, arguments, result["content"], result["is_error"])


@dataclass(frozen=True)
class Progress:
    """The workflow step that a run is at, counted from 1."""

    step: str
    label: str
    position: int
    total: int

    @classmethod
    def of(cls, tree: Tree, node: Node) -> Progress | None:
        steps = tree.declared_children(node) if node.kind == kinds.WORKFLOW else []
        if not steps:
            return None
        step = steps[-1]
        return cls(step.name, step.detail.label or step.name, len(steps), node.detail.steps)


@dataclass(frozen=True)
class TreeNode:
    """One attempt at one node. `cost` and `usage` include its children's."""

    path: str
    attempt: int
    kind: str
    name: str
    status: str
    model: str | None
    cost: Decimal
    usage: Usage
    estimated: bool
    """Some of the cost is a hold that was booked whole, for want of a known price."""
    over_hold: bool
    """A provider billed more than was held."""
    started_at: datetime
    seconds: float
    error: str | None
    children: tuple[TreeNode, ...]
    node: Node = field(repr=False, compare=False)

    @property
    def input(self) -> Any:
        """For a model call, see `run.request(path)`."""
        return None if self.kind in ("model", "turn") else self.node.given

    @property
    def output(self) -> Any:
        return self.node.result if self.status == "completed" else None

    @classmethod
    def of(cls, tree: Tree, node: Node) -> TreeNode:
        """Children hang under the last attempt, which is the one that used their results."""
        below = tree.children(node.path) if node is tree.get(node.path) else []
        children = tuple(
            cls.of(tree, each) for child in below for each in tree.attempts(child.path)
        )
        return cls(
            path=node.path,
            attempt=node.attempt,
            kind=node.kind,
            name=node.name,
            status=node.status,
            model=node.model,
            cost=sum((child.cost for child in children), to_usd(node.cost)),
            usage=sum((child.usage for child in children), node.usage),
            estimated=node.estimated or any(child.estimated for child in children),
            over_hold=node.cost > node.hold or any(child.over_hold for child in children),
            started_at=datetime.fromtimestamp(node.started_at, UTC),
            seconds=_last_activity(node, children) - node.started_at,
            error=node.error["message"] if node.error else None,
            children=children,
            node=node,
        )


def _last_activity(node: Node, children: tuple[TreeNode, ...]) -> float:
    if node.ended_at or node.status in ("running", "waiting"):
        return node.ended_at or time.time()
    return max(_ends(children), default=node.started_at)


def _ends(nodes: tuple[TreeNode, ...]) -> Iterator[float]:
    """Of all their descendants too, because a turn ends before the tools under it run."""
    for each in nodes:
        yield each.node.started_at + each.seconds
        yield from _ends(each.children)
