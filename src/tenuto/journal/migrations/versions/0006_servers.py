"""What is known of each model's server, rate limits by key, and settlements of estimates."""

import sqlalchemy as sa
from alembic import op

from tenuto.journal.migrations import schema_of

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    for name, type_ in ("server", sa.Text), ("quota", sa.Text), ("held_tokens", sa.BigInteger):
        op.add_column("tenuto_nodes", sa.Column(name, type_), schema=schema_of(op.get_bind()))
    op.create_table(
        "tenuto_servers",
        sa.Column("key", sa.Text, primary_key=True),
        sa.Column("least_input", sa.BigInteger),
        sa.Column("probe", sa.Text),
        sa.Column("failures", sa.Integer, nullable=False),
        sa.Column("pause", sa.Double, nullable=False),
        sa.Column("paused_until", sa.Double, nullable=False),
        sa.Column("input_tokens", sa.BigInteger, nullable=False),
        sa.Column("output_tokens", sa.BigInteger, nullable=False),
        sa.Column("fee", sa.BigInteger, nullable=False),
        sa.Column("markup", sa.Double, nullable=False),
    )
    op.create_table(
        "tenuto_settlements",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("budget", sa.Text, nullable=False),
        sa.Column("settled_at", sa.Double, nullable=False),
        sa.Column("settled_by", sa.Text, nullable=False),
        sa.Column("model", sa.Text),
        sa.Column("calls", sa.Integer, nullable=False),
        sa.Column("estimated", sa.BigInteger, nullable=False),
        sa.Column("cost", sa.BigInteger, nullable=False),
    )
