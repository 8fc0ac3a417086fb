"""Which steps of a workflow ran."""

from typing import Any

from tenuto.runtime.run import Run

_NOT_STEPS = ("decision", "model", "turn", "wait")


def steps_of(run: Run[Any]) -> list[str]:
    """The name of every step, branch, sub-agent and tool that began, in the order of the tree."""
    tree = run.snapshot.tree
    begun = [n for n in tree.below(run.path) if n.path != run.path and n is tree.get(n.path)]
    delegated = {node.path.rpartition("/")[0] for node in begun if node.segment == node.name}
    return [
        node.name
        for node in begun
        if node.kind not in _NOT_STEPS and not (node.kind == "tool_call" and node.path in delegated)
    ]


def assert_steps(run: Run[Any], *ran: str, skipped: tuple[str, ...] | list[str] = ()) -> None:
    """These ran in this order, with or without others between, and none of `skipped` did."""
    __tracebackhide__ = True
    names = steps_of(run)
    remaining = iter(names)
    if not all(name in remaining for name in ran):
        raise AssertionError(f"Expected {list(ran)} to run in that order. What ran: {names}")
    if unwanted := [name for name in skipped if name in names]:
        raise AssertionError(f"Expected {unwanted} not to run. What ran: {names}")
