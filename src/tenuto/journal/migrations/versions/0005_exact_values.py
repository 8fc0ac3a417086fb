"""The exact form of a value, beside its plain JSON. Earlier values have none."""

import sqlalchemy as sa
from alembic import op

from tenuto.journal.migrations import schema_of

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    for table in ("tenuto_blobs", "tenuto_mail"):
        op.add_column(table, sa.Column("exact", sa.Text), schema=schema_of(op.get_bind()))
