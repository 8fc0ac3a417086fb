"""Evals and their results."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "tenuto_evals",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("updated_at", sa.Double, nullable=False),
        sa.Column("plan", sa.JSON, nullable=False),
    )
    op.create_table(
        "tenuto_eval_results",
        sa.Column("eval_id", sa.Text, primary_key=True),
        sa.Column("model", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("outcome", sa.Text, nullable=False),
        sa.Column("cost", sa.BigInteger, nullable=False),
        sa.Column("judge_cost", sa.BigInteger, nullable=False),
        sa.Column("result", sa.JSON, nullable=False),
    )
