"""The pgvector extension: its types, its index and the settings of a search."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic_core import to_json
from sqlalchemy import ColumnElement, Connection, Double, Table, cast, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.types import UserDefinedType

from tenuto.errors import ConfigError
from tenuto.journal.db.dialects import SCHEMA, lock_name
from tenuto.journal.db.engines import is_transient

EXACT_UP_TO = 2000
"""Up to this many vectors are compared one by one, with no need for an index."""
WIDEST_INDEX = 4000
_OLDEST = (0, 7)  # The first with half precision.
_EF_SEARCH = 400
"""How many neighbours the index offers. An iterative scan beyond them can miss close matches."""


class Vector(UserDefinedType[str]):
    cache_ok = True

    def __init__(self, dimensions: int, name: str = "vector") -> None:
        self.dimensions, self.name = dimensions, name

    def get_col_spec(self, **_: Any) -> str:
        return f"{self.name}({self.dimensions})"


def literal(vector: NDArray[np.float32]) -> str:
    return to_json(vector.tolist()).decode()


def install(conn: Connection) -> None:
    """Enable the extension, or raise `ConfigError` if it is missing or too old."""
    lock_name(conn, "pgvector")
    try:
        conn.execute(text(f"CREATE EXTENSION IF NOT EXISTS vector SCHEMA {_schema(conn)}"))
    except DBAPIError as error:
        if is_transient(error):
            raise
        raise ConfigError(
            "Retrieval on PostgreSQL needs the pgvector extension, which could not be enabled "
            f"({str(error.orig).splitlines()[0]}). Install it on the server, and have an "
            "administrator run CREATE EXTENSION vector in this database."
        ) from None
    version = conn.scalar(text("SELECT extversion FROM pg_extension WHERE extname = 'vector'"))
    if tuple(map(int, version.split(".")[:2])) < _OLDEST:
        raise ConfigError(
            f"Retrieval needs pgvector 0.7 or later, and this database has {version}. "
            "Upgrade it on the server, and run ALTER EXTENSION vector UPDATE."
        )


def _schema(conn: Connection) -> str:
    """The application's own schema: a database has the extension once, and both may use it."""
    return str(conn.scalar(text("SELECT quote_ident(current_schema())")) or SCHEMA)


def set_search_path(conn: Connection) -> None:
    """Make pgvector's types and operators visible in this transaction, whatever their schema."""
    conn.execute(
        text(
            "SELECT set_config('search_path', extnamespace::regnamespace::text, true) "
            "FROM pg_extension WHERE extname = 'vector'"
        )
    )


def build_index(conn: Connection, table: Table, dimensions: int) -> None:
    """Build an HNSW index at half precision, which halves its size and fits the widest models."""
    set_search_path(conn)
    conn.execute(text("SET LOCAL maintenance_work_mem = '512MB'"))
    # A parallel build takes that memory from /dev/shm, of which containers have little.
    conn.execute(text("SET LOCAL max_parallel_maintenance_workers = 0"))
    conn.execute(
        text(
            f"CREATE INDEX {table.name}_nearest ON {SCHEMA}.{table.name} "
            f"USING hnsw ((embedding::halfvec({dimensions})) halfvec_ip_ops)"
        )
    )


def analyze(conn: Connection, *tables: Table) -> None:
    """Update the planner's statistics now, instead of when autovacuum gets to them."""
    conn.execute(text(f"ANALYZE {', '.join(f'{SCHEMA}.{table.name}' for table in tables)}"))


def begin_search(conn: Connection) -> None:
    set_search_path(conn)
    conn.execute(
        text(
            f"SELECT set_config('hnsw.ef_search', '{_EF_SEARCH}', true), "
            "set_config('jit', 'off', true), "
            # One plan cannot serve both a filter that few pass and one that most do.
            "set_config('plan_cache_mode', 'force_custom_plan', true)"
        )
    )


def distance(table: Table, query: NDArray[np.float32], *, indexed: bool) -> ColumnElement[float]:
    """Minus the inner product. Only an order by the `indexed` form can use the index."""
    kind = Vector(len(query), "halfvec" if indexed else "vector")
    stored = cast(table.c.embedding, kind) if indexed else table.c.embedding
    return stored.op("<#>", return_type=Double)(cast(literal(query), kind))
