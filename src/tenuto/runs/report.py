"""What a run has done so far, read from its nodes."""

from datetime import UTC, datetime
from decimal import Decimal
from functools import cached_property
from typing import Any, Generic, TypeVar

from tenuto.errors import BudgetExceeded, DefinitionChanged, RunError, RunFailed
from tenuto.events import RunStatus
from tenuto.execution import compatibility
from tenuto.execution.halts import Changed
from tenuto.execution.runnable import Runnable
from tenuto.journal.runs.records import Snapshot
from tenuto.messages import Citation, Reply, Text
from tenuto.nodes import Failure, Node, kinds, paths
from tenuto.pricing.money import to_usd
from tenuto.runs.views import Progress, ToolUse, TreeNode, Wait
from tenuto.usage import Usage
from tenuto.values import Codec, as_text

T = TypeVar("T", covariant=True)

REPLIES = Codec[Reply](Reply)


class Report(Generic[T]):
    """Totals cover the whole tree. For a nested call, that is its own part of the tree."""

    def __init__(self, snapshot: Snapshot, definition: Runnable | None, path: str = "") -> None:
        self.snapshot = snapshot
        self.definition = definition
        self.path = path

    def __repr__(self) -> str:
        return f"<Run {self.id} of {self.name!r}: {self.status}>"

    @property
    def id(self) -> str:
        return self.snapshot.record.id

    @property
    def name(self) -> str:
        return self._top.name if self._top else self.snapshot.record.name

    @property
    def status(self) -> RunStatus:
        if self.path:
            return "failed" if self._failure else "completed"
        return self.snapshot.record.status

    @property
    def metadata(self) -> dict[str, Any]:
        return self.snapshot.record.metadata

    @property
    def created_at(self) -> datetime:
        return datetime.fromtimestamp(self.snapshot.record.created_at, UTC)

    @property
    def error(self) -> str | None:
        return self._failure["message"] if self._failure else None

    @property
    def output(self) -> T:
        """The final answer. Loaded without its definition, a run gives it as JSON data."""
        if self.status == "failed":
            raise self.as_error()
        if self.status != "completed" or self._top is None:
            waits = ", ".join(f"{wait.name!r} ({wait.kind})" for wait in self.waits)
            why = f"it is {self.status}" + (f", with open waits: {waits}" if waits else "")
            raise RunError(f"Run {self.id} has no output: {why}.", self)
        output: T = self._restore(self._top, self.definition)
        return output

    @property
    def outputs(self) -> dict[str, Any]:
        """The output of each finished step of a workflow, and of each parallel branch."""
        tree, top = self.snapshot.tree, self._top
        if top is None or top.kind != kinds.WORKFLOW:
            return {}
        found: dict[str, Any] = {}
        previous: Any = None
        for step in tree.declared_children(top):
            part = self.definition.parts().get(step.name) if self.definition else None
            if step.status == "completed":
                if not tree.passes_through(step):
                    previous = self._restore(step, part)
                elif not found:
                    previous = self._input(top)
                found |= {**(previous if step.kind == kinds.PARALLEL else {}), step.name: previous}
            elif step.kind == kinds.PARALLEL:
                parts = part.parts() if part else {}
                for branch in tree.children(step.path):
                    if branch.status == "completed":
                        found[branch.name] = self._restore(branch, parts.get(branch.name))
        return found

    @property
    def decisions(self) -> dict[str, Any]:
        """By path: the key that each `route` went by, and whether each `when` held."""
        choices = {node.path for node in self._latest("route", "when")}
        made = (node for node in self._latest("decision") if node.status == "completed")
        return {
            paths.parent_of(n.path): n.result for n in made if paths.parent_of(n.path) in choices
        }

    @property
    def cost(self) -> Decimal:
        return to_usd(sum(node.cost for node in self._nodes))

    @property
    def estimated_cost(self) -> Decimal:
        """The part of `cost` that stands for calls whose real price is unknown."""
        return to_usd(sum(node.cost for node in self._nodes if node.estimated))

    @property
    def usage(self) -> Usage:
        return sum((node.usage for node in self._nodes if node.model), Usage())

    @property
    def text(self) -> str:
        return "\n\n".join(filter(None, (reply.text for reply in self._replies)))

    @property
    def reasoning(self) -> str:
        return "\n\n".join(filter(None, (reply.reasoning for reply in self._replies)))

    @property
    def citations(self) -> list[Citation]:
        cited = [Citation(**c) for node in self._nodes for c in node.detail.citations]
        return list(dict.fromkeys(cited + [c for reply in self._replies for c in reply.citations]))

    @property
    def tool_calls(self) -> list[ToolUse]:
        return [ToolUse.of(node) for node in self._latest("tool", "tool_call")]

    @property
    def tool_results(self) -> list[ToolUse]:
        """The calls that have finished."""
        calls = self._latest("tool", "tool_call")
        return [ToolUse.of(node) for node in calls if node.status == "completed"]

    @property
    def waits(self) -> list[Wait]:
        """Those that are open."""
        return [Wait.of(node) for node in self._latest("wait") if node.status == "waiting"]

    @property
    def answers(self) -> list[Wait]:
        """Who answered what and when, and which waits timed out, oldest first."""
        waits = [n for n in self._nodes if n.kind == kinds.WAIT and n.detail.kind != "sleep"]
        refused = {(n.path, n.attempt - 1) for n in waits if n.detail.refusal}
        over = (n for n in waits if n.status == "completed" and (n.path, n.attempt) not in refused)
        return [Wait.of(node) for node in sorted(over, key=lambda node: node.ended_at or 0)]

    @property
    def limits_reached(self) -> dict[str, str]:
        """By agent's path: "max_steps" if it was made to answer, "max_tokens" if it was cut off."""
        return {n.path: n.detail.limit for n in self._latest("agent") if n.detail.limit}

    @property
    def progress(self) -> Progress | None:
        """None unless this is a workflow that has begun."""
        return Progress.of(self.snapshot.tree, self._top) if self._top else None

    @property
    def tree(self) -> TreeNode | None:
        """None until the run has begun."""
        return TreeNode.of(self.snapshot.tree, self._top) if self._top else None

    def as_error(self) -> RunFailed:
        """What `run()` raises for this failed run."""
        failure = self._failure or Failure(type="", message="It is being retried.", path="")
        kind = BudgetExceeded if failure["type"] == "BudgetExceeded" else RunFailed
        where = f" at {failure['path']!r}" if failure["path"] else ""
        return kind(f"Run {self.id} failed{where}: {failure['message']}", self)

    @cached_property
    def _top(self) -> Node | None:
        return self.snapshot.tree.get(self.path)

    @property
    def _failure(self) -> Failure | None:
        if self.path:
            return self._top.error if self._top else None
        return self.snapshot.record.error

    @cached_property
    def _nodes(self) -> list[Node]:
        return list(self.snapshot.tree.below(self.path))

    @cached_property
    def _replies(self) -> list[Reply]:
        """Each in the order of the tree, so that a sub-agent's follow the turn that called it."""
        replies, hidden = [], None
        for node in self._nodes:
            is_hidden = hidden is not None and paths.is_under(node.path, hidden)
            if is_hidden or node is not self.snapshot.tree.get(node.path):
                continue
            is_done = node.status == "completed"
            if self._is_consulted(node):
                hidden = node.path
            elif node.detail.withheld:
                hidden = node.path
                if (
                    is_done and node.kind == kinds.AGENT
                ):  # Middleware's answer stands for all of it.
                    replies.append(Reply((Text(as_text(node.result)),)))
            elif is_done and node.is_turn:
                replies.append(REPLIES.load(node.result))
        return replies

    def _is_consulted(self, node: Node) -> bool:
        """Whether `model` middleware made this call, which may quote a reply that it withheld."""
        if not paths.is_nested(node.path) or node.path == self.path:
            return False
        caller = self.snapshot.tree.get(paths.parent_of(node.path))
        return caller is not None and caller.kind == kinds.TURN

    def _latest(self, *kinds: str) -> list[Node]:
        tree = self.snapshot.tree
        return [node for node in self._nodes if node.kind in kinds and node is tree.get(node.path)]

    def _input(self, node: Node) -> Any:
        return self.definition.restore_input(node) if self.definition else node.given

    def _restore(self, node: Node, runnable: Runnable | None) -> Any:
        try:
            return (
                compatibility.restore(runnable, self.snapshot.tree, node)
                if runnable
                else node.result
            )
        except Changed as change:
            raise DefinitionChanged(f"Run {self.id} does not fit this code: {change}.") from None
