"""Whether a call may begin now, money aside: by its server's state, and by its rate limits."""

import time
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, case, func, select

from tenuto.journal.db.dialects import lock_name
from tenuto.journal.db.tables import nodes
from tenuto.journal.ledger import servers
from tenuto.journal.ledger.holds import Crowded
from tenuto.nodes import Node
from tenuto.pricing.margins import Margin

IS_OPEN = nodes.c.open_hold.is_not(None)
"""Selects the calls in flight."""

_TOKENS = case(
    (IS_OPEN | nodes.c.estimated, nodes.c.held_tokens),
    else_=nodes.c.input_tokens + nodes.c.output_tokens,
)


@dataclass(frozen=True)
class Terms:
    """The conditions on which a call is to begin."""

    max_concurrent: int | None
    per_minute: int | None
    tokens_per_minute: int | None
    is_known_server: bool
    margin: Margin
    """The server's margin as the caller last saw it, by which it has worked out the hold."""
    probe_delay: float
    """The seconds for which, at the end of a pause, other calls are offered the probe first."""


@dataclass(frozen=True)
class Paused:
    """The server keeps leaving calls with unknown outcomes, and this call is not its next probe."""

    seconds: float
    """Until a probe may be sent, or 0 if one is under way."""


def check(conn: Connection, call: Node, terms: Terms) -> Margin | Paused | Crowded | None:
    """What keeps the call from beginning. A `Margin` is the one to try again with."""
    return _check_rate(conn, call, terms) or _check_server(conn, call, terms)


def _check_server(conn: Connection, call: Node, terms: Terms) -> Margin | Paused | Crowded | None:
    if call.server is None:
        return None
    server = servers.find(conn, call.server)
    if call.hold and (server.is_failing or not (server.has_answered or terms.is_known_server)):
        server = servers.lock(conn, call.server)
        is_busy = _sum(conn, func.count(), IS_OPEN, nodes.c.server == call.server) > 0
        if server.is_failing:
            left = server.paused_until - time.time()
            # A pause that ends further off than any can was set by a wrong clock.
            left = left + terms.probe_delay if left <= servers.LONGEST_PAUSE else 0
            if is_busy or left > 0:
                return Paused(max(left, 0))
        elif is_busy and not (server.has_answered or terms.is_known_server):
            return Crowded()
    return None if server.margin == terms.margin else server.margin


def _check_rate(conn: Connection, call: Node, terms: Terms) -> Crowded | None:
    if not (terms.max_concurrent or terms.per_minute or terms.tokens_per_minute):
        return None
    lock_name(conn, f"quota:{call.quota}")
    # Another machine's clock may be a little ahead. A call from further on had a wrong one.
    now = time.time()
    is_recent = nodes.c.started_at.between(now - 60, now + 60) & nodes.c.model.is_not(None)
    for limit, measure, counted, needed in (
        (terms.max_concurrent, func.count(), IS_OPEN, 1),
        (terms.per_minute, func.count(), is_recent, 1),
        (terms.tokens_per_minute, func.sum(_TOKENS), is_recent, call.held_tokens or 0),
    ):
        used = limit and _sum(conn, measure, counted, nodes.c.quota == call.quota)
        # A call that is larger than the limit has a minute to itself.
        if limit and used and used + needed > limit:
            return Crowded()
    return None


def _sum(conn: Connection, measure: ColumnElement[Any], *where: ColumnElement[bool]) -> int:
    return int(conn.scalar(select(measure).select_from(nodes).where(*where)) or 0)
