"""From a database URL to an engine that is set up for the journal."""

import os
import sqlite3
import time
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError, OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeout

from tenuto.errors import ConfigError
from tenuto.journal.dialects import SCHEMA
from tenuto.redaction import keep_secret

DEFAULT_FOLDER = ".tenuto"
POOL_SIZE = 6
_BUSY_SECONDS = 20
_PASSING_SQLITE_ERRORS = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_PROTOCOL,
}
_URL_HELP = "TENUTO_DATABASE_URL must be sqlite:///FILE or postgresql://USER:PASSWORD@HOST/NAME"


def parse_url(text: str | None) -> URL:
    if text is None:
        return URL.create("sqlite", database=str(Path.cwd() / DEFAULT_FOLDER / "tenuto.db"))
    try:
        url = make_url(text.strip())
    except (ArgumentError, ValueError):
        raise ConfigError(f"{_URL_HELP}.") from None
    backend = url.get_backend_name()
    if backend in ("postgres", "postgresql"):
        if "@" in (url.host or ""):  # The rest of the password would show up as the host.
            raise ConfigError(f"{_URL_HELP}. Write an '@' in the password as %40.")
        if not url.database:
            raise ConfigError(f"{_URL_HELP}. The database's name is missing.")
        if "password" in url.query:  # Libraries hide a password only in its usual place.
            password = url.normalized_query["password"][-1]
            url = url.difference_update_query(["password"]).set(
                username=url.username or "", password=password
            )
        keep_secret(url.password)
        return url.set(drivername="postgresql+psycopg")
    if backend != "sqlite" or url.database in (None, "", ":memory:"):
        raise ConfigError(f"{_URL_HELP}. Runs are kept in a file or on a server, not in memory.")
    return URL.create("sqlite", database=str(Path(url.database or "").expanduser().absolute()))


def printable(url: URL) -> str:
    return url.set(drivername=url.get_backend_name(), query={}).render_as_string()


def open_engine(url: URL) -> Engine:
    return _sqlite(url) if url.drivername == "sqlite" else _postgresql(url)


def is_passing(error: BaseException) -> bool:
    """Whether the same transaction may succeed if it is tried again."""
    if not isinstance(error, DBAPIError):
        return isinstance(error, PoolTimeout)
    if isinstance(error.orig, sqlite3.Error):
        return getattr(error.orig, "sqlite_errorcode", 0) & 0xFF in _PASSING_SQLITE_ERRORS
    past_a_limit = (getattr(error.orig, "sqlstate", None) or "").startswith("54")
    return error.connection_invalidated or (
        isinstance(error, OperationalError) and not past_a_limit
    )


def is_conflict(error: BaseException) -> bool:
    """Whether a transaction lost to another one, on a database that is well."""
    return (getattr(getattr(error, "orig", None), "sqlstate", None) or "").startswith("40")


def _sqlite(url: URL) -> Engine:
    _create_private(Path(url.database or ""))
    engine = create_engine(
        url,
        connect_args={"timeout": _BUSY_SECONDS, "isolation_level": None},
        pool_size=POOL_SIZE,
        max_overflow=-1,
        hide_parameters=True,
    )
    event.listen(engine, "connect", _configure_sqlite)
    event.listen(engine, "begin", _begin_sqlite)
    return engine


def _create_private(file: Path) -> None:
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Closing any descriptor of an open database would drop this process's locks on it.
    if not file.exists():
        os.close(os.open(file, os.O_CREAT | os.O_RDWR, 0o600))
        if file.parent.name == DEFAULT_FOLDER:
            (file.parent / ".gitignore").write_text("*\n")


def _configure_sqlite(connection: sqlite3.Connection, _: Any) -> None:
    # Switching to WAL does not wait for other processes as ordinary statements do.
    give_up = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            break
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > give_up:
                raise
            time.sleep(0.01)
    connection.execute("PRAGMA synchronous = FULL")
    connection.execute("PRAGMA foreign_keys = ON")


def _begin_sqlite(conn: Connection) -> None:
    """Writers take the lock at once: a transaction that upgrades later fails without waiting."""
    reading = conn.get_execution_options().get("reading")
    driver: Any = conn.connection.dbapi_connection
    try:
        driver.execute("BEGIN" if reading else "BEGIN IMMEDIATE")
    except sqlite3.OperationalError as error:
        raise OperationalError("BEGIN", None, error) from None


def _postgresql(url: URL) -> Engine:
    try:
        engine = create_engine(
            url.update_query_dict(
                {"connect_timeout": "5", "tcp_user_timeout": "15000", **url.query}
            ),
            pool_size=POOL_SIZE,
            max_overflow=POOL_SIZE,
            hide_parameters=True,
            execution_options={"schema_translate_map": {None: SCHEMA}},
        )
    except ImportError:
        raise ConfigError("PostgreSQL needs its extra: pip install 'tenuto[postgres]'.") from None
    event.listen(engine, "connect", _configure_postgresql)
    return engine


def _configure_postgresql(connection: Any, _: Any) -> None:
    # A process that stalls inside a transaction must not keep a shared budget locked.
    connection.execute("SET idle_in_transaction_session_timeout = '5s'")
    connection.commit()
