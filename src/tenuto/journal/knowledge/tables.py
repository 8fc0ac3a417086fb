"""The tables that all knowledge bases share. `base` is a knowledge base's name."""

from sqlalchemy import JSON, BigInteger, Boolean, Column, Double, Index, Integer, Table, Text

from tenuto.journal.db.tables import metadata, required

spaces = Table(
    "tenuto_vector_spaces",
    metadata,
    Column("base", Text, primary_key=True),
    required("key", Text),
    required("model", Text),
    required("dimensions", Integer),
    required("added", BigInteger),
    required("removed", BigInteger),
    required("indexed", Boolean),
)

documents = Table(
    "tenuto_documents",
    metadata,
    Column("base", Text, primary_key=True),
    Column("id", Text, primary_key=True),
    required("digest", Text),
    Column("title", Text),
    required("metadata", JSON),
    required("text", Text),
)

labels = Table(
    "tenuto_document_labels",
    metadata,
    Column("base", Text, primary_key=True),
    Column("document", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("digest", Text, primary_key=True),
    Column("number", Double),
    Index("tenuto_document_labels_by_value", "base", "key", "digest", "document"),
    Index("tenuto_document_labels_by_number", "base", "key", "number"),
    sqlite_with_rowid=False,
)

chunks = Table(
    "tenuto_chunks",
    metadata,
    Column("base", Text, primary_key=True),
    Column("document", Text, primary_key=True),
    Column("position", Integer, primary_key=True, autoincrement=False),
    required("vector", BigInteger),
    required("text", Text),
    Index("tenuto_chunks_by_vector", "base", "vector"),
)
