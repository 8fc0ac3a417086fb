"""The application whose runs are kept in the databases beside this file.

To add one for a release: python -m tests.journal.stored.shop tests/journal/stored/VERSION.db
"""

import asyncio
import contextlib
import sqlite3
import sys
from decimal import Decimal

from pydantic import BaseModel

from tenuto import Agent, Attachment, Budget, Price, RunFailed, Step, Workflow, configure, tool
from tenuto.journal.database import close_all
from tenuto.testing import Fakes, call, fail

PRICE = Price(input=1, output=5)
TEAM = Budget(10, name="team")


class Decision(BaseModel):
    refunded: Decimal


@tool(approval=True)
def issue_refund(amount: Decimal) -> str:
    return f"paid {amount}"


refunds = Agent("refunds", instructions="Be fair.", tools=[issue_refund], output=Decision)
support = Agent("support", tools=[refunds])
legal, writer = Agent("legal"), Agent("writer")


async def file_it(state) -> str:
    return (await writer.run(f"File {state['legal']} for {state['paid']}")).output


review = (
    Workflow("review")
    .parallel(Step(legal, "Check {{ input }}"), Step(support, "Refund {{ input }}"))
    .await_human("sign_off", schema=bool)
    .await_event("paid", schema=int)
    .step(file_it)
)


async def write(fake):
    fake(legal, "lawful", price=PRICE)
    fake(refunds, call(issue_refund, amount="12.50"), price=PRICE)
    fake(support, "Hello.", "Seen.", call(refunds, task="Refund it"), price=PRICE)
    fake(writer, fail("Out of credit.", retryable=False), price=PRICE)

    await support.run(["Hi.", Attachment(b"\xff", "image/png")], id="completed", conversation="c")
    with contextlib.suppress(RunFailed):
        await Workflow("chain").step(support).step(writer).run("Look.", id="failed", budget=TEAM)
    waiting = await review.run("order 7", id="waiting", budget=TEAM, metadata={"shop": "uk"})
    await waiting.send("paid", 39)
    await legal.start("Later.", id="queued")


if __name__ == "__main__":
    configure(database_url=f"sqlite:///{sys.argv[1]}")
    with Fakes() as fakes:
        asyncio.run(write(fakes))
    close_all()
    with contextlib.closing(sqlite3.connect(sys.argv[1])) as file:
        file.executescript("PRAGMA journal_mode = DELETE; PRAGMA page_size = 512; VACUUM")
