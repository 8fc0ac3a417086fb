"""The few places where SQLite and PostgreSQL need different SQL."""

from typing import Any

from sqlalchemy import (
    JSON,
    ColumnElement,
    Connection,
    Double,
    Table,
    Text,
    case,
    cast,
    func,
    or_,
    select,
)
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.expression import FunctionElement

SCHEMA = "tenuto"
"""On PostgreSQL, every table is in this schema."""


class database_now(FunctionElement[float]):
    """The database's clock. Leases use it, so that machines need not agree on the time."""

    type = Double()
    inherit_cache = True


class database_age(FunctionElement[float]):
    """Seconds since the database server started."""

    type = Double()
    inherit_cache = True


@compiles(database_now, "sqlite")
def _sqlite_now(*_: Any, **__: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400)"


@compiles(database_now, "postgresql")
def _postgresql_now(*_: Any, **__: Any) -> str:
    return "date_part('epoch', clock_timestamp())"


@compiles(database_age, "sqlite")
def _sqlite_age(*_: Any, **__: Any) -> str:
    return "1e9"


@compiles(database_age, "postgresql")
def _postgresql_age(*_: Any, **__: Any) -> str:
    return "date_part('epoch', clock_timestamp() - pg_postmaster_start_time())"


class _parsed(FunctionElement[Any]):
    """Text as a JSON document."""

    type = JSON()
    inherit_cache = True


@compiles(_parsed)
def _parse(element: _parsed, compiler: SQLCompiler, **options: Any) -> str:
    text = compiler.process(element.clauses, **options)
    return f"CAST({text} AS JSON)" if compiler.dialect.name == "postgresql" else text


def json_field_in(column: ColumnElement[Any], field: str, *words: str) -> ColumnElement[bool]:
    """Whether a field of a JSON column is one of these ASCII words, whatever the others hold.

    PostgreSQL's operators fail on a NUL or a lone surrogate anywhere in a document, and SQLite's
    on infinity or NaN, so those are replaced before it is parsed. Parsing is slow, and is spared
    a document that has none of the words.
    """
    text: ColumnElement[str] = cast(column, Text)
    has_word = or_(*(text.like(f'%"{word}"%') for word in words))
    for unreadable, stand_in in (r"\u", r"\/"), ("Infinity", "0"), ("NaN", "0"):
        text = func.replace(text, unreadable, stand_in)
    # Given an AND, PostgreSQL would expect few rows to pass, and give up an index's order.
    return case((has_word, _parsed(text)[field].as_string().in_(words)), else_=False)


def upsert(dialect: str, table: Table) -> Any:
    """An INSERT that has the `on_conflict_*` methods."""
    if dialect == "postgresql":
        from sqlalchemy.dialects import postgresql

        return postgresql.insert(table)
    from sqlalchemy.dialects import sqlite

    return sqlite.insert(table)


def lock_name(conn: Connection, name: str) -> None:
    """Queue behind other transactions that lock this name. SQLite has one writer anyway."""
    if conn.dialect.name == "postgresql":
        conn.execute(select(func.pg_advisory_xact_lock(func.hashtextextended(f"tenuto:{name}", 0))))
