"""Deleting and pruning conversations at awkward moments."""

import asyncio
import contextlib
import time

import pytest

from tenuto import Agent, Budget, InputError, Price, budgets, conversations, runs
from tenuto.journal.database import database
from tenuto.journal.deletion import pruning, rows
from tenuto.runs.cleanup import prune
from tenuto.testing import FakeModel, call
from tests.support.processes import spawned, until

pytestmark = pytest.mark.both_databases


async def test_a_cancelled_turn_is_kept_until_its_tool_has_ended(fake):
    begun, may_end = asyncio.Event(), asyncio.Event()

    async def ship() -> str:
        begun.set()
        await may_end.wait()
        return "shipped"

    agent = Agent("support", tools=[ship])
    fake(agent, call(ship))
    turn = asyncio.create_task(agent.run("Ship it.", id="turn", conversation="c"))
    await begun.wait()
    await (await runs.load("turn")).cancel()

    try:
        with pytest.raises(InputError, match="not over"):
            await conversations.delete("c")
        assert await prune(0) == 0
    finally:
        may_end.set()

    assert (await turn).status == "cancelled"
    await conversations.delete("c")
    assert await runs.list() == []


async def hang_in_a_call():
    model = FakeModel(lambda request: asyncio.Future(), price=Price(input=1, output=1))
    team = Budget(1, name="team")
    await Agent("support", model=model).run("Hi", id="turn", conversation="c", budget=team)


async def test_a_cancelled_turn_whose_process_died_is_deleted_and_its_hold_booked():
    async def held():
        return sum(budget.held for budget in await budgets.list())

    async def is_deleted():
        with contextlib.suppress(InputError):
            await conversations.delete("c")
            return True

    with spawned(hang_in_a_call, lease_seconds=1):
        hold = await until(held)
        await (await runs.load("turn")).cancel()

    await until(is_deleted)
    (team,) = await budgets.list()
    assert (team.held, team.estimated) == (0, hold)


async def test_a_prune_that_is_cut_short_leaves_no_half_of_a_conversation(fake, monkeypatch):
    agent = Agent("support")
    fake(agent, lambda request: "Hello.")
    for conversation in "aba":
        await agent.run("Hi", conversation=conversation)
    monkeypatch.setattr(rows, "BATCH", 1)

    await database().write(pruning.delete_old, time.time())

    assert [each.id for each in await conversations.list()] == ["b"]
