"""The few statements that every model call and tool call runs."""

import json
import sqlite3
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from sqlalchemy import JSON, Connection
from sqlalchemy.exc import DBAPIError

Values = Mapping[str, Any]


class Prepared:
    """On SQLite it goes straight to the driver: SQLAlchemy's work for one execution costs ten
    times SQLite's own.

    `build` makes the statement for a dialect. `columns` are those that it takes from the values:
    by default all for an INSERT, and none for an UPDATE.
    """

    def __init__(self, build: Callable[[str], Any], columns: Sequence[str] | None = None) -> None:
        self._statement = cache(build)
        self._columns = columns
        self._sql = ""
        self._constants: dict[str, Any] = {}
        self._json: list[str] = []

    def changes(self, conn: Connection, values: Values) -> int:
        """How many rows it changed."""
        count: int = self._execute(conn, values).rowcount
        return count

    def rows(self, conn: Connection, values: Values) -> list[tuple[Any, ...]]:
        return list(map(tuple, self._execute(conn, values)))

    def each(self, conn: Connection, rows: Sequence[Values]) -> None:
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
