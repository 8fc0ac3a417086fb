"""A run's nodes, arranged by path."""

from collections.abc import Iterable, Iterator

from tenuto.journal.nodes import Node


def join(parent: str, segment: str) -> str:
    return f"{parent}/{segment}" if parent else segment


def parent_of(path: str) -> str:
    return path.rpartition("/")[0]


def is_under(path: str, ancestor: str) -> bool:
    return not ancestor or path == ancestor or path.startswith(f"{ancestor}/")


class Tree:
    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self._attempts: dict[str, list[Node]] = {}
        self._children: dict[str, list[str]] = {}
        for node in sorted(nodes, key=lambda node: (node.attempt, node.position)):
            self.add(node)

    def add(self, node: Node) -> None:
        if node.path and node.path not in self._attempts:
            self._children.setdefault(parent_of(node.path), []).append(node.path)
        self._attempts.setdefault(node.path, []).append(node)

    def get(self, path: str) -> Node | None:
        """The latest attempt."""
        attempts = self._attempts.get(path)
        return attempts[-1] if attempts else None

    def child(self, node: Node, segment: str) -> Node | None:
        return self.get(join(node.path, segment))

    def attempts(self, path: str) -> list[Node]:
        return self._attempts.get(path, [])

    def children(self, path: str) -> list[Node]:
        """The latest attempt of each, in order."""
        return [self._attempts[child][-1] for child in self._children.get(path, ())]

    def next_position(self, path: str) -> int:
        return len(self._children.get(path, ()))

    def ancestors(self, path: str) -> list[Node]:
        """From the root down to the node's parent."""
        segments = path.split("/") if path else []
        paths = ("/".join(segments[:length]) for length in range(len(segments)))
        return [node for node in map(self.get, paths) if node]

    def below(self, path: str = "") -> Iterator[Node]:
        """Every attempt of this node and all under it, parents first."""
        stack = [path]
        while stack:
            path = stack.pop()
            yield from self.attempts(path)
            stack.extend(reversed(self._children.get(path, ())))
