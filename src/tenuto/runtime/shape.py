"""Matching saved nodes to today's code, which may have been deployed since they ran."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import ValidationError

from tenuto.journal.nodes import Node
from tenuto.journal.tree import Tree
from tenuto.runtime.halts import Changed
from tenuto.runtime.runnable import Runnable
from tenuto.values import Unreadable, explain

NESTED = "@"
"""Marks the path segment of a call made from plain Python."""

Catalog = Mapping[tuple[str, str], Runnable]
"""Definitions by kind and name."""


def title(node: Node) -> str:
    return repr(node.path or node.name)


def is_turn(node: Node) -> bool:
    """One step of an agent: a model call, or the middleware around some. Its output is a reply."""
    return node.segment.startswith("turn:") and node.kind in ("model", "turn")


def declared_children(tree: Tree, node: Node) -> list[Node]:
    """Those that stand for one of the runnable's `parts()`."""
    found = []
    for child in tree.children(node.path):
        if is_turn(child):
            found += declared_children(tree, child)
        elif child.kind not in ("model", "wait", "decision") and NESTED not in child.segment:
            found.append(child)
    return found


def hands_on_previous(tree: Tree, step: Node) -> bool:
    """A `sleep`, or a `when` that took no branch, has the output of the step before it."""
    return step.kind == "sleep" or (step.kind == "when" and not declared_children(tree, step))


def restore(runnable: Runnable, tree: Tree, node: Node) -> Any:
    check_kind(runnable, node)
    try:
        return runnable.restore(tree, node)
    except ValidationError as error:
        raise Changed(
            f"the saved output of {title(node)} no longer validates ({explain(error, 3)})"
        ) from None
    except Unreadable as error:
        raise Changed(f"the saved output of {title(node)} cannot be read: {error}") from None


def restore_part(parent: Runnable, tree: Tree, child: Node) -> Any:
    return restore(part_for(parent, child), tree, child)


def part_for(parent: Runnable, child: Node) -> Runnable:
    if (part := parent.parts().get(child.name)) is None:
        raise Changed(f"{title(child)} has already begun, and is now missing or renamed")
    return part


def check_kind(runnable: Runnable, node: Node) -> None:
    if node.kind != runnable.kind:
        raise Changed(f"{title(node)} ran as kind {node.kind!r}, and is now {runnable.kind!r}")


def check_order(parent: Runnable, tree: Tree, node: Node, segments: Iterable[str]) -> None:
    """The children that have begun must be the first of those that today's code would run."""
    for begun, expected in zip(declared_children(tree, node), segments, strict=False):
        part_for(parent, begun)
        if begun.segment != expected:
            raise Changed(
                f"the step {expected!r} now comes before {title(begun)}, which has already begun"
            )


def check_nothing_added(tree: Tree, node: Node, segments: Iterable[str]) -> None:
    """Later steps would look in vain for the output of a child added to a finished node."""
    for segment in segments if node.status == "completed" else ():
        if tree.child(node, segment) is None:
            raise Changed(f"{title(node)} has already finished, without the step {segment!r}")


def verify(runnable: Runnable, tree: Tree, node: Node) -> None:
    """Raise `Changed` unless `runnable` can go on from this node."""
    check_kind(runnable, node)
    runnable.check_shape(tree, node)
    for child in declared_children(tree, node):
        # A tool call that is over replays without its tool.
        is_over = child.kind == "tool_call" and child.status in ("completed", "failed")
        if not (is_over or runnable.has_hidden_part(child.name)):
            verify(part_for(runnable, child), tree, child)
    if node.status == "completed":
        restore(runnable, tree, node)


def lineage(root: Runnable, tree: Tree, path: str, catalog: Catalog) -> list[Runnable | None]:
    """The runnable of each node above `path`. None where plain Python hides it."""
    found: list[Runnable | None] = [root]
    for node in tree.ancestors(path)[1:]:
        if not is_turn(node):
            parent = None if NESTED in node.segment else found[-1]
            part = parent.parts().get(node.name) if parent else None
            found.append(part or catalog.get((node.kind, node.name)))
    return found
