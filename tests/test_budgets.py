from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from tenuto import Agent, Budget, BudgetExceeded, ConfigError, InputError, Workflow, budgets
from tests.support.provider_server import MODELS, Say

pytestmark = pytest.mark.both_databases

CHAT, CLAUDE = MODELS["chat"], MODELS["anthropic"]


async def test_a_stored_cap_and_a_freeze_win_over_the_code(server):
    agent, tiny = Agent("support", model=CHAT), Budget(0.000001, name="team")
    with pytest.raises(BudgetExceeded, match="team") as stopped:
        await agent.run("Hi", budget=tiny)

    await budgets.set_cap("team", 1)
    await stopped.value.run.retry()
    await agent.run("Hi", budget=tiny)
    frozen = await budgets.freeze("team")
    with pytest.raises(BudgetExceeded, match="frozen"):
        await agent.run("Hi", budget=tiny)

    assert (frozen.cap, frozen.spent, frozen.left) == (1, server.bill, 1 - server.bill)
    assert (frozen.held, frozen.calls, len(server.requests)) == (0, 2, 2)
    assert not (await budgets.unfreeze("team")).frozen
    assert (await budgets.set_cap("team", None)).cap == Decimal("0.000001")


async def test_a_wrong_name_or_figure_is_refused():
    with pytest.raises(InputError, match="no shared budget named 'typo'"):
        await budgets.freeze("typo")
    with pytest.raises(ConfigError, match="number of dollars"):
        await budgets.set_cap("team", "nan")


async def test_costs_add_up_to_the_runs_in_every_grouping(server):
    first, second = Agent("first", model=CHAT), Agent("second", model=CLAUDE)
    server.respond = lambda seen: Say(cut=1) if len(server.requests) == 1 else "Fine."
    flow = await Workflow("flow").step(first, name="renamed").step(second).run("Go")
    alone = await second.run("Go")
    today = datetime.now(UTC).date()

    async def costs(by, **days):
        return {each.label: each.cost for each in await budgets.costs(by, **days)}

    own = flow.tree.children[0].cost
    others = flow.cost + alone.cost - own
    assert await costs("workflow") == {"flow": flow.cost, "second": alone.cost}
    assert await costs("agent") == {"first": own, "second": others}
    assert await costs("model") == {CHAT: own, CLAUDE: others}
    days = await budgets.costs("day", since=today - timedelta(days=1))
    assert sum(day.calls for day in days) == 4
    assert sum(day.estimated for day in days) == flow.estimated_cost > 0
    assert await costs("day", since=today + timedelta(days=1)) == {}
