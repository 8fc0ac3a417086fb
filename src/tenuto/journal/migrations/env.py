"""Alembic's entry point. It runs inside the transaction that `upgrade` opened."""

from alembic import context

from tenuto.journal.migrations import VERSION_TABLE, schema_of

connection = context.config.attributes["connection"]
context.configure(
    connection, version_table=VERSION_TABLE, version_table_schema=schema_of(connection)
)
context.run_migrations()
