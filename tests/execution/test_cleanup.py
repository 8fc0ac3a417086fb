import pytest
from sqlalchemy import func, select

from tenuto import Agent, Budget, RunFailed, budgets, runs, tool
from tenuto.journal.database import database
from tenuto.journal.db import tables
from tenuto.runs.cleanup import prune
from tenuto.testing import call
from tests.support.provider_server import MODELS, Say


@tool(approval=True)
def pay() -> str:
    return "paid"


async def rows_in(table):
    return await database().read(lambda conn: conn.scalar(select(func.count()).select_from(table)))


async def test_pruning_spares_unfinished_runs_their_content_and_the_bill(server):
    agent = Agent("support", model=MODELS["chat"], instructions="Be kind.", tools=[pay])
    team = Budget(1, name="team")
    await agent.run("Pay", budget=team, metadata={"user": 1})
    server.respond = lambda seen: "Paid." if seen.tool_results else Say(calls=[("pay", {})])
    waiting = await agent.run("Pay", budget=team)

    assert (await prune(3600), await prune(0, dry_run=True), await prune(0)) == (0, 1, 1)

    assert [run.id for run in await runs.list()] == [waiting.id]
    request = await waiting.request("turn:1")
    assert (request.instructions, request.messages[0].text) == ("Be kind.", "Pay")
    assert (await waiting.approve()).output == "Paid."
    assert await prune(0) == 1
    assert (await budgets.list())[0].spent == (await budgets.costs())[0].cost == server.bill
    emptied = (tables.runs, tables.nodes, tables.blobs, tables.labels)
    assert [await rows_in(table) for table in emptied] == [0, 0, 0, 0]
    assert await rows_in(tables.budgets) == 1


async def test_a_conversation_is_pruned_whole_or_not_at_all(fake):
    agent = Agent("support", tools=[pay])
    fake(agent, ValueError("down"), call(pay))
    with pytest.raises(RunFailed):
        await agent.run("Hi", conversation="c")
    latest = await agent.run("Pay", conversation="c")

    assert await prune(0) == 0
    await latest.cancel()
    assert await prune(0) == 2
