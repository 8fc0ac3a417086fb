"""Top-ups, money kept back for a last call, limits on free calls, and steering messages."""

import sqlalchemy as sa
from alembic import op

from tenuto.journal.migrations import schema_of

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    schema = schema_of(op.get_bind())
    for name in "extra", "extra_calls", "reserved", "reserved_calls":
        column = sa.Column(name, sa.BigInteger, nullable=False, server_default="0")
        op.add_column("tenuto_budgets", column, schema=schema)
    counting = sa.Column("counting", sa.Text, nullable=False, server_default="all")
    op.add_column("tenuto_budgets", counting, schema=schema)
    steered = sa.Column("steered", sa.Integer, nullable=False, server_default="0")
    op.add_column("tenuto_runs", steered, schema=schema)
    where = sa.text("status = 'waiting' AND name = 'budget'")
    op.create_index(
        "tenuto_nodes_budget_waits",
        "tenuto_nodes",
        ["started_at"],
        sqlite_where=where,
        postgresql_where=where,
    )
    op.create_table(
        "tenuto_reserves",
        sa.Column("run_id", sa.Text, primary_key=True),
        sa.Column("path", sa.Text, primary_key=True),
        sa.Column("account", sa.Text, primary_key=True),
        sa.Column("amount", sa.BigInteger, nullable=False),
        sa.Column("calls", sa.Integer, nullable=False),
    )
