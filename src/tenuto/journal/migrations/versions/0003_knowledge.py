"""Knowledge bases. Each one's vectors get a table later, so this needs no extension."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "tenuto_vector_spaces",
        sa.Column("base", sa.Text, primary_key=True),
        sa.Column("key", sa.Text, nullable=False),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("dimensions", sa.Integer, nullable=False),
        sa.Column("added", sa.BigInteger, nullable=False),
        sa.Column("removed", sa.BigInteger, nullable=False),
        sa.Column("indexed", sa.Boolean, nullable=False),
    )
    op.create_table(
        "tenuto_documents",
        sa.Column("base", sa.Text, primary_key=True),
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("digest", sa.Text, nullable=False),
        sa.Column("title", sa.Text),
        sa.Column("metadata", sa.JSON, nullable=False),
        sa.Column("text", sa.Text, nullable=False),
    )
    op.create_table(
        "tenuto_document_labels",
        sa.Column("base", sa.Text, primary_key=True),
        sa.Column("document", sa.Text, primary_key=True),
        sa.Column("key", sa.Text, primary_key=True),
        sa.Column("digest", sa.Text, primary_key=True),
        sa.Column("number", sa.Double),
        sqlite_with_rowid=False,
    )
    op.create_index(
        "tenuto_document_labels_by_value",
        "tenuto_document_labels",
        ["base", "key", "digest", "document"],
    )
    op.create_index(
        "tenuto_document_labels_by_number", "tenuto_document_labels", ["base", "key", "number"]
    )
    op.create_table(
        "tenuto_chunks",
        sa.Column("base", sa.Text, primary_key=True),
        sa.Column("document", sa.Text, primary_key=True),
        sa.Column("position", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("vector", sa.BigInteger, nullable=False),
        sa.Column("text", sa.Text, nullable=False),
    )
    op.create_index("tenuto_chunks_by_vector", "tenuto_chunks", ["base", "vector"])
