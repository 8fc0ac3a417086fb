"""Conversations, each of which is the runs that name it."""

from sqlalchemy import Connection, func, select

from tenuto.journal.db.tables import budgets, runs


def newest(
    conn: Connection, prefix: str, limit: int, offset: int
) -> list[tuple[str, int, int, float, float]]:
    """Each one's id, turns, cost, and the times of its first and last message."""
    last = func.max(runs.c.created_at)
    query = (
        select(runs.c.conversation, func.count(), func.sum(budgets.c.spent))
        .add_columns(func.min(runs.c.created_at), last)
        .join(budgets, budgets.c.key == "run:" + runs.c.id)
        .where(runs.c.conversation.is_not(None))
        .where(func.substr(runs.c.conversation, 1, len(prefix)) == prefix)
        .group_by(runs.c.conversation)
        .order_by(last.desc())
    )
    rows = conn.execute(query.limit(limit).offset(offset))
    return [(name, turns, int(cost), first, latest) for name, turns, cost, first, latest in rows]
