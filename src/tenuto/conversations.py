"""The histories that `conversation=` keeps."""

import builtins
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from itertools import islice
from typing import Any

from tenuto.agents.given_history.lists import MAX_MESSAGES, begins_turn, read_messages
from tenuto.agents.history import messages_of
from tenuto.checks import check_label, check_limit, check_page
from tenuto.errors import InputError
from tenuto.execution import current_scope, in_thread, sync_version
from tenuto.journal.database import database
from tenuto.journal.queries import history, listing
from tenuto.journal.runs import RunRecord, imports
from tenuto.messages import MESSAGES, Message
from tenuto.nodes import Blob, kinds
from tenuto.pricing import to_usd
from tenuto.runs.cleanup import erase_conversation
from tenuto.runs.launch import checked_metadata

__all__ = ["Conversation", "add", "delete", "list", "messages"]


@dataclass(frozen=True)
class Conversation:
    """A summary of one conversation."""

    id: str
    """The `conversation=` that its messages were sent with."""
    turns: int
    """How many messages it has been sent. Each is a run, and an `add` counts as one."""
    cost: Decimal
    """The dollars that those runs have spent."""
    created_at: datetime
    """When the first message was sent, in UTC."""
    updated_at: datetime
    """When the latest message was sent, in UTC."""


async def add(
    conversation: str,
    messages: Iterable[Message | Mapping[str, Any] | Any],
    *,
    id: str | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> str | None:
    """Put messages at the end of a conversation's history. No model is called.

    They are saved as one run, after any message that is under way. No middleware sees them.

    Args:
        conversation: The conversation's id. It need not exist yet.
        messages: Dicts of role and content in OpenAI's or Anthropic's form, or what `messages`
            returns. At most 100,000 at a time, which take at most 32 MB as JSON.
        id: Names the run. Adding the same messages under the same id again does nothing.
        metadata: As for a run, so that `runs.delete(metadata=...)` finds it. Inside a run, it
            also has that run's.

    Returns:
        The id of the run, or None if there was nothing to add.

    Raises:
        InputError: A message cannot be read, or there are too many. Nothing has been saved.
    """
    check_label(conversation, "A conversation's id")
    run_id = secrets.token_hex(8) if id is None else check_label(id, "id=")
    scope = current_scope.get()
    labels = (scope.walk.run.metadata if scope else {}) | checked_metadata(metadata or {})
    if isinstance(messages, str | bytes | Mapping) or not isinstance(messages, Iterable):
        raise InputError(f"conversations.add takes a list, not {type(messages).__name__}.")
    if not (prepared := await in_thread(_as_blobs, [*islice(messages, MAX_MESSAGES + 1)])):
        return None
    run = RunRecord(
        id=run_id,
        root_id=run_id,
        name=kinds.IMPORT,
        kind=kinds.IMPORT,
        input=prepared[0].hash,
        options={},
        metadata=labels,
        conversation=conversation,
    )
    await database().write(imports.create, run, *prepared)
    return run_id


def _as_blobs(items: builtins.list[Any]) -> tuple[Blob, Blob] | None:
    """An import's input and output: the messages, and how many of them and of turns there are."""
    if not (read := read_messages(items)):
        return None
    counts = {"messages": len(read), "turns": max(sum(map(begins_turn, read)), 1)}
    return Blob.of([*map(MESSAGES.dump, read)], "The history"), Blob.of(counts)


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


add_sync = sync_version(add)
list_sync = sync_version(list)
messages_sync = sync_version(messages)
delete_sync = sync_version(delete)
