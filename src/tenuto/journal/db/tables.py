"""The schema. Times are seconds since the epoch, and money is nano-dollars."""

from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    text,
)

metadata = MetaData()
Json = JSON(none_as_null=True)


def _required(name: str, type_: Any) -> Column[Any]:
    return Column(name, type_, nullable=False)


def _index_where(name: str, condition: str, *columns: str) -> Index:
    return Index(name, *columns, sqlite_where=text(condition), postgresql_where=text(condition))


# A row is one thing that a process can own: a whole run, or a queued branch (a "part") of one.
runs = Table(
    "tenuto_runs",
    metadata,
    Column("id", Text, primary_key=True),
    _required("root_id", Text),
    Column("parent_id", Text),
    _required("path", Text),
    _required("name", Text),
    _required("kind", Text),
    _required("status", Text),
    _required("input", Text),
    _required("options", Json),
    _required("metadata", Json),
    Column("error", Json),
    Column("queue", Text),
    Column("key", Text),
    Column("group_name", Text),
    Column("after_group", Text),
    Column("conversation", Text),
    Column("turn", Integer),
    _required("blocked", Boolean),
    _required("parked", Boolean),
    Column("owner", Text),
    Column("ticket", Text),
    _required("epoch", Integer),
    _required("wakeups", Integer),
    Column("wake_at", Double),
    _required("crashes", Integer),
    _required("done_at_crash", Integer),
    _required("feed_length", Integer),
    _required("created_at", Double),
    Column("ended_at", Double),
    _index_where("tenuto_runs_newest", "parent_id IS NULL", "created_at", "id"),
    _index_where("tenuto_runs_by_status", "parent_id IS NULL", "status", "created_at", "id"),
    _index_where("tenuto_runs_by_name", "parent_id IS NULL", "name", "created_at", "id"),
    _index_where("tenuto_runs_parts", "parent_id IS NOT NULL", "root_id"),
    _index_where("tenuto_runs_owned", "owner IS NOT NULL", "owner"),
    _index_where("tenuto_runs_due", "wake_at IS NOT NULL", "wake_at"),
    _index_where("tenuto_runs_by_key", "key IS NOT NULL", "key", "status"),
    _index_where("tenuto_runs_by_group", "group_name IS NOT NULL", "group_name", "status"),
    _index_where("tenuto_runs_follow_ups", "after_group IS NOT NULL", "after_group"),
    _index_where("tenuto_runs_turns", "conversation IS NOT NULL", "conversation", "turn"),
)

labels = Table(
    "tenuto_labels",
    metadata,
    Column("run_id", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    _required("digest", Text),
    Index("tenuto_labels_by_value", "key", "digest"),
    sqlite_with_rowid=False,
)

nodes = Table(
    "tenuto_nodes",
    metadata,
    Column("run_id", Text, primary_key=True),
    Column("path", Text, primary_key=True),
    Column("attempt", Integer, primary_key=True, autoincrement=False),
    _required("part_id", Text),
    _required("position", Integer),
    _required("kind", Text),
    _required("name", Text),
    _required("status", Text),
    _required("acting", Boolean),
    _required("reopened", Boolean),
    Column("input", Text),
    Column("output", Text),
    Column("refs", Json),
    Column("detail", Json),
    Column("error", Json),
    _required("started_at", Double),
    Column("ended_at", Double),
    Column("deadline", Double),
    Column("model", Text),
    Column("accounts", Json),
    Column("open_hold", BigInteger),
    _required("hold", BigInteger),
    _required("cost", BigInteger),
    _required("estimated", Boolean),
    _required("calls", Integer),
    _required("input_tokens", Integer),
    _required("output_tokens", Integer),
    _required("cached_tokens", Integer),
    _required("cache_write_tokens", Integer),
    _required("reasoning_tokens", Integer),
    _index_where("tenuto_nodes_open_holds", "open_hold IS NOT NULL", "part_id"),
    _index_where("tenuto_nodes_open_waits", "status = 'waiting'", "started_at"),
    _index_where("tenuto_nodes_answers", "kind = 'wait'", "ended_at"),
    _index_where("tenuto_nodes_calls", "model IS NOT NULL", "started_at"),
    sqlite_with_rowid=False,
)

blobs = Table(
    "tenuto_blobs",
    metadata,
    Column("hash", Text, primary_key=True),
    _required("used_at", Double),
    _required("text", Text),
    Column("exact", Text),
)

budgets = Table(
    "tenuto_budgets",
    metadata,
    Column("key", Text, primary_key=True),
    Column("run_id", Text),
    Column("name", Text),
    _required("per", Text),
    _required("period_start", Double),
    Column("period_end", Double),
    Column("cap", BigInteger),
    Column("stored_cap", BigInteger),
    Column("max_calls", Integer),
    _required("frozen", Boolean),
    _required("spent", BigInteger),
    _required("estimated", BigInteger),
    _required("held", BigInteger),
    _required("calls", BigInteger),
    Index("tenuto_budgets_by_run", "run_id"),
    sqlite_with_rowid=False,
)

owners = Table(
    "tenuto_owners",
    metadata,
    Column("id", Text, primary_key=True),
    _required("alive_until", Double),
)

mail = Table(
    "tenuto_mail",
    metadata,
    Column("run_id", Text, primary_key=True),
    Column("id", Text, primary_key=True),
    _required("position", Integer),
    _required("name", Text),
    _required("payload", Text),
    Column("sender", Text),
    _required("delivered", Boolean),
    Column("exact", Text),
)

feed = Table(
    "tenuto_feed",
    metadata,
    Column("run_id", Text, primary_key=True),
    Column("position", Integer, primary_key=True, autoincrement=False),
    _required("events", Json),
)

notices = Table(
    "tenuto_notices",
    metadata,
    Column("id", Text, primary_key=True),
    _required("run_id", Text),
    _required("position", Integer),
    _required("event", Json),
    _required("tries", Integer),
    _required("due_at", Double),
    Column("carrier", Text),
    Index("tenuto_notices_by_run", "run_id"),
)
