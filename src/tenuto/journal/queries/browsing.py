"""Pages of runs and waits, for a person to look through."""

import json
import time
from dataclasses import dataclass
from typing import Any, Literal

from sqlalchemy import (
    ColumnElement,
    Connection,
    Select,
    Text,
    cast,
    exists,
    func,
    literal_column,
    or_,
    select,
    tuple_,
)

from tenuto.journal.db.tables import blobs, budgets, labels, runs
from tenuto.journal.db.tables import nodes as nodes_table
from tenuto.journal.queries.listing import Filter
from tenuto.journal.runs import nodes
from tenuto.journal.runs.nodes import IS_OPEN_WAIT
from tenuto.journal.runs.records import UNFINISHED
from tenuto.nodes import Node

SEARCH_REACH = 20_000
"""How many runs one page of a search reads. No index serves a search for part of a text."""
_SEARCHED_CHARACTERS = 2_000
_OPENING_CHARACTERS = 400
_MOST_NAMES = 200

Tray = Literal["people", "automatic", "answered"]

_IS_ROOT = runs.c.parent_id.is_(None)
_IS_EVAL_CASE = (func.substr(runs.c.id, 1, len("eval-")) == "eval-") & exists().where(
    labels.c.run_id == runs.c.id, labels.c.key == "eval"
)
_NEWEST_FIRST = runs.c.created_at.desc(), runs.c.id.desc()


@dataclass(frozen=True)
class ListedRun:
    id: str
    name: str
    kind: str
    status: str
    created_at: float
    ended_at: float | None
    cost: int
    calls: int
    opening: str
    """The start of its input's JSON."""


@dataclass(frozen=True)
class RunPage:
    runs: list[ListedRun]
    before: str | None
    """Where the next page starts, if there may be one."""


def run_page(conn: Connection, wanted: Filter, text: str, size: int, evals: bool) -> RunPage:
    """Newest first. `text` is a whole id, or part of an id, name, metadata, error or input."""
    query, edge, named = _listed(wanted), None, []
    if not evals:
        query = query.where(~_IS_EVAL_CASE)
    if text:
        if not wanted.before:
            named = [ListedRun(*row) for row in conn.execute(query.where(runs.c.id == text))]
        place = select(runs.c.created_at, runs.c.id).where(*wanted.conditions())
        edge = conn.execute(place.order_by(*_NEWEST_FIRST).offset(SEARCH_REACH).limit(1)).first()
        query = query.where(runs.c.id != text, _mentions(text))
        if edge:
            query = query.where(tuple_(runs.c.created_at, runs.c.id) >= tuple_(*edge))
    rows = conn.execute(query.order_by(*_NEWEST_FIRST).limit(size + 1))
    found = [ListedRun(*row) for row in rows]
    before = found[size - 1].id if len(found) > size else edge.id if edge else None
    return RunPage([*named, *found[:size]], before)


def status_counts(conn: Connection, evals: bool) -> dict[str, int]:
    query = select(runs.c.status, func.count()).where(_IS_ROOT).group_by(runs.c.status)
    if not evals:
        query = query.where(~_IS_EVAL_CASE)
    return {row[0]: row[1] for row in conn.execute(query)}


def run_names(conn: Connection) -> list[str]:
    query = select(runs.c.name).where(_IS_ROOT).distinct().order_by(runs.c.name)
    return list(conn.scalars(query.limit(_MOST_NAMES)))


def count_waits(conn: Connection, tray: Tray) -> int:
    return conn.execute(select(func.count()).where(*_in_tray(tray))).scalar_one()


def wait_page(
    conn: Connection, tray: Tray, offset: int, size: int
) -> tuple[list[Node], dict[str, ListedRun]]:
    """Open waits come oldest first, and answered ones newest first. Their runs are by id."""
    order = nodes_table.c.ended_at.desc() if tray == "answered" else nodes_table.c.started_at
    query = nodes.SELECT.where(*_in_tray(tray)).order_by(order).offset(offset).limit(size)
    waits = nodes.read(conn, query, content=True)
    theirs = _listed(Filter()).where(runs.c.id.in_({wait.run_id for wait in waits}))
    return waits, {row.id: ListedRun(*row) for row in conn.execute(theirs)}


def _listed(wanted: Filter) -> Select[*tuple[Any, ...]]:
    # Subqueries, unlike joins, leave the planner no order to read in but the index's.
    def of_budget(column: ColumnElement[int]) -> ColumnElement[int]:
        return select(column).where(budgets.c.key == "run:" + runs.c.id).scalar_subquery()

    return select(
        *runs.c["id", "name", "kind", "status", "created_at", "ended_at"],
        of_budget(budgets.c.spent),
        of_budget(budgets.c.calls),
        _input(_OPENING_CHARACTERS),
    ).where(*wanted.conditions())


def _input(characters: int) -> ColumnElement[str]:
    opening = func.substr(blobs.c.text, 1, characters, type_=Text)
    return select(opening).where(blobs.c.hash == runs.c.input).scalar_subquery()


def _mentions(text: str) -> ColumnElement[bool]:
    in_blob = json.dumps(text, ensure_ascii=False)[1:-1]
    as_stored = {
        runs.c.id: {text},
        runs.c.name: {text},
        cast(runs.c.metadata, Text): {in_blob, json.dumps(text)[1:-1]},
        cast(runs.c.error, Text): {in_blob, json.dumps(text)[1:-1]},
        _input(_SEARCHED_CHARACTERS): {in_blob},
    }
    return or_(
        *(
            column.icontains(form, autoescape=True)
            for column, forms in as_stored.items()
            for form in forms
        )
    )


def _in_tray(tray: Tray) -> list[ColumnElement[bool]]:
    wait, step = nodes_table, nodes_table.alias("step")

    def belongs_to(*kinds: str) -> ColumnElement[bool]:
        above = func.substr(wait.c.path, 1, func.length(wait.c.path) - len("/wait"))
        return exists().where(
            step.c.run_id == wait.c.run_id, step.c.path == above, step.c.kind.in_(kinds)
        )

    if tray == "answered":
        is_wait = wait.c.kind == literal_column("'wait'")  # A literal, for the partial index.
        return [is_wait, wait.c.status == "completed", ~belongs_to("sleep")]
    status = select(runs.c.status).where(runs.c.id == wait.c.run_id).scalar_subquery()
    is_overdue = func.coalesce(wait.c.deadline <= time.time(), False)
    is_automatic = or_(is_overdue, belongs_to("sleep", "await_event"))
    return [
        IS_OPEN_WAIT,
        status.in_(UNFINISHED),
        is_automatic if tray == "automatic" else ~is_automatic,
    ]
