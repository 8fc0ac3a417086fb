import pytest
from sqlalchemy import event, select
from sqlalchemy.exc import OperationalError

from tenuto import Agent, Attachment, BudgetExceeded, RunFailed
from tenuto.journal.database import database
from tenuto.journal.db.tables import blobs, metadata
from tenuto.testing import call, fail
from tests.support.ledger import CENT_A_TOKEN


def read(page: int) -> str:
    return f"{page:05}" * 2000


async def stored_bytes():
    tables = metadata.tables.values()
    rows = await database().read(lambda c: [r for t in tables for r in c.execute(select(t))])
    return sum(len(str(value)) for row in rows for value in row)


@pytest.mark.sqlite_only
async def test_twice_the_turns_take_twice_the_space(fake):
    sizes = [0]
    for turns in 100, 200:
        fake("reader", *(call(read, page=turns * 10 + n) for n in range(turns - 1)), "Done.")
        reader = Agent("reader", instructions="Read. " * 2000, tools=[read], max_steps=turns)
        await reader.run("Go")
        sizes.append(await stored_bytes() - sum(sizes))
    assert sizes[1] < 100 * 13_000
    assert 1.9 < sizes[2] / sizes[1] < 2.1


async def test_every_request_can_be_shown_as_it_was_sent_across_a_deploy(fake):
    model = fake("reader", call(read, page=1), fail(retryable=False), call(read, page=2), "x", 3)
    prompt = ["Read \0 this.", Attachment(b"\xff", "image/png")]
    with pytest.raises(RunFailed):
        await Agent("reader", instructions="Old.", tools=[read], output=int).run(prompt, id="r")
    newer = Agent("reader", instructions="New.", tools=[read], output=int, max_steps=4)
    run = await (await newer.load("r")).retry()

    shown = [await run.request(turn.path, turn.attempt) for turn in run.tree.children]
    assert shown == model.requests
    assert [request.instructions for request in shown] == ["Old."] * 2 + ["New."] * 3


async def test_a_request_that_was_refused_is_not_stored(fake):
    fake("reader", "Done.", price=CENT_A_TOKEN)
    with pytest.raises(BudgetExceeded) as failed:
        await Agent("reader", instructions="Unsent.").run("Go", budget=0)
    texts = await database().read(lambda conn: conn.scalars(select(blobs.c.text)).all())
    assert texts == ['"Go"']
    run = await failed.value.run.retry(budget=50)
    assert (await run.request("turn:1")).instructions == "Unsent."


async def test_a_write_that_fails_after_a_tool_is_repeated_and_the_tool_is_not(fake):
    paid, failures = [], []

    def drop_connection(conn):
        if paid and not failures:
            failures.append(conn)
            raise OperationalError("COMMIT", None, OSError("Gone"), connection_invalidated=True)

    def pay() -> str:
        paid.append(1)
        return "Paid."

    event.listen(database().engine, "commit", drop_connection)
    fake("clerk", call(pay), "Done.")
    agent = Agent("clerk", tools=[pay])
    run = await agent.load((await agent.run("Go")).id)
    assert (len(failures), paid, run.tool_results[0].result) == (1, [1], "Paid.")
