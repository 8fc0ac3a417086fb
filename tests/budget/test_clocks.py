"""Daily and monthly budgets under clocks that are wrong, or that disagree."""

import asyncio
import time
from contextlib import suppress
from decimal import Decimal

import pytest

from tenuto import Agent, Budget, BudgetExceeded, budgets, prune
from tenuto.testing import FakeModel
from tests.support.ledger import CENT_A_TOKEN, assert_nothing_held, costing

DAY = 86_400
NEW_YEAR = 2_524_608_000  # 2050, in UTC. A day and a month both begin.


@pytest.fixture
def set_clock(monkeypatch):
    """Takes seconds since `NEW_YEAR`. The clock ticks on from there."""
    real = time.time

    def set_to(seconds):
        offset = NEW_YEAR + seconds - real()
        monkeypatch.setattr(time, "time", lambda: real() + offset)

    return set_to


def spender(reply=lambda request: costing(10)):
    return Agent("spender", model=FakeModel(reply, price=CENT_A_TOKEN), max_tokens=10)


async def calls_allowed(budget, tries=4):
    allowed = 0
    with suppress(BudgetExceeded):
        while allowed < tries:
            await spender().run("Go", budget=budget, detach=True)
            allowed += 1
    return allowed


@pytest.mark.parametrize(
    ("budget", "error", "period"),
    [
        (Budget(0.3, name="team", per="day"), 365 * DAY, DAY),
        (Budget(0.3, name="team", per="day"), -365 * DAY, DAY),
        (Budget(calls=3, name="team", per="month"), 365 * DAY, 31 * DAY),
    ],
)
async def test_a_call_at_the_wrong_time_neither_wipes_the_spending_nor_stops_the_reset(
    set_clock, budget, error, period
):
    allowed = []
    for moment, tries in (0, 2), (error, 1), (0, 4), (period, 4):
        set_clock(moment + 3600)
        allowed.append(await calls_allowed(budget, tries))
    assert allowed == [2, 1, 1, 3]
    assert [(each.name, each.spent) for each in await budgets.list()] == [("team", Decimal("0.3"))]


@pytest.mark.parametrize("per", ["day", "month"])
async def test_clocks_on_either_side_of_midnight_get_each_periods_money_once(set_clock, per):
    team, allowed = Budget(0.3, name="team", per=per), {-100: 0, 100: 0}
    for moment in [-100, 100] * 5:
        set_clock(moment)
        allowed[moment] += await calls_allowed(team, tries=1)
        if sum(allowed.values()) == 4:
            await prune(0)
    assert allowed == {-100: 3, 100: 3}


@pytest.mark.both_databases
@pytest.mark.parametrize("per", ["day", "month"])
async def test_a_prune_with_the_clock_ahead_keeps_todays_spending(set_clock, per):
    team, allowed = Budget(calls=3, name="team", per=per), []
    for moment, tries in (0, 2), (365 * DAY, 1), (0, 4):
        set_clock(moment + 3600)
        allowed.append(await calls_allowed(team, tries))
        await prune(1000 * DAY)
    assert allowed == [2, 1, 1]


async def test_a_prune_forgets_all_but_each_budgets_last_62_periods(set_clock):
    busy, rare = (Budget(calls=1, name=name, per="day") for name in ("busy", "rare"))
    for day in range(64):
        set_clock(day * DAY + 3600)
        await calls_allowed([busy, rare] if day in (0, 63) else busy, tries=1)
    await prune(1000 * DAY)

    allowed = []
    for day, budget in (0, rare), (1, busy), (0, busy):
        set_clock(day * DAY + 3600)
        allowed.append(await calls_allowed(budget))
    assert allowed == [0, 0, 1]


@pytest.mark.parametrize("elsewhere", [-100, 365 * DAY])
async def test_a_call_is_booked_to_its_own_day_though_another_clock_came_between(
    set_clock, elsewhere
):
    team = Budget(0.3, name="team", per="day")

    async def reply(request):
        set_clock(elsewhere)
        assert await calls_allowed(team, tries=1) == 1
        set_clock(100)
        return costing(10)

    set_clock(100)
    await spender(reply).run("Go", budget=team)
    assert await calls_allowed(team) == 2
    await assert_nothing_held()


async def test_a_call_from_the_future_does_not_count_against_this_minute(set_clock):
    model = FakeModel(lambda request: "Done.")
    model.per_minute = 1
    for moment in 365 * DAY, 0:
        set_clock(moment)
        await asyncio.wait_for(Agent("paced", model=model).run("Go"), 50)
    assert len(model.requests) == 2
