"""Finding the wait that an answer is for, and checking that it fits."""

from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError

from tenuto.errors import AnswerRefused
from tenuto.events import WaitKind
from tenuto.journal import waits
from tenuto.journal.nodes import Node
from tenuto.journal.runs import Snapshot
from tenuto.runtime import shape
from tenuto.runtime.runnable import Runnable, reachable
from tenuto.runtime.views import Wait
from tenuto.runtime.waiting import wait_id
from tenuto.values import explain

_HOW_TO_ANSWER = {
    "approval": "a tool call that needs approve or deny",
    "outcome": "a tool call that a crash left in doubt, and needs rerun or supply",
    "human": "a question that needs resume",
    "event": "an event that needs send",
    "sleep": "a sleep, which takes no answer",
}


def find_wait(snapshot: Snapshot, wanted: str | Wait | None, kinds: Sequence[WaitKind]) -> Node:
    """`wanted` is a wait, its id, its path or its name. It may be left out if there is only one."""
    run = snapshot.record
    key = wanted.id if isinstance(wanted, Wait) else wanted
    every = [node for node in snapshot.tree.below() if node.kind == "wait"]
    if key is None:
        named = [wait for wait in every if wait.noted("kind") in kinds]
    else:
        named = [wait for wait in every if key in (wait_id(wait), wait.path, wait.name)]
    matches = [wait for wait in named if wait.status == "waiting"]
    open_waits = ", ".join(f"{wait_id(w)} ({w.name})" for w in every if w.status == "waiting")

    if len(matches) > 1:
        raise AnswerRefused(f"Run {run.id} has several open waits. Name one of: {open_waits}.")
    if not matches and named:
        return max(named, key=lambda wait: wait.started_at)  # The journal says why it is closed.
    if not matches:
        missing = "no such wait" if key is None else f"no wait {key!r}"
        status = f"Open: {open_waits}." if open_waits else f"It is {run.status}."
        raise AnswerRefused(f"Run {run.id} has {missing}. {status}")
    if (kind := matches[0].noted("kind")) not in kinds:
        raise AnswerRefused(f"The wait {matches[0].name!r} is {_HOW_TO_ANSWER[kind]}.")
    if run.is_finished:
        raise AnswerRefused(waits.why_closed(run, matches[0]))
    return matches[0]


def check_answer(snapshot: Snapshot, definition: Runnable | None, wait: Node, value: Any) -> None:
    """By the wait's own type where the definition is at hand, else by its stored JSON Schema."""
    asker = definition and shape.lineage(definition, snapshot.tree, wait.path, {})[-1]
    if asker is None:
        check_schema(wait, value)
        return
    try:
        asker.check_answer(wait, value)
    except ValidationError as error:
        raise misfit(wait.name, explain(error)) from None


def check_schema(wait: Node, value: Any) -> None:
    from jsonschema import Draft202012Validator
    from jsonschema.exceptions import best_match
    from referencing import Registry

    # An empty registry, so that a `$ref` is never fetched.
    validator = Draft202012Validator(wait.noted("schema") or {}, registry=Registry())
    if error := best_match(validator.iter_errors(value)):
        problem = f"{'.'.join(map(str, error.absolute_path))}: {error.message:.300}"
        raise misfit(wait.name, problem.removeprefix(": "))


def check_event(definition: Runnable | None, event: str, payload: Any) -> bool:
    """Check an event against the steps that await it. False if none is in sight."""
    codecs = [c for r in (reachable(definition) if definition else ()) if (c := r.awaits(event))]
    problems = []
    for codec in codecs:
        try:
            codec.load(payload)
        except ValidationError as error:
            problems.append(explain(error))
    if codecs and len(problems) == len(codecs):
        raise misfit(event, problems[0])
    return bool(codecs)


def misfit(name: str, problem: str) -> AnswerRefused:
    return AnswerRefused(f"That does not fit {name!r}: {problem}.")
