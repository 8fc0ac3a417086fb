"""A definition as a Mermaid flowchart. Solid arrows are order, and dotted ones are use."""

from collections.abc import Sequence
from typing import Any

from tenuto.agents.agent import Agent
from tenuto.agents.handoffs.options import Transfer
from tenuto.agents.tools.delegation import Delegate
from tenuto.execution import Runnable
from tenuto.runs.definition import Definition
from tenuto.workflows.control import Control
from tenuto.workflows.flowchart import NESTED, ROUND, Drawn, Exit, Flowchart, quoted
from tenuto.workflows.step import Step
from tenuto.workflows.workflow import Workflow


def mermaid(definition: Definition[Any]) -> str:
    """The text of a Mermaid flowchart. Nothing is run.

    Args:
        definition: An agent or workflow. All that it may run is drawn with it.
    """
    return "\n".join(_Diagram(definition).lines)


class _Diagram(Flowchart):
    def __init__(self, root: Runnable) -> None:
        super().__init__()
        self._uses: list[tuple[str, str, Runnable]] = []
        drawn = {root: self._in_full(root)}
        for user, label, used in self._uses:  # It grows as more is drawn.
            if used not in drawn:
                drawn[used] = self._in_full(used)
            self.arrow(user, drawn[used], label, "-.->")

    def step(self, step: Step, before: Sequence[Exit]) -> Drawn:
        runnable, title = step.runnable, step.label or step.name
        if isinstance(runnable, Control):
            first, exits = runnable.draw(self, title)
        else:
            first = self._as_one_node(runnable, title)
            exits = [(first, "")]
        self.join(before, first)
        return first, exits

    def _in_full(self, runnable: Runnable) -> str:
        if not isinstance(runnable, Workflow):
            return self._as_one_node(runnable, runnable.name)
        id, start = self.new_id(), len(self.lines)
        exits: list[Exit] = []
        for step in runnable.steps.values():
            _, exits = self.step(step, exits)
        if len(exits) > 1 or any(label for _, label in exits):
            self.join(exits, self.node("done", "((%s))"))
        body = [f"  {line}" for line in self.lines[start:]]
        self.lines[start:] = [f"  subgraph {id}[{quoted(runnable.name)}]", *body, "  end"]
        return id

    def _as_one_node(self, runnable: Runnable, title: str) -> str:
        if isinstance(runnable, Workflow):
            node = self.node(title, NESTED)
            self._uses.append((node, "", runnable))
        elif isinstance(runnable, Agent):
            node = self.node(title, ROUND)
            for call in runnable.parts().values():
                tool = call.tool
                used: Runnable = tool.child if isinstance(tool, Delegate) else tool
                labels = ["approval"] if tool.approval_policy.rule else []
                if isinstance(tool, Transfer):
                    used, labels = tool.handoff.agent, ["handoff", *labels]
                self._uses.append((node, ", ".join(labels), used))
            for toolset in runnable.toolbox.toolsets:
                self.arrow(node, self.node(f"{toolset.name}, a server"))
            if runnable.toolbox.function:
                self.arrow(node, self.node("tools chosen for each run"), "", "-.->")
        else:
            node = self.node(title)
        return node
