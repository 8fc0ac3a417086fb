"""Leases. A process holds all its runs with one row, which it keeps renewing."""

from typing import Any

from sqlalchemy import ColumnElement, Connection, delete, exists, or_, select

from tenuto.journal.dialects import database_age, database_now, upsert
from tenuto.journal.tables import owners
from tenuto.settings import settings

_FORGET_SECONDS = 86_400


def renew(conn: Connection, owner: str, seconds: float, is_worker: bool) -> None:
    values = {"alive_until": database_now() + seconds, "is_worker": is_worker}
    insert = upsert(conn.dialect.name, owners).values(id=owner, **values)
    conn.execute(insert.on_conflict_do_update(index_elements=["id"], set_=values))


def is_alive(owner: Any) -> ColumnElement[bool]:
    """After a database restart, everyone gets a full lease in which to show up."""
    restarted = database_age() < settings().lease_seconds
    return exists().where(
        owners.c.id == owner, or_(owners.c.alive_until > database_now(), restarted)
    )


def holds_lease(conn: Connection, owner: str | None) -> bool:
    return owner is not None and bool(conn.scalar(select(is_alive(owner))))


def dead_workers(conn: Connection) -> list[str]:
    dead = owners.alias("dead")
    return list(conn.scalars(select(dead.c.id).where(dead.c.is_worker, ~is_alive(dead.c.id))))


def forget(conn: Connection, owner: str) -> None:
    """Drop this owner if its lease has lapsed, along with any that are long gone."""
    lapsed = (owners.c.id == owner) & (owners.c.alive_until <= database_now())
    long_gone = ~owners.c.is_worker & (owners.c.alive_until < database_now() - _FORGET_SECONDS)
    conn.execute(delete(owners).where(lapsed | long_gone))
