"""Budgets as a run meets them."""

import asyncio
import time
from decimal import Decimal

import pytest
from sqlalchemy import select

from tenuto import Agent, Budget, BudgetExceeded, ConfigError
from tenuto.journal.database import database
from tenuto.journal.db.tables import budgets
from tenuto.pricing.limits import period_around
from tenuto.testing import FakeModel, call
from tests.support.ledger import (
    CENT,
    CENT_A_TOKEN,
    assert_nothing_held,
    costing,
    set_shared,
    shared,
)
from tests.support.processes import until


def spender(holds, costs, **settings):
    """An agent that makes one call. Both figures are cents."""

    async def reply(request):
        await asyncio.sleep(0.01)
        return costing(costs)

    model = FakeModel(reply, price=CENT_A_TOKEN)
    return Agent("spender", model=model, max_tokens=holds, **settings), model


async def test_a_cap_that_fits_one_call_lets_one_of_eight_first_callers_through():
    agent, model = spender(holds=10, costs=10)
    team = Budget(0.15, name="team")
    runs = (agent.run("Go", budget=team) for _ in range(8))
    ends = await asyncio.gather(*runs, return_exceptions=True)
    assert len(model.requests) == 1
    assert sum(isinstance(end, BudgetExceeded) for end in ends) == 7


async def test_calls_wait_for_holds_that_will_mostly_come_back(fake):
    child, model = spender(holds=30, costs=1)
    fake("parent", [call(child, task=str(n)) for n in range(10)], "Done.")
    run = await Agent("parent", tools=[child], max_tool_calls=10).run("Go", budget=1)
    assert [request.max_tokens for request in model.requests] == [30] * 10
    assert run.cost == Decimal("0.10")
    await assert_nothing_held()


async def test_a_run_gets_five_dollars_even_under_a_larger_shared_budget():
    agent, model = spender(holds=501, costs=1)
    run = await agent.run("Go", budget=[Budget(100, name="team"), Budget(calls=3)])
    assert model.requests[0].max_tokens == 500
    assert run.cost == (await cost_to("team"))


async def cost_to(name):
    return Decimal((await shared(name)).spent) / CENT / 100


async def test_a_definitions_budget_replaces_the_default_and_caps_a_larger_one():
    agent, _ = spender(holds=600, costs=1, budget=7)
    assert (await agent.run("Go")).status == "completed"
    agent, _ = spender(holds=600, costs=1, budget=1)
    with pytest.raises(BudgetExceeded, match="budget in the definition") as failed:
        await agent.run("Go", budget=10)
    raised, _ = spender(holds=600, costs=1, budget=7)
    assert (await (await raised.load(failed.value.run.id)).retry()).status == "completed"


async def test_the_budget_of_a_retry_is_the_new_total(fake):
    def ping() -> None: ...

    fake("looper", lambda request: costing(10, call(ping)), price=CENT_A_TOKEN)
    with pytest.raises(BudgetExceeded) as failed:
        await Agent("looper", tools=[ping], max_tokens=10).run("Go", budget=0.2)
    with pytest.raises(BudgetExceeded) as again:
        await failed.value.run.retry(budget=0.3)
    assert again.value.run.cost == Decimal("0.3")


@pytest.mark.parametrize(("per", "days"), [("day", {1}), ("month", {28, 29, 30, 31})])
async def test_a_new_period_starts_afresh(per, days):
    agent, _ = spender(holds=10, costs=10)
    team = Budget(0.1, calls=1, name="team", per=per)
    await agent.run("Go", budget=team)
    with pytest.raises(BudgetExceeded, match="shared budget 'team'") as failed:
        await agent.run("Go", budget=team)

    await set_shared("team", period_end=time.time() - 1)
    await failed.value.run.retry()
    account = await shared("team")
    assert (account.spent, account.calls) == (10 * CENT, 1)
    start, end = period_around(time.time(), per)
    assert (end - start) / 86_400 in days


async def test_a_hold_from_yesterday_still_counts_today(fake):
    team = Budget(0.15, name="team", per="day")
    second, model = spender(holds=10, costs=10)
    later = []

    async def past_midnight(request):
        await set_shared("team", period_end=time.time() - 1)
        later.append(asyncio.create_task(second.run("Go", budget=team, detach=True)))
        await until(lambda: has_rolled_over("team"))
        return costing(10)

    fake("first", past_midnight, price=CENT_A_TOKEN)
    await Agent("first", max_tokens=10).run("Go", budget=team)
    with pytest.raises(BudgetExceeded):
        await later[0]
    assert model.requests == []


async def has_rolled_over(name):
    end = select(budgets.c.period_end).where(budgets.c.name == name)
    return await database().read(lambda conn: conn.scalar(end)) > time.time()


async def test_a_stored_freeze_or_raise_wins_over_the_code():
    agent, model = spender(holds=10, costs=10)
    team = Budget(0.1, name="team")
    await agent.run("Go", budget=team)
    await set_shared("team", stored_cap=100 * CENT)
    await agent.run("Go", budget=team)
    await set_shared("team", frozen=True)
    with pytest.raises(BudgetExceeded, match="frozen"):
        await agent.run("Go", budget=Budget(50, name="team"))
    assert len(model.requests) == 2


async def test_naming_a_shared_budget_without_dollars_leaves_its_cap():
    agent, _ = spender(holds=10, costs=10)
    await agent.run("Go", budget=Budget(0.1, name="team"))
    with pytest.raises(BudgetExceeded):
        await agent.run("Go", budget=Budget(calls=100, name="team"))


async def test_a_shared_budget_keeps_its_period():
    agent, _ = spender(holds=1, costs=1)
    await agent.run("Go", budget=Budget(1, name="team"))
    with pytest.raises(ConfigError, match="stored with per='total'"):
        await agent.run("Go", budget=Budget(1, name="team", per="day"))


async def test_a_budget_named_by_both_run_and_agent_is_charged_once():
    team = Budget(1, name="team")
    agent, _ = spender(holds=10, costs=3, budget=team)
    assert (await agent.run("Go", budget=team)).cost == await cost_to("team") == Decimal("0.03")


async def test_a_bill_above_its_hold_is_recorded_and_flagged():
    agent, _ = spender(holds=10, costs=25)
    run = await agent.run("Go", budget=Budget(0.2, name="team"))
    assert run.tree.over_hold
    assert run.cost == await cost_to("team") == Decimal("0.25")
