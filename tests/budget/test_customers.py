"""A shared budget for each customer, and costs by metadata."""

import asyncio
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from tenuto import (
    Agent,
    Budget,
    BudgetExceeded,
    ConfigError,
    InputError,
    RunFailed,
    RunNotFound,
    Workflow,
    budgets,
    configure,
    prune,
    runs,
    tool,
)
from tenuto.testing import FakeModel, call
from tests.support.ledger import CENT_A_TOKEN, costing
from tests.support.traces import stored_text

ACME, BETA = {"tenant": "acme"}, {"tenant": "beta"}
MONTHLY = Budget(1, name="acme", per="month")


def agent(*replies, **options):
    model = FakeModel(*replies or [lambda _: costing(1)], price=CENT_A_TOKEN)
    return Agent("clerk", model=model, max_tokens=2, **options)


@tool(approval=True)
def pay() -> str:
    return "paid"


async def cents(by="metadata.tenant", **wanted):
    return {line.label: line.cost * 100 for line in await budgets.costs(by, **wanted)}


@pytest.mark.parametrize("per", ["total", "day", "month"])
async def test_a_cap_set_before_first_use_takes_the_period_that_code_names(per, travel):
    assert (await budgets.set_cap("acme", "0.02")).per is None
    with pytest.raises(InputError, match="no figure to go back to"):
        await budgets.set_cap("acme", None)
    named = Budget(100, name="acme", per=per)

    await agent().run("Hi", budget=named)
    with pytest.raises(BudgetExceeded):
        await agent().run("Hi", budget=named)
    with pytest.raises(ConfigError, match="is stored with per="):
        await agent().run(
            "Hi", budget=Budget(1, name="acme", per="day" if per != "day" else "month")
        )

    travel(32 * 86_400)
    (shown,) = await budgets.list()
    assert (shown.per, shown.cap * 100, shown.spent * 100) == (per, 2, int(per == "total"))


async def test_a_deleted_budget_leaves_its_spending_and_not_its_name(travel):
    await agent().run("Hi", budget=MONTHLY, metadata=ACME)
    travel(32 * 86_400)
    await agent().run("Hi", budget=MONTHLY, metadata=ACME)
    await runs.delete(metadata=ACME)

    assert (await budgets.delete("acme"), await budgets.delete("acme")) == (True, False)

    assert "acme" not in stored_text()
    assert await cents("agent") == {"clerk": 2}


@pytest.mark.parametrize("named_by", ["run", "step"])
async def test_a_budget_is_not_deleted_from_under_a_run(named_by):
    own = MONTHLY if named_by == "step" else None
    flow = Workflow("flow").step(agent(costing(1, call(pay)), tools=[pay], budget=own))
    run = await flow.run("Hi", budget=None if own else MONTHLY)

    with pytest.raises(InputError, match="in use by 1 run"):
        await budgets.delete("acme")
    await run.cancel()
    assert await budgets.delete("acme")


@pytest.mark.parametrize("when_spent", ["fail", "answer", "wait"])
async def test_a_run_that_is_retried_on_a_deleted_budget_is_stopped(when_spent):
    clerk = agent(ValueError("down"), costing(1), tools=[pay])
    with pytest.raises(RunFailed) as failed:
        await clerk.run("Hi", budget=Budget(1, name="acme", when_spent=when_spent))
    await budgets.delete("acme")

    if when_spent == "wait":
        assert "has been deleted" in (await failed.value.run.retry()).waits[0].reason
    else:
        with pytest.raises(BudgetExceeded, match="'acme' has been deleted"):
            await failed.value.run.retry()
    await budgets.set_cap("acme", 1)
    assert (await failed.value.run.retry()).output == "Done."


async def test_an_old_budgets_estimates_do_not_refund_a_new_one_of_its_name():
    with pytest.raises(RunFailed):
        await agent(ValueError("down")).run("Hi", budget=MONTHLY)
    assert (await budgets.list())[0].estimated
    await budgets.delete("acme")
    await agent().run("Hi", budget=MONTHLY)
    with pytest.raises(InputError, match="no such estimates"):
        await budgets.settle("acme", 0, by="ana")


