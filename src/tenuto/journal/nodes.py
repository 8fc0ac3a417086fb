"""A node is one attempt at one step, agent, model call, tool call or wait."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Literal, NotRequired, TypedDict

from sqlalchemy import ColumnElement, Connection, Select, and_, func, literal_column, or_, select

from tenuto.journal import blobs
from tenuto.journal.blobs import Blob
from tenuto.journal.dialects import upsert
from tenuto.journal.prepared import Prepared
from tenuto.journal.tables import nodes
from tenuto.usage import Usage
from tenuto.values import Saved

NodeStatus = Literal[
    "queued",  # A branch that a worker has yet to take.
    "running",
    "suspended",  # Unwound in good order, by a wait or a stop further down.
    "waiting",  # A wait with no answer yet.
    "withdrawn",  # A wait that nothing needs any more.
    "completed",
    "failed",
    "lost",  # A model call whose process went away.
]


class Failure(TypedDict):
    type: str
    message: str
    path: str
    """Where it began."""
    causes: NotRequired[list[str]]
    """The children that `retry` must try afresh."""
    account: NotRequired[str]
    """The budget that refused."""
    traceback: NotRequired[str]


@dataclass(slots=True, eq=False)
class Node:
    run_id: str
    path: str
    attempt: int
    part_id: str
    position: int
    """Its place among its siblings."""
    kind: str
    name: str
    status: NodeStatus = "running"
    acting: bool = False
    """Inside code with side effects. Found set after a crash, the outcome is unknown."""
    reopened: bool = False
    """`retry` has asked for a further attempt."""
    input: Blob | None = None
    output: Blob | None = None
    refs: dict[str, str] | None = None
    """Hashes of further blobs that it uses."""
    detail: dict[str, Any] | None = None
    error: Failure | None = None
    started_at: float = field(default_factory=time.time)
    ended_at: float | None = None
    deadline: float | None = None
    model: str | None = None
    accounts: list[str] | None = None
    open_hold: int | None = None
    hold: int = 0
    cost: int = 0
    estimated: bool = False
    usage: Usage = field(default_factory=Usage)

    @property
    def segment(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def is_settled(self) -> bool:
        """Whether a walk replays it rather than runs it."""
        return self.status in ("completed", "failed") and not self.reopened

    @property
    def given(self) -> Any:
        return self.input.value if self.input else None

    @property
    def result(self) -> Any:
        return self.output.value if self.output else None

    @property
    def saved_input(self) -> Saved:
        return self.input.saved if self.input else Saved(None)

    @property
    def saved_output(self) -> Saved:
        return self.output.saved if self.output else Saved(None)

    def noted(self, key: str) -> Any:
        return self.detail.get(key) if self.detail else None

    def note(self, **detail: Any) -> None:
        self.detail = {**(self.detail or {}), **detail}

    def row(self) -> dict[str, Any]:
        row = dict(zip(_ROW, _read_row(self), strict=True))
        row["input"] = self.input and self.input.hash
        row["output"] = self.output and self.output.hash
        return row


USAGE_COLUMNS = list(Usage.__dataclass_fields__)
_PLAIN_COLUMNS = [name for name in Node.__dataclass_fields__ if name != "usage"]
_ROW = [*_PLAIN_COLUMNS, *USAGE_COLUMNS]
_read_row = attrgetter(*_PLAIN_COLUMNS, *(f"usage.{name}" for name in USAGE_COLUMNS))
_KEY = ["run_id", "path", "attempt"]
SELECT = select(*(nodes.c[name] for name in _ROW))

# A literal, because a bound value keeps SQLite from using the partial index.
IS_OPEN_WAIT = nodes.c.status == literal_column("'waiting'")


def is_node(node: Node) -> ColumnElement[bool]:
    return and_(*(nodes.c[name] == getattr(node, name) for name in _KEY))


def is_within(path: str) -> ColumnElement[bool]:
    return or_(nodes.c.path == path, func.substr(nodes.c.path, 1, len(path) + 1) == f"{path}/")


@Prepared
def _save(dialect: str) -> Any:
    insert = upsert(dialect, nodes)
    changes = {name: insert.excluded[name] for name in nodes.c.keys() if name not in _KEY}  # noqa: SIM118
    unfinished = nodes.c.status != literal_column("'completed'")
    return insert.on_conflict_do_update(index_elements=_KEY, set_=changes, where=unfinished)


def save(conn: Connection, rows: Sequence[Mapping[str, Any]]) -> None:
    _save.each(conn, rows)


def load(conn: Connection, *conditions: ColumnElement[bool], content: bool = True) -> list[Node]:
    """Without `content`, inputs and outputs are left out."""
    return read(conn, SELECT.where(*conditions), content=content)


def read(conn: Connection, query: Select[Any], *, content: bool) -> list[Node]:
    rows = conn.execute(query).all()
    hashes = {hash_ for row in rows for hash_ in (row.input, row.output) if hash_ and content}
    found = blobs.fetch(conn, hashes)
    plain = len(_PLAIN_COLUMNS)
    loaded = []
    for row in rows:
        node = Node(*row[:plain], Usage(*row[plain:]))  # type: ignore[call-arg]
        node.input, node.output = found.get(row.input), found.get(row.output)
        loaded.append(node)
    return loaded
