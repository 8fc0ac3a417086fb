"""A conversation's messages whose senders have gone, having been told that they wait in line."""

from contextlib import suppress

from tenuto.errors import DefinitionChanged
from tenuto.execution.host import Host
from tenuto.journal.database import Database
from tenuto.journal.queries import listing
from tenuto.journal.runs import records
from tenuto.journal.runs.records import RunRecord
from tenuto.runs import driver


async def left_behind(db: Database, run: RunRecord) -> list[RunRecord]:
    """Ask before `run` ends. After that they look like messages whose senders are still there."""
    if run.conversation is None:
        return []
    wanted = listing.Filter(name=run.name, conversation=run.conversation, status="waiting")
    found = await db.read(listing.newest, wanted, None)
    messages = [message for message, *_ in found if message.blocked and message.queue is None]
    return sorted(messages, key=lambda message: message.turn or 0)


async def serve(db: Database, messages: list[RunRecord], host: Host) -> None:
    """Walk each whose turn has come, up to one that only its sender can."""
    for message in messages:
        if host.is_stopping or not driver.may_stand_in(host, message):
            return
        with suppress(DefinitionChanged):  # The next message drops it.
            await driver.stand_in(db, await db.read(records.get, message.id), host)
