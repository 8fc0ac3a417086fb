"""Looking for text that should have been erased."""

import subprocess

from sqlalchemy import inspect, text

from tenuto.journal.database import database


def stored_text() -> str:
    """Every byte of SQLite's files, or every row of PostgreSQL's tables, the queues' included."""
    db = database()
    if db.is_sqlite:  # Closing the file in this process would drop SQLite's locks.
        command = ["sh", "-c", 'cat "$0"*', db.url.database]
        return subprocess.run(command, capture_output=True, check=True).stdout.decode("latin-1")
    with db.engine.connect() as conn:
        return "\n".join(
            row
            for schema in ("tenuto", "tenuto_engine")
            for table in inspect(conn).get_table_names(schema)
            for row in conn.scalars(text(f"SELECT t::text FROM {schema}.{table} t"))
        )
