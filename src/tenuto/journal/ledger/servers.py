"""What calls have shown about each model's server: what it bills, and whether it is answering."""

import time
from dataclasses import asdict, astuple, dataclass
from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Connection,
    Double,
    Integer,
    Table,
    Text,
    bindparam,
    select,
    update,
)

from tenuto.journal.db.dialects import upsert
from tenuto.journal.db.prepared import Prepared
from tenuto.journal.db.tables import metadata, required
from tenuto.pricing.margins import NO_MARGIN, Margin

FAILURES_BEFORE_PAUSE = 3
LONGEST_PAUSE = 120

servers = Table(
    "tenuto_servers",
    metadata,
    Column("key", Text, primary_key=True),
    required("has_answered", Boolean),
    required("failures", Integer),
    required("pause", Double),
    required("paused_until", Double),
    required("input_tokens", BigInteger),
    required("output_tokens", BigInteger),
    required("fee", BigInteger),
    required("markup", Double),
)


@dataclass(frozen=True)
class Server:
    """One model at one address and price."""

    has_answered: bool = False
    failures: int = 0
    """How many calls in a row have had an unknown outcome."""
    pause: float = 0
    """The seconds between the last of those and the next probe, once there are enough."""
    paused_until: float = 0
    margin: Margin = NO_MARGIN

    @property
    def is_failing(self) -> bool:
        return self.failures >= FAILURES_BEFORE_PAUSE


_this = servers.c.key == bindparam("server")
_FIND = Prepared(lambda _: select(*list(servers.c)[1:]).where(_this))
_ANSWERED = Prepared(
    lambda _: (
        update(servers)
        .where(_this, (servers.c.failures > 0) | ~servers.c.has_answered)
        .values(has_answered=True, failures=0, pause=0)
    )
)


def find(conn: Connection, key: str) -> Server:
    for has_answered, failures, pause, until, *margin in _FIND.rows(conn, {"server": key}):
        return Server(bool(has_answered), failures, pause, until, Margin(*margin))
    return Server()


def record_answer(conn: Connection, key: str) -> None:
    """Note an answer. This changes and locks nothing unless the server was new or failing."""
    _ANSWERED.changes(conn, {"server": key})


def widen_margin(conn: Connection, key: str, margin: Margin) -> None:
    _change(conn, key, **asdict(lock(conn, key).margin | margin))


def record_failure(conn: Connection, key: str, began: float, first_pause: float) -> None:
    """Count an unknown outcome. After a few the server is paused, for twice as long per probe."""
    server, now = lock(conn, key), time.time()
    failures, pause, until = server.failures + 1, server.pause, server.paused_until
    was_probe = server.is_failing and not began < until <= now + LONGEST_PAUSE
    if was_probe or failures == FAILURES_BEFORE_PAUSE:
        pause = min(max(2 * pause, first_pause), LONGEST_PAUSE)
        until = now + pause
    _change(conn, key, failures=failures, pause=pause, paused_until=until)


def lock(conn: Connection, key: str) -> Server:
    """`find`, with the row created if need be, and locked until the transaction ends."""
    *state, margin = astuple(Server())
    insert = upsert(conn.dialect.name, servers).values((key, *state, *margin))
    conn.execute(insert.on_conflict_do_update(index_elements=["key"], set_={"key": key}))
    return find(conn, key)


def _change(conn: Connection, key: str, **values: Any) -> None:
    conn.execute(update(servers).where(servers.c.key == key).values(values))
