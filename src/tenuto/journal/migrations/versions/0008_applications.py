"""Schedules, which run detached which, and what removed runs spent by metadata."""

import sqlalchemy as sa
from alembic import op

from tenuto.journal.migrations import schema_of

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    schema = schema_of(op.get_bind())
    op.create_table(
        "tenuto_detachments",
        sa.Column("run_id", sa.Text, primary_key=True),
        sa.Column("parent_id", sa.Text, nullable=False),
    )
    op.create_index(
        "tenuto_detachments_by_parent", "tenuto_detachments", ["parent_id"], schema=schema
    )
    op.create_table(
        "tenuto_past_costs",
        sa.Column("labels", sa.Text, primary_key=True),
        sa.Column("erased", sa.Boolean, primary_key=True),
        *(
            sa.Column(name, sa.Text, primary_key=True)
            for name in ("day", "workflow", "agent", "model")
        ),
        *(
            sa.Column(name, sa.BigInteger, nullable=False)
            for name in ("cost", "estimated", "calls", "input_tokens", "output_tokens")
        ),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "tenuto_schedules",
        sa.Column("id", sa.Text, primary_key=True),
        *(
            sa.Column(name, sa.Text, nullable=False)
            for name in ("version", "name", "queue", "definition", "cron", "timezone")
        ),
        sa.Column("done_until", sa.Double, nullable=False),
        sa.Column("last_run", sa.Text),
        sa.Column("problem", sa.Text),
    )
    op.create_table(
        "tenuto_schedule_workers",
        sa.Column("schedule_id", sa.Text, primary_key=True),
        sa.Column("owner", sa.Text, primary_key=True),
        sa.Column("version", sa.Text, nullable=False),
        sa.Column("set_id", sa.Text, nullable=False),
        sa.Column("started_at", sa.Double, nullable=False),
    )
