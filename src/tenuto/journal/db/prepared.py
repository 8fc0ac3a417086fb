"""A fast path for the few statements that every model call and tool call runs.

On SQLite, they are compiled once and go straight to the driver, because SQLAlchemy's work for one
execution costs several times SQLite's own. In a tool loop against a loopback provider, that saves
about a sixth of the process's CPU per model call. PostgreSQL takes the usual way.
"""

import json
import sqlite3
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from sqlalchemy import JSON, Connection
from sqlalchemy.exc import DBAPIError

Values = Mapping[str, Any]


class Prepared:
    """One statement that is run often.

    Args:
        build: Makes the statement, given a dialect's name.
        columns: The columns that it sets from the values it is run with. By default all for an
            INSERT, and none for an UPDATE.
    """

    def __init__(self, build: Callable[[str], Any], columns: Sequence[str] | None = None) -> None:
        self._statement = cache(build)
        self._columns = columns
        self._sql = ""
        self._constants: dict[str, Any] = {}
        self._json: list[str] = []

    def changes(self, conn: Connection, values: Values) -> int:
        """Run the statement, and return how many rows it changed."""
        count: int = self._execute(conn, values).rowcount
        return count

    def rows(self, conn: Connection, values: Values) -> list[tuple[Any, ...]]:
        """Run the statement, and return its rows."""
        return list(map(tuple, self._execute(conn, values)))

    def each(self, conn: Connection, rows: Sequence[Values]) -> None:
        """Run the statement once for each of `rows`."""
        if conn.dialect.name == "sqlite":
            for values in rows:
                self._execute(conn, values)
        elif rows:
            conn.execute(self._statement(conn.dialect.name), rows)

    def _execute(self, conn: Connection, values: Values) -> Any:
        if conn.dialect.name != "sqlite":
            return conn.execute(self._statement(conn.dialect.name), values)
        sql = self._sql or self._compile()
        bound = {**self._constants, **values}
        for name in self._json:
            if bound[name] is not None:
                bound[name] = json.dumps(bound[name])
        driver: Any = conn.connection.dbapi_connection
        try:
            return driver.execute(sql, bound)
        except sqlite3.Error as error:
            raise DBAPIError(sql, None, error) from None

    def _compile(self) -> str:
        from sqlalchemy.dialects import sqlite

        dialect = sqlite.dialect(paramstyle="named")
        statement = self._statement("sqlite")
        keys = self._columns or (None if statement.is_insert else [])
        compiled = statement.compile(dialect=dialect, column_keys=keys)
        binds = {name: bind for bind, name in compiled.bind_names.items()}
        self._constants = {name: bind.value for name, bind in binds.items() if not bind.required}
        self._json = [name for name, bind in binds.items() if isinstance(bind.type, JSON)]
        self._sql = str(compiled)
        return self._sql