async def test_the_estimate_for_an_erased_call_can_be_settled():
    begun, go = asyncio.Event(), asyncio.Event()

    async def reply(request):
        begun.set()
        await go.wait()
        return costing(1)

    task = asyncio.create_task(agent(reply).run("Hi", id="job", budget=MONTHLY))
    await begun.wait()
    await runs.delete("job")
    go.set()
    with pytest.raises(RunNotFound):
        await task
    await budgets.settle("acme", "0.01", by="ana")
    assert (await budgets.list())[0].spent == Decimal("0.01")


@pytest.mark.sqlite_only
async def test_an_unknown_budget_names_no_other():
    await budgets.set_cap("acme", 1)
    for change in budgets.freeze("beta"), budgets.top_up("beta", 1), budgets.set_cap("beta", None):
        with pytest.raises(InputError, match="no shared budget named 'beta'") as refused:
            await change
        assert "acme" not in str(refused.value)


async def test_costs_lead_from_a_day_to_a_key_to_runs(travel):
    clerk, first_day = agent(), datetime.now(UTC).date()
    await clerk.run("Hi", metadata=ACME)
    travel(2 * 86_400)
    dear = await Workflow("twice").step(clerk).step(clerk, name="b").run("Hi", metadata=ACME)
    cheap = await clerk.run("Hi", metadata={**ACME, "order": 7})
    await clerk.run("Hi", metadata={"tenant": 42})
    await clerk.run("Hi")
    days = await cents("day", metadata=ACME)
    day = datetime.fromisoformat(max(days)).date()
    that_day = {"since": day, "until": day}

    assert (list(days.values()), day - first_day >= timedelta(2)) == ([1, 3], True)
    assert await budgets.metadata_keys(**that_day) == ["order", "tenant"]
    assert await budgets.metadata_keys(until=day - timedelta(1)) == ["tenant"]
    lines = await budgets.costs("metadata.tenant", **that_day)
    assert [(line.value, line.cost * 100, line.calls) for line in lines] == [
        ("acme", 3, 3),
        (42, 1, 1),
        (None, 1, 1),
    ]
    assert list(await cents("run", metadata=ACME, **that_day)) == [dear.id, cheap.id]
    assert await cents("run", limit=1) == {dear.id: 2}
    assert await cents("metadata.order", metadata=ACME) == {"": 3, "7": 1}
    assert await cents("workflow", metadata=ACME) == {"clerk": 2, "twice": 2}
    for bad in "tenant", "metadata.", None:
        with pytest.raises(InputError):
            await budgets.costs(bad)


async def test_pruning_keeps_costs_by_customer_and_not_by_request():
    for number, tenant in enumerate([ACME, ACME, BETA]):
        await agent().run("Hi", metadata={**tenant, "request_id": f"request-{number}"})
    before = await budgets.costs("metadata.tenant"), await budgets.costs("day", metadata=ACME)

    await prune(0)

    assert before == (
        await budgets.costs("metadata.tenant"),
        await budgets.costs("day", metadata=ACME),
    )
    assert "request-" not in stored_text()
    assert await cents("metadata.request_id") == {"": 3}
    await agent().run("Hi", metadata=BETA)
    assert await cents() == {"acme": 2, "beta": 2}


async def test_the_keys_that_are_kept_can_be_chosen():
    configure(cost_keys="shop, region")
    await agent().run("Hi", metadata={**ACME, "shop": "north"})
    await prune(0)
    assert (await cents("metadata.shop"), await cents()) == ({"north": 1}, {"": 1})


async def test_a_name_stays_in_totals_only_while_a_run_that_was_not_deleted_has_it():
    await agent().run("Hi", metadata={**ACME, "user": "anastasia"})
    await agent().run("Hi", metadata={**ACME, "user": "bartholomew"})
    await agent().run("Hi", metadata=BETA)
    await prune(0)
    await agent().run("Hi", metadata={**ACME, "user": "anastasia"})
    single = await agent().run("Hi", metadata={**ACME, "user": "cornelius"})

    await runs.delete(single.id)
    await runs.delete(metadata={"user": "anastasia"})
    assert await cents() == {"acme": 4, "beta": 1}
    assert await cents("metadata.user") == {"": 4, "bartholomew": 1}
    assert not any(name in stored_text() for name in ("anastasia", "cornelius"))

    await runs.delete(metadata=ACME)
    assert await cents() == {"": 4, "beta": 1}
    assert not any(name in stored_text() for name in ("acme", "bartholomew"))
