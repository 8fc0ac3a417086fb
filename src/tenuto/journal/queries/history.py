"""Reading back what was said: exact requests, and the earlier turns of a conversation."""

from typing import Any, NamedTuple

from sqlalchemy import Connection, exists, select

from tenuto.journal.db.tables import nodes as nodes_table
from tenuto.journal.db.tables import runs
from tenuto.journal.runs import blobs, nodes
from tenuto.journal.runs.records import RunRecord
from tenuto.nodes import Blob, Node, Tree, kinds, paths


class PastRun(NamedTuple):
    """One message of a conversation, and what the agent did about it."""

    number: int
    prompt: Blob
    tree: Tree


def link(before: Blob | None, messages: list[Blob]) -> Blob:
    """The stored form of a request's messages: an earlier request's link, plus more messages."""
    return Blob.of({"before": before and before.hash, "messages": [m.hash for m in messages]})


def request_of(conn: Connection, call: Node) -> dict[str, Any]:
    """What a model call sent, as the JSON form of a `Request`."""
    hashes: list[str] = []
    current = call.given
    while current:
        hashes[:0] = current["messages"]
        before = current["before"]
        current = before and blobs.fetch(conn, [before])[before].value
    refs = call.refs or {}
    found = blobs.fetch(conn, {*hashes, *refs.values()})
    return {
        "messages": [found[hash_].value for hash_ in hashes],
        **{name: found[hash_].value for name, hash_ in refs.items()},
        **(call.detail.to_json() or {}),
    }


def holder_of(conn: Connection, run: RunRecord) -> str | None:
    """The agent to which this run's conversation was last handed.

    None if there is none, or if that happened in a message to another agent than this run's.
    """
    handoff = nodes_table.c
    latest = conn.execute(
        select(handoff.name, runs.c.name)
        .join_from(runs, nodes_table, handoff.run_id == runs.c.id)
        .where(runs.c.conversation == run.conversation, runs.c.turn < run.turn)
        .where(handoff.kind == kinds.HANDOFF, handoff.status == "completed")
        .where(nodes.is_no_deeper_than(1))
        .order_by(runs.c.turn.desc(), handoff.position.desc())
        .limit(1)
    ).first()
    return latest[0] if latest and latest[1] == run.name else None


def turns_of(
    conn: Connection, conversation: str, before: int | None = None, most: int | None = None
) -> list[PastRun]:
    """The prompt and nodes of each of a conversation's turns that reached a model, oldest first.

    Args:
        before: Leaves out the turn with this number and all later ones.
        most: Keeps only so many of the latest turns.
    """
    # A failed turn that did nothing is left out, since its prompt may be what cannot be sent.
    call = nodes_table.alias("call")
    acted = exists().where(call.c.run_id == runs.c.id, call.c.kind == kinds.TOOL_CALL)
    is_kept = (runs.c.status != "failed") | acted
    turns = select(runs.c.id).where(runs.c.conversation == conversation, is_kept)
    if before is not None:
        turns = turns.where(runs.c.turn < before)
    turns = turns.order_by(runs.c.turn.desc()).limit(most)
    latest_first = conn.execute(turns.add_columns(runs.c.turn)).all()
    numbers = {run.id: run.turn for run in reversed(latest_first)}
    grouped: dict[str, list[Node]] = {run_id: [] for run_id in numbers}
    # What sub-agents said among themselves is no part of the conversation.
    own = nodes_table.c.run_id.in_(turns), nodes.is_no_deeper_than(paths.TOOL_CALL_DEPTH)
    for node in nodes.load(conn, *own):
        if node.run_id in grouped:
            grouped[node.run_id].append(node)
    prompted = [
        (numbers[root.run_id], root.refs["prompt"], tree)
        for tree in map(Tree, grouped.values())
        if (root := tree.get("")) and root.refs
    ]
    prompts = blobs.fetch(conn, {hash_ for _, hash_, _ in prompted})
    return [PastRun(number, prompts[hash_], tree) for number, hash_, tree in prompted]
