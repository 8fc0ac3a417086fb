"""Checking a steering message, and working out which agent it is for."""

import uuid

from tenuto.checks import check_label
from tenuto.errors import AnswerRefused, InputError
from tenuto.execution import Runnable, reachable
from tenuto.journal.runs import Snapshot
from tenuto.journal.runs.records import SteeringMessage
from tenuto.journal.runs.steering import MOST_CHARACTERS
from tenuto.nodes import Node, Tree, kinds, paths
from tenuto.values import clean_text

_MOST_LISTED = 10


def checked_message(
    snapshot: Snapshot, definition: Runnable | None, text: str, agent: str | None, by: str | None
) -> SteeringMessage:
    """The message to store. `definition` is the run's, if it is at hand."""
    if not (isinstance(text, str) and text.strip() and len(text) <= MOST_CHARACTERS):
        raise InputError(f"A steering message must be text of 1 to {MOST_CHARACTERS:,} characters.")
    record = snapshot.record
    if record.status in ("completed", "cancelled"):
        raise AnswerRefused(f"Run {record.id} is {record.status}, and takes no more messages.")
    if record.kind == kinds.AGENT and agent in (None, "", record.name):
        address = ""
    elif agent is None:
        address = _only_agent(snapshot, definition)
    else:
        address = _named_agent(snapshot, definition, agent)
    by = None if by is None else check_label(by, "by=")
    return SteeringMessage(uuid.uuid4().hex, clean_text(text), address, by)


def _only_agent(snapshot: Snapshot, definition: Runnable | None) -> str:
    """The path of a workflow's only agent at work, or else the name of the only one that it has."""
    at_work = {agent.path for agent in _at_work(snapshot)}
    outermost = [path for path in at_work if at_work.isdisjoint(paths.lineage(path)[:-1])]
    choices = outermost or list({each.name for each in _agents_of(definition)})
    if len(choices) != 1:
        raise InputError(f"Say which of the workflow's agents the message is for.{_hint(choices)}")
    return choices[0]


def _named_agent(snapshot: Snapshot, definition: Runnable | None, given: str) -> str:
    """The path of the one that is at work, or else a name for the next that has it."""
    if not (isinstance(given, str) and given.isprintable() and given):
        raise InputError(f"agent= must be an agent's name or path, not {given!r:.80}.")
    tree = snapshot.tree
    at_work = [agent.path for agent in _at_work(snapshot) if given in _names_of(tree, agent)]
    if given in at_work:
        return given
    if len(at_work) > 1:
        raise InputError(
            f"Several agents named {given!r} are at work. Give a path.{_hint(at_work)}"
        )
    known = {name for agent in _agents(tree) for name in _names_of(tree, agent)} - {""}
    for owner in reachable(definition) if definition else ():
        for step, part in owner.parts().items():
            known |= {step, part.name} if part.kind == kinds.AGENT else set()
    can_tell = definition is not None or paths.SEPARATOR in given
    if can_tell and given not in known:
        raise InputError(f"The run has no agent with the name or path {given!r:.80}.{_hint(known)}")
    return at_work[0] if at_work else given


def _agents(tree: Tree) -> list[Node]:
    return [n for n in tree.below() if n.kind == kinds.AGENT and n is tree.get(n.path)]


def _at_work(snapshot: Snapshot) -> list[Node]:
    """The agents that have begun and not ended, or that a retry would go on with."""
    error = snapshot.record.error
    failed = paths.lineage(error["path"]) if error else ()
    return [a for a in _agents(snapshot.tree) if not a.is_settled or a.path in failed]


def _agents_of(definition: Runnable | None) -> list[Runnable]:
    return (
        [each for each in reachable(definition) if each.kind == kinds.AGENT] if definition else []
    )


def _names_of(tree: Tree, agent: Node) -> set[str]:
    """A step's name may not be its agent's, which its model calls record."""
    first_turn = paths.turn(agent.path, 1)
    calls = map(tree.get, (first_turn, paths.join(first_turn, paths.numbered("call", 1))))
    own = (call.name for call in calls if call and call.kind == kinds.MODEL)
    return {agent.path, agent.name, tree.holder(agent), *own}


def _hint(choices: set[str] | list[str]) -> str:
    return f" It may be: {', '.join(sorted(choices)[:_MOST_LISTED])}." if choices else ""
