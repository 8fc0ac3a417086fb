"""The histories that `conversation=` keeps."""

import builtins
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal

from tenuto.agents.history import messages_of
from tenuto.checks import check_label, check_limit, check_page
from tenuto.errors import InputError
from tenuto.execution import sync_version
from tenuto.journal.database import database
from tenuto.journal.queries import history, listing
from tenuto.messages import Message
from tenuto.pricing import to_usd
from tenuto.runs.cleanup import erase_conversation

__all__ = ["Conversation", "delete", "list", "messages"]


@dataclass(frozen=True)
class Conversation:
    """A summary of one conversation."""

    id: str
    """The `conversation=` that its messages were sent with."""
    turns: int
    """How many messages it has been sent. Each is a run."""
    cost: Decimal
    """The dollars that those runs have spent."""
    created_at: datetime
    """When the first message was sent, in UTC."""
    updated_at: datetime
    """When the latest message was sent, in UTC."""


async def list(
    *, prefix: str = "", limit: int = 100, offset: int = 0
) -> builtins.list[Conversation]:
    """List conversations, the most recently used first.

    Args:
        prefix: Keeps only those whose id begins with this, such as "user:17:" for one user's.
        limit: The most to return.
        offset: How many to skip, for later pages.
    """
    page = check_page(limit, offset)
    rows = await database().read(
        listing.conversations, prefix and check_label(prefix, "A prefix"), *page
    )
    return [
        Conversation(name, turns, to_usd(cost), *(datetime.fromtimestamp(t, UTC) for t in times))
        for name, turns, cost, *times in rows
    ]


async def messages(id: str, *, turns: int | None = None) -> builtins.list[Message]:
    """Return the history that a conversation's next message would be sent with, oldest first.

    Args:
        id: The conversation's id. An unknown one has no messages.
        turns: Keeps only so many of the latest turns. By default, all.
    """
    most = check_limit(turns, "turns")
    name = check_label(id, "A conversation's id")
    return messages_of(await database().read(history.turns_of, name, None, most))


async def delete(id: str) -> None:
    """Delete a conversation's runs and what was said in them. Shared budgets keep what it spent.

    On SQLite, the text is gone from the database's files by the time this returns. Runs that its
    messages detached go too, if they have ended and have no metadata of their own. To delete work
    that is under way, use `runs.delete(conversation=id)`.

    Args:
        id: The conversation's id.

    Raises:
        InputError: If one of its runs has not ended, or still has a call in flight.
        DatabaseError: If the text could not be erased from SQLite's files. Repeat the call.
    """
    if not await erase_conversation(database(), check_label(id, "A conversation's id")):
        raise InputError(
            f"The conversation {id!r} has a run that is not over. "
            "Cancel that first, and let its calls under way end."
        )


list_sync = sync_version(list)
messages_sync = sync_version(messages)
delete_sync = sync_version(delete)
