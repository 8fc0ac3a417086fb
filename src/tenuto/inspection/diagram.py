"""A definition as a Mermaid flowchart. Solid arrows are order, and dotted ones are use."""

import re
from collections.abc import Sequence
from itertools import count, pairwise
from typing import Any

from tenuto.agents.agent import Agent
from tenuto.agents.tools.delegation import Delegate
from tenuto.execution.runnable import Runnable
from tenuto.runs.definition import Definition
from tenuto.workflows.sequence import StepSequence
from tenuto.workflows.step import Step
from tenuto.workflows.steps.choice import Route, When
from tenuto.workflows.steps.debate import Debate
from tenuto.workflows.steps.evaluate import Evaluate
from tenuto.workflows.steps.fan_out import Map, Parallel
from tenuto.workflows.steps.waits import AwaitEvent, AwaitHuman, Sleep

_Exit = tuple[str, str]
"""A node that leads on, and the label of its arrow."""

_BOX, _ROUND, _NESTED, _CHOICE, _FAN, _WAIT = "[%s]", "([%s])", "[[%s]]", "{%s}", "{{%s}}", "[/%s/]"


def mermaid(definition: Definition[Any]) -> str:
    return _Diagram(definition).text


class _Diagram:
    def __init__(self, root: Runnable) -> None:
        self._lines = ["flowchart TD"]
        self._numbers = count(1)
        self._uses: list[tuple[str, str, Runnable]] = []
        drawn = {root: self._draw(root)}
        for user, label, used in self._uses:  # It grows as more is drawn.
            if used not in drawn:
                drawn[used] = self._draw(used)
            self._arrow(user, drawn[used], label, "-.->")
        self.text = "\n".join(self._lines)

    def _draw(self, runnable: Runnable) -> str:
        if not isinstance(runnable, StepSequence):
            return self._leaf(runnable, runnable.name)
        name, start = f"n{next(self._numbers)}", len(self._lines)
        exits: list[_Exit] = []
        for step in runnable.steps.values():
            _, exits = self._step(step, exits)
        if len(exits) > 1 or any(label for _, label in exits):
            self._join(exits, self._node("done", "((%s))"))
        body = [f"  {line}" for line in self._lines[start:]]
        self._lines[start:] = [f"  subgraph {name}[{_quoted(runnable.name)}]", *body, "  end"]
        return name

    def _leaf(self, runnable: Runnable, title: str) -> str:
        if isinstance(runnable, StepSequence):
            node = self._node(title, _NESTED)
            self._uses.append((node, "", runnable))
        elif isinstance(runnable, Agent):
            node = self._node(title, _ROUND)
            for call in runnable.parts().values():
                tool = call.tool
                used = tool.child if isinstance(tool, Delegate) else tool
                self._uses.append((node, "approval" if tool.gate.approval else "", used))
            for toolset in runnable.toolbox.toolsets:
                self._join([(node, "")], self._node(f"{toolset.name}, a server", _BOX))
        elif isinstance(runnable, AwaitEvent):
            node = self._node(f"{title}, waits for {runnable.event}", _WAIT)
        elif isinstance(runnable, AwaitHuman):
            node = self._node(f"{title}, waits for a person", _WAIT)
        else:
            node = self._node(title, _WAIT if isinstance(runnable, Sleep) else _BOX)
        return node

    def _step(self, step: Step, before: Sequence[_Exit]) -> tuple[str, list[_Exit]]:
        """Its first node, and the ways out of it."""
        runnable, title = step.runnable, step.label or step.name
        match runnable:
            case Route():
                first = self._node(title, _CHOICE)
                default = [("otherwise", runnable.default)] if runnable.default else []
                exits = self._branches(first, [*runnable.branches.items(), *default])
            case When():
                first = self._node(title, _CHOICE)
                exits = self._branches(first, [("yes", runnable.then), ("no", runnable.otherwise)])
            case Parallel():
                first = self._node(title, _FAN)
                exits = self._branches(first, [("", each) for each in runnable.steps.values()])
            case Map():
                first = self._node(title, _FAN)
                each = f"each of up to {runnable.max_items}"
                exits = self._branches(first, [(each, runnable.body)])
            case Evaluate():
                steps, most = list(runnable.steps.values()), f"{runnable.max_iterations} drafts"
                first, exits = self._loop(steps, f"{title}, good enough?", most)
            case Debate():
                steps, most = list(runnable.steps.values()), f"{runnable.max_rounds} rounds"
                first, exits = self._loop(steps, f"{title}, settled?", most)
            case _:
                first = self._leaf(runnable, title)
                exits = [(first, "")]
        self._join(before, first)
        return first, exits

    def _branches(self, fork: str, branches: Sequence[tuple[str, Step | None]]) -> list[_Exit]:
        exits: list[_Exit] = []
        for label, step in branches:
            exits += self._step(step, [(fork, label)])[1] if step else [(fork, label)]
        return exits

    def _loop(self, steps: Sequence[Step], question: str, most: str) -> tuple[str, list[_Exit]]:
        nodes = [self._leaf(step.runnable, step.label or step.name) for step in steps]
        test = self._node(question, _CHOICE)
        for source, target in pairwise([*nodes, test]):
            self._arrow(source, target)
        self._arrow(test, nodes[0], f"no, up to {most}")
        return nodes[0], [(test, "yes")]

    def _join(self, exits: Sequence[_Exit], target: str) -> None:
        for source, label in exits:
            self._arrow(source, target, label)

    def _node(self, title: str, shape: str) -> str:
        """Ids are numbers, since a name such as `end` is a keyword."""
        name = f"n{next(self._numbers)}"
        self._lines.append(f"  {name}{shape % _quoted(title)}")
        return name

    def _arrow(self, source: str, target: str, label: str = "", arrow: str = "-->") -> None:
        self._lines.append(f"  {source} {arrow}{f'|{_quoted(label)}|' if label else ''} {target}")


def _quoted(text: str) -> str:
    """Punctuation becomes entity codes, so that no label is read as Mermaid, Markdown or HTML."""
    line = " ".join(text.split()) or " "
    return '"' + re.sub(r"[^\w ,.?-]", lambda match: f"#{ord(match[0])};", line) + '"'
