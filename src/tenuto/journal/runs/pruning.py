"""Deleting finished runs, and then the content that only they used."""

from collections.abc import Collection, Iterator

from sqlalchemy import ColumnElement, Connection, bindparam, delete, exists, func, or_, select, true

from tenuto.journal.db import tables
from tenuto.journal.db.dialects import lock_name
from tenuto.journal.db.tables import nodes, runs
from tenuto.journal.runs import blobs, calls, owners
from tenuto.journal.runs.records import IS_ROOT, UNFINISHED, where
from tenuto.nodes import Detail, kinds

_BATCH = 200
"""How many runs one transaction deletes, so that other writers are not kept waiting."""


def _is_prunable(cutoff: float) -> list[ColumnElement[bool]]:
    turn, part = runs.alias("turn"), runs.alias("part")
    # A conversation goes whole or not at all, because its history is its runs.
    is_in_use = exists().where(
        turn.c.conversation == runs.c.conversation,
        or_(turn.c.ended_at.is_(None), turn.c.ended_at >= cutoff),
    )
    # A cancelled run may still have a call under way, with an owner or money held for it.
    has_open_hold = exists().where(nodes.c.run_id == runs.c.id, nodes.c.open_hold.is_not(None))
    has_live_branch = exists().where(
        part.c.root_id == runs.c.id,
        part.c.parent_id.is_not(None),
        part.c.status.in_(("queued", "running")),
    )
    # A run that may still replay looks for the runs that it detached.
    is_needed = exists().where(
        part.c.id == runs.c.options["detached_from"].as_string(),
        part.c.status.not_in(("completed", "cancelled")),
    )
    return [
        IS_ROOT,
        runs.c.status.not_in(UNFINISHED),
        runs.c.ended_at < cutoff,
        ~is_in_use,
        ~has_open_hold,
        ~owners.is_alive(runs.c.owner),
        ~has_live_branch,
        ~is_needed,
    ]


def count_old(conn: Connection, cutoff: float) -> int:
    """How many runs `delete_old` would delete in all."""
    return conn.execute(
        select(func.count()).select_from(runs).where(*_is_prunable(cutoff))
    ).scalar_one()


def delete_old(conn: Connection, cutoff: float) -> int:
    """Delete one batch of runs that ended before `cutoff`, and return how many. Repeat until 0."""
    old = select(runs.c.id, runs.c.conversation).where(*_is_prunable(cutoff))
    old = old.with_for_update(of=runs)
    batch = conn.execute(old.order_by(runs.c.created_at).limit(_BATCH)).all()
    begun = {run.conversation for run in batch if run.conversation}
    ids = {run.id for run in (*batch, *conn.execute(old.where(runs.c.conversation.in_(begun))))}
    _delete(conn, ids)
    return len(ids)


def delete_conversation(conn: Connection, conversation: str) -> set[str] | None:
    """Delete its runs and return their blobs' hashes, or return None if one has not ended."""
    lock_name(conn, f"conversation:{conversation}")
    mine = runs.c.conversation == conversation
    ids = conn.scalars(select(runs.c.id).where(mine).with_for_update()).all()
    members = where(conn, runs.c.root_id.in_(ids))
    # A cancelled run keeps its owner until the calls under way are saved.
    if any(owners.holds_lease(conn, run.owner) for run in members):
        return None
    if any(not (run.is_finished or run.parent_id) for run in members):
        return None
    for run in members:
        calls.book_open_holds(conn, run)
    used = set(_references(conn, mine, nodes.c.run_id.in_(ids)))
    _delete(conn, ids)
    return used


def unused_blobs(conn: Connection, among: Collection[str] | None = None) -> list[tuple[str, float]]:
    """The hashes that no run refers to, each with the time of its last use."""
    table = tables.blobs
    used = set(_references(conn, true(), true()))
    stored = conn.execute(select(table.c.hash, table.c.used_at).order_by(table.c.hash))
    return [(h, at) for h, at in stored if h not in used and (among is None or h in among)]


def delete_blobs(conn: Connection, unused: Collection[tuple[str, float]]) -> None:
    """Delete what `unused_blobs` found, except blobs that have been used since."""
    table = tables.blobs
    untouched = table.c.hash == bindparam("unused"), table.c.used_at == bindparam("seen")
    conn.execute(delete(table).where(*untouched), [{"unused": h, "seen": t} for h, t in unused])


def _delete(conn: Connection, ids: Collection[str]) -> None:
    owned = tables.labels, tables.mail, tables.feed, tables.notices, tables.budgets, tables.reserves
    for table in (nodes, *owned):
        conn.execute(delete(table).where(table.c.run_id.in_(ids)))
    conn.execute(delete(runs).where(runs.c.root_id.in_(ids), runs.c.parent_id.is_not(None)))
    conn.execute(delete(runs).where(runs.c.id.in_(ids)))


def _references(
    conn: Connection, of_runs: ColumnElement[bool], of_nodes: ColumnElement[bool]
) -> Iterator[str]:
    """The hashes that these runs and nodes use, including the messages of their requests."""
    yield from conn.scalars(select(runs.c.input).where(of_runs))
    links: set[str] = set()
    columns = select(nodes.c.kind, nodes.c.input, nodes.c.output, nodes.c.refs, nodes.c.detail)
    for kind, given, output, refs, detail in conn.execute(columns.where(of_nodes)):
        yield from filter(None, (given, output, *(refs or {}).values()))
        yield from Detail(detail).patches()
        if kind == kinds.MODEL and refs:
            links.add(given)
    unread = set(links)
    while unread:
        some = [unread.pop() for _ in range(min(len(unread), 5000))]
        for blob in blobs.fetch(conn, some).values():
            link = blob.value
            yield from link["messages"]
            if (before := link["before"]) and before not in links:
                yield before
                links.add(before)
                unread.add(before)
