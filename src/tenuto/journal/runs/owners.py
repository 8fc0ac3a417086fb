"""Leases. A process holds all its runs with one row, which it keeps renewing."""

from collections.abc import Collection
from typing import Any

from sqlalchemy import ColumnElement, Connection, delete, exists, func, or_, select

from tenuto.journal.db.dialects import database_age, database_now, insert_or_update
from tenuto.journal.db.tables import owners
from tenuto.settings import settings

_KEPT_SECONDS = 86_400


def renew(conn: Connection, owner: str, seconds: float) -> None:
    """Create this lease, or extend it to `seconds` from now. With 0, it ends now."""
    insert_or_update(conn, owners, {"id": owner}, alive_until=database_now() + seconds)


def is_alive(owner: Any) -> ColumnElement[bool]:
    """Whether this lease is current, as SQL.

    After a database restart, every owner is given one lease's time in which to renew.
    """
    restarted = database_age() < settings().lease_seconds
    # A lease that reaches further was renewed while the clock was wrong.
    until, reach = owners.c.alive_until, max(_KEPT_SECONDS, 2 * settings().lease_seconds)
    is_current = (until > database_now()) & (until < database_now() + reach)
    return exists().where(owners.c.id == owner, or_(is_current, restarted))


def holds_lease(conn: Connection, owner: str | None) -> bool:
    return owner is not None and bool(conn.scalar(select(is_alive(owner))))


def dead_among(conn: Connection, candidates: Collection[str]) -> list[str]:
    return [owner for owner in candidates if not holds_lease(conn, owner)]


def lapses(conn: Connection) -> tuple[int, float | None]:
    """How many leases have lapsed, and when the latest did. Any new lapse changes the pair."""
    lease = owners.alias("lease")
    lapsed = select(func.count(), func.max(lease.c.alive_until)).where(~is_alive(lease.c.id))
    count, latest = conn.execute(lapsed).one()
    return count, latest


def delete_expired(conn: Connection) -> None:
    """Delete the leases that lapsed more than a day ago."""
    conn.execute(delete(owners).where(owners.c.alive_until < database_now() - _KEPT_SECONDS))
