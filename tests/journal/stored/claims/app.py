"""An application with unions, outputs that have no annotation, and calls from plain Python.

To add its database for a release, with that release installed:
python -m tests.journal.stored.claims.app tests/journal/stored/claims/VERSION.db
"""

import asyncio
import contextlib
import sqlite3
import sys
from decimal import Decimal

from pydantic import BaseModel, SecretStr

from tenuto import Agent, Workflow, configure, tool
from tenuto.journal.database import close_all
from tenuto.testing import Fakes


class Pay(BaseModel):
    amount: Decimal


class Refuse(BaseModel):
    reason: str


class Defer(BaseModel):
    reason: str


Ruling = Pay | Refuse | Defer
assessor = Agent("assessor", output=Ruling)
clerk = Agent("clerk")
paid = []


def rule() -> Ruling:
    return Refuse(reason="late")


@tool(approval=True)
async def transfer(amount: Decimal) -> Ruling:
    paid.append(amount)
    return Pay(amount=amount)


async def settle(claim: Pay) -> list:
    letter = await clerk.run({"days": range(3), "pin": SecretStr("1234")}, deps="acme")
    filing = await clerk.run("File it.", detach=True)
    return [letter.output, filing.output, await transfer(claim.amount)]


claims = (
    Workflow("claims", input=Ruling)
    .step(rule)
    .step(assessor, "Assess.")
    .step(lambda: {1: Decimal("10")}, name="rates")
    .map(settle, over=lambda state: [state.input], name="settled")
    .await_event("appeal", schema=Ruling)
    .await_human("review", schema=Ruling)
)


async def write(fake):
    fake(assessor, Pay(amount=Decimal("12.50")))
    fake(clerk, "Written.", "Filed.")
    run = await claims.run(Pay(amount=Decimal("12.50")), id="claim", metadata={"tenant": "acme"})
    await run.send("appeal", Pay(amount=Decimal(3)))


if __name__ == "__main__":
    configure(database_url=f"sqlite:///{sys.argv[1]}")
    with Fakes() as fakes:
        asyncio.run(write(fakes))
    close_all()
    with contextlib.closing(sqlite3.connect(sys.argv[1])) as file:
        file.executescript("PRAGMA journal_mode = DELETE; PRAGMA page_size = 512; VACUUM")
