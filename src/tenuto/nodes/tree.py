"""A run's nodes, arranged by path."""

from collections.abc import Iterable, Iterator

from tenuto.nodes import kinds, paths
from tenuto.nodes.node import Node


class Tree:
    """Every attempt at every node of one run."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self._attempts: dict[str, list[Node]] = {}
        self._children: dict[str, list[str]] = {}
        for node in sorted(nodes, key=lambda node: (node.attempt, node.position)):
            self.add(node)

    def add(self, node: Node) -> None:
        if node.path and node.path not in self._attempts:
            self._children.setdefault(paths.parent_of(node.path), []).append(node.path)
        self._attempts.setdefault(node.path, []).append(node)

    def get(self, path: str) -> Node | None:
        """The latest attempt."""
        attempts = self._attempts.get(path)
        return attempts[-1] if attempts else None

    def child(self, node: Node, segment: str) -> Node | None:
        return self.get(paths.join(node.path, segment))

    def attempts(self, path: str) -> list[Node]:
        return self._attempts.get(path, [])

    def children(self, path: str) -> list[Node]:
        """The latest attempt of each, in order."""
        return [self._attempts[child][-1] for child in self._children.get(path, ())]

    def next_position(self, path: str) -> int:
        return len(self._children.get(path, ()))

    def ancestors(self, path: str) -> list[Node]:
        """From the root down to the node's parent."""
        return [node for node in map(self.get, paths.lineage(path)[:-1]) if node]

    def declared_children(self, node: Node) -> list[Node]:
        """The steps, branches, sub-agents or tool calls that its definition names, in order."""
        found = []
        for child in self.children(node.path):
            if child.is_turn:
                found += self.declared_children(child)
            elif child.kind not in kinds.INTERNAL and not paths.is_nested(child.path):
                found.append(child)
        return found

    def passes_through(self, step: Node) -> bool:
        """Whether a completed step leaves the previous step's output in force.

        A control step does so by returning None without having run a step or taken an answer.
        """
        return (
            kinds.is_control_step(step.kind)
            and (step.output is None or step.output.text == "null")
            and not self.declared_children(step)
            and all(
                c.detail.kind == "sleep" for c in self.children(step.path) if c.kind == kinds.WAIT
            )
        )

    def below(self, path: str = "") -> Iterator[Node]:
        """Every attempt of this node and all under it, parents first."""
        stack = [path]
        while stack:
            path = stack.pop()
            yield from self.attempts(path)
            stack.extend(reversed(self._children.get(path, ())))
