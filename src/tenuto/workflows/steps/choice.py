"""What `route` and `when` share."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from tenuto.estimates.worst_case import Cost, WorstCase, costliest
from tenuto.execution import compatibility
from tenuto.execution.halts import Changed
from tenuto.nodes import Node, Tree, paths
from tenuto.workflows.control import Control, check_step
from tenuto.workflows.state import StateTypes
from tenuto.workflows.step import Step, named_steps


class Choice(Control):
    """Takes at most one of several branches, and saves which."""

    alternatives: list[Step]

    def check(self, types: StateTypes) -> set[str]:
        return set().union(*(check_step(step, types) for step in self.alternatives))

    @abstractmethod
    def branch_for(self, decision: Any) -> Step | None:
        """Where a saved decision leads in today's code."""

    def check_replay(self, tree: Tree, node: Node) -> None:
        decision = tree.child(node, paths.CHOICE)
        for begun in tree.declared_children(node):
            compatibility.part_for(self, begun)
            branch = decision and self.branch_for(decision.result)
            if branch is None or branch.name != begun.name:
                raise Changed(f"{begun.path!r} has begun, and its decision now leads elsewhere")

    def restore(self, tree: Tree, node: Node) -> Any:
        taken = tree.declared_children(node)
        return self.output_of(tree, taken[0]) if taken else None

    def _either(self, parts: Sequence[WorstCase], deciding: Cost, passed_through: int) -> WorstCase:
        output = max(passed_through, *(part.output for part in parts))
        note = "its dearest branch counts" if len(parts) > 1 else ""
        return WorstCase(costliest(parts) + deciding, output, tuple(parts), note)


def one_per_name(steps: list[Step], where: str) -> dict[str, Step]:
    """Only one branch runs, so several may hold the same agent under its name."""
    distinct = {(step.name, id(step.target)): step for step in steps}
    return named_steps(distinct.values(), where)
