"""Finding runs and waits."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Connection, exists, or_, select, tuple_

from tenuto.journal.db.tables import budgets, labels, runs
from tenuto.journal.db.tables import nodes as nodes_table
from tenuto.journal.runs import nodes
from tenuto.journal.runs.creation import label_digest
from tenuto.journal.runs.nodes import IS_OPEN_WAIT
from tenuto.journal.runs.records import UNFINISHED, RunRecord, get
from tenuto.nodes import Node


@dataclass(frozen=True, kw_only=True)
class Filter:
    name: str | None = None
    status: str | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    since: datetime | None = None
    until: datetime | None = None
    group: str | None = None
    conversation: str | None = None
    before: str | None = None
    """The id of the last run on the previous page."""

    def conditions(self) -> list[ColumnElement[bool]]:
        equal = {
            runs.c.name: self.name,
            runs.c.status: self.status,
            runs.c.group_name: self.group,
            runs.c.conversation: self.conversation,
        }
        conditions: list[ColumnElement[bool]] = [runs.c.parent_id.is_(None)]
        conditions += [column == value for column, value in equal.items() if value is not None]
        for key, value in self.metadata.items():
            labelled = labels.c.key == key, labels.c.digest == label_digest(value)
            conditions.append(runs.c.id.in_(select(labels.c.run_id).where(*labelled)))
        if self.since:
            conditions.append(runs.c.created_at >= self.since.timestamp())
        if self.until:
            conditions.append(runs.c.created_at < self.until.timestamp())
        if self.before:
            last = runs.alias("last")
            began = select(last.c.created_at).where(last.c.id == self.before).scalar_subquery()
            conditions.append(tuple_(runs.c.created_at, runs.c.id) < tuple_(began, self.before))
        return conditions


def newest(conn: Connection, wanted: Filter, limit: int | None) -> list[tuple[RunRecord, int, int]]:
    """Each run with its cost and its number of model calls."""
    if wanted.before:
        get(conn, wanted.before)  # An unknown id must not read as the end of the list.
    query = (
        select(runs, budgets.c.spent, budgets.c.calls)
        .join(budgets, budgets.c.key == "run:" + runs.c.id)
        .where(*wanted.conditions())
        .order_by(runs.c.created_at.desc(), runs.c.id.desc())
        .limit(limit)
    )
    names = runs.c.keys()
    return [
        (RunRecord(**dict(zip(names, values, strict=True))), spent, calls)
        for *values, spent, calls in conn.execute(query)
    ]


def open_waits(conn: Connection, limit: int, offset: int) -> list[Node]:
    """Oldest first. Those that are overdue, or in a failed run, take no answer and are left out."""
    wait = nodes_table.c
    is_live = exists().where(runs.c.id == wait.run_id, runs.c.status.in_(UNFINISHED))
    is_in_time = or_(wait.deadline.is_(None), wait.deadline > time.time())
    query = nodes.SELECT.where(IS_OPEN_WAIT, is_live, is_in_time)
    page = query.order_by(wait.started_at, wait.run_id, wait.path).limit(limit).offset(offset)
    return nodes.read(conn, page, content=False)
