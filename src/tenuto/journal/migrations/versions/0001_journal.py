"""The journal: runs, nodes, content, budgets, leases and events."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def _index(name: str, table: str, columns: list[str], where: str) -> None:
    condition = sa.text(where)
    op.create_index(name, table, columns, sqlite_where=condition, postgresql_where=condition)


def upgrade() -> None:
    op.create_table(
        "tenuto_runs",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("root_id", sa.Text, nullable=False),
        sa.Column("parent_id", sa.Text),
        sa.Column("path", sa.Text, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("input", sa.Text, nullable=False),
        sa.Column("options", sa.JSON, nullable=False),
        sa.Column("metadata", sa.JSON, nullable=False),
        sa.Column("error", sa.JSON),
        sa.Column("queue", sa.Text),
        sa.Column("key", sa.Text),
        sa.Column("group_name", sa.Text),
        sa.Column("after_group", sa.Text),
        sa.Column("conversation", sa.Text),
        sa.Column("turn", sa.Integer),
        sa.Column("blocked", sa.Boolean, nullable=False),
        sa.Column("parked", sa.Boolean, nullable=False),
        sa.Column("owner", sa.Text),
        sa.Column("ticket", sa.Text),
        sa.Column("epoch", sa.Integer, nullable=False),
        sa.Column("wakeups", sa.Integer, nullable=False),
        sa.Column("wake_at", sa.Double),
        sa.Column("crashes", sa.Integer, nullable=False),
        sa.Column("done_at_crash", sa.Integer, nullable=False),
        sa.Column("feed_length", sa.Integer, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("ended_at", sa.Double),
    )
    _index(
        "tenuto_runs_by_group", "tenuto_runs", ["group_name", "status"], "group_name IS NOT NULL"
    )
    _index("tenuto_runs_by_key", "tenuto_runs", ["key", "status"], "key IS NOT NULL")
    _index("tenuto_runs_by_name", "tenuto_runs", ["name", "created_at", "id"], "parent_id IS NULL")
    _index(
        "tenuto_runs_by_status", "tenuto_runs", ["status", "created_at", "id"], "parent_id IS NULL"
    )
    _index("tenuto_runs_due", "tenuto_runs", ["wake_at"], "wake_at IS NOT NULL")
    _index("tenuto_runs_follow_ups", "tenuto_runs", ["after_group"], "after_group IS NOT NULL")
    _index("tenuto_runs_newest", "tenuto_runs", ["created_at", "id"], "parent_id IS NULL")
    _index("tenuto_runs_owned", "tenuto_runs", ["owner"], "owner IS NOT NULL")
    _index("tenuto_runs_parts", "tenuto_runs", ["root_id"], "parent_id IS NOT NULL")
    _index("tenuto_runs_turns", "tenuto_runs", ["conversation", "turn"], "conversation IS NOT NULL")
    op.create_table(
        "tenuto_labels",
        sa.Column("run_id", sa.Text, primary_key=True),
        sa.Column("key", sa.Text, primary_key=True),
        sa.Column("digest", sa.Text, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_index("tenuto_labels_by_value", "tenuto_labels", ["key", "digest"])
    op.create_table(
        "tenuto_nodes",
        sa.Column("run_id", sa.Text, primary_key=True),
        sa.Column("path", sa.Text, primary_key=True),
        sa.Column("attempt", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("part_id", sa.Text, nullable=False),
        sa.Column("position", sa.Integer, nullable=False),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("acting", sa.Boolean, nullable=False),
        sa.Column("reopened", sa.Boolean, nullable=False),
        sa.Column("input", sa.Text),
        sa.Column("output", sa.Text),
        sa.Column("refs", sa.JSON),
        sa.Column("detail", sa.JSON),
        sa.Column("error", sa.JSON),
        sa.Column("started_at", sa.Double, nullable=False),
        sa.Column("ended_at", sa.Double),
        sa.Column("deadline", sa.Double),
        sa.Column("model", sa.Text),
        sa.Column("accounts", sa.JSON),
        sa.Column("open_hold", sa.BigInteger),
        sa.Column("hold", sa.BigInteger, nullable=False),
        sa.Column("cost", sa.BigInteger, nullable=False),
        sa.Column("estimated", sa.Boolean, nullable=False),
        sa.Column("calls", sa.Integer, nullable=False),
        sa.Column("input_tokens", sa.Integer, nullable=False),
        sa.Column("output_tokens", sa.Integer, nullable=False),
        sa.Column("cached_tokens", sa.Integer, nullable=False),
        sa.Column("cache_write_tokens", sa.Integer, nullable=False),
        sa.Column("reasoning_tokens", sa.Integer, nullable=False),
        sqlite_with_rowid=False,
    )
    _index("tenuto_nodes_answers", "tenuto_nodes", ["ended_at"], "kind = 'wait'")
    _index("tenuto_nodes_calls", "tenuto_nodes", ["started_at"], "model IS NOT NULL")
    _index("tenuto_nodes_open_holds", "tenuto_nodes", ["part_id"], "open_hold IS NOT NULL")
    _index("tenuto_nodes_open_waits", "tenuto_nodes", ["started_at"], "status = 'waiting'")
    op.create_table(
        "tenuto_blobs",
        sa.Column("hash", sa.Text, primary_key=True),
        sa.Column("used_at", sa.Double, nullable=False),
        sa.Column("text", sa.Text, nullable=False),
    )
    op.create_table(
        "tenuto_budgets",
        sa.Column("key", sa.Text, primary_key=True),
        sa.Column("run_id", sa.Text),
        sa.Column("name", sa.Text),
        sa.Column("per", sa.Text, nullable=False),
        sa.Column("period_start", sa.Double, nullable=False),
        sa.Column("period_end", sa.Double),
        sa.Column("cap", sa.BigInteger),
        sa.Column("stored_cap", sa.BigInteger),
        sa.Column("max_calls", sa.Integer),
        sa.Column("frozen", sa.Boolean, nullable=False),
        sa.Column("spent", sa.BigInteger, nullable=False),
        sa.Column("estimated", sa.BigInteger, nullable=False),
        sa.Column("held", sa.BigInteger, nullable=False),
        sa.Column("calls", sa.BigInteger, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_index("tenuto_budgets_by_run", "tenuto_budgets", ["run_id"])
    op.create_table(
        "tenuto_owners",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("alive_until", sa.Double, nullable=False),
    )
    op.create_table(
        "tenuto_mail",
        sa.Column("run_id", sa.Text, primary_key=True),
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("position", sa.Integer, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("payload", sa.Text, nullable=False),
        sa.Column("sender", sa.Text),
        sa.Column("delivered", sa.Boolean, nullable=False),
    )
    op.create_table(
        "tenuto_feed",
        sa.Column("run_id", sa.Text, primary_key=True),
        sa.Column("position", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("events", sa.JSON, nullable=False),
    )
    op.create_table(
        "tenuto_notices",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("run_id", sa.Text, nullable=False),
        sa.Column("position", sa.Integer, nullable=False),
        sa.Column("event", sa.JSON, nullable=False),
        sa.Column("tries", sa.Integer, nullable=False),
        sa.Column("due_at", sa.Double, nullable=False),
        sa.Column("carrier", sa.Text),
    )
    op.create_index("tenuto_notices_by_run", "tenuto_notices", ["run_id"])
