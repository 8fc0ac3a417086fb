"""Tools that cost money. Prices here are whole cents, and models are free unless they say so."""

import asyncio
import os
import signal
from decimal import Decimal
from pathlib import Path

import pytest

from tenuto import (
    Agent,
    Budget,
    BudgetExceeded,
    ConfigError,
    Context,
    RunFailed,
    ToolError,
    Worker,
    Workflow,
    budgets,
    events,
    runs,
    tool,
)
from tenuto.evals.evaluation import evaluate
from tenuto.testing import FakeModel, call
from tests.support.cli import tenuto
from tests.support.ledger import CENT, CENT_A_TOKEN, assert_nothing_held, costing, shared
from tests.support.processes import spawned, until

TEAM = Budget(10, name="team")


def cents(count):
    return Decimal(count) / 100


def searcher(price=0.10, **options):
    """A priced tool, and the queries that it has run."""
    ran = []

    @tool(price=price, **options)
    async def search(query: str, pages: int = 1) -> str:
        ran.append(query)
        await asyncio.sleep(0.01)
        return query.upper()

    return search, ran


def step(function):
    return Workflow("flow").step(function)


def charges(run):
    """Each charge's status and cents."""
    found = (node for node in run.snapshot.tree.below() if node.kind == "charge")
    return [(node.status, node.cost / CENT) for node in found]


@tool(approval=True)
async def confirm() -> str:
    return "yes"


async def test_a_price_is_booked_everywhere_and_counts_as_no_model_call():
    search, _ = searcher()
    model = FakeModel([call(search, query="a"), call(search, query="b")], "Done.")
    agent = Agent("clerk", model=model, tools=[search])

    async with agent.stream("Go", id="job", budget=Budget(0.25, calls=2, name="team")) as stream:
        heard = [event async for event in stream]
    run = await runs.load("job")

    assert (run.cost, run.estimated_cost, run.usage.calls) == (cents(20), 0, 2)
    used = run.tree.children[0].children[0]
    [charge] = used.children
    assert (used.cost, used.model) == (cents(10), None)
    assert (charge.kind, charge.model, charge.over_hold) == ("charge", "tool:search", False)
    booked = [e for e in heard if isinstance(e, events.CostBooked) and e.usd]
    assert [(e.model, e.usd, e.usage.calls) for e in booked] == [("tool:search", cents(10), 0)] * 2
    assert [e.percent for e in heard if isinstance(e, events.ThresholdCrossed)] == [50, 80]
    team = await shared("team")
    assert (team.spent, team.calls) == (20 * CENT, 2)
    for by, line in ("model", ("tool:search", cents(20), 0)), ("agent", ("clerk", cents(20), 2)):
        first, *_ = await budgets.costs(by)
        assert (first.label, first.cost, first.calls) == line
    shown = (await asyncio.to_thread(tenuto, "show", run.id)).out.splitlines()
    assert sum("charge:1 search" in line and "$0.10" in line for line in shown) == 2
    await assert_nothing_held()


@pytest.mark.sqlite_only
async def test_an_eval_counts_what_tools_cost():
    search, _ = searcher()
    flow = Workflow("flow").step(search, lambda state: {"query": state.input})

    report = await evaluate(flow, [("a", "A"), ("b", "B")])

    assert report.cost == cents(20)


async def test_a_refused_tool_has_not_run_and_is_not_in_doubt():
    search, ran = searcher(alone=True)
    model = FakeModel([call(search, query=query) for query in "abc"], "Done.")

    with pytest.raises(BudgetExceeded, match=r"tool:search could cost up to \$0\.10") as stopped:
        await Agent("clerk", model=model, tools=[search]).run("Go", budget=0.25)

    assert (ran, stopped.value.needed) == (["a", "b"], cents(30))
    run = await stopped.value.run.retry(budget=stopped.value.needed)
    assert (run.output, ran, run.cost) == ("Done.", ["a", "b", "c"], cents(30))


async def test_a_refused_tool_can_wait_for_a_top_up():
    search, ran = searcher()

    run = await step(search).run({"query": "a"}, budget=Budget(0.05, when_spent="wait"))

    assert ([(w.kind, w.needed) for w in run.waits], ran) == ([("budget", cents(10))], [])
    run = await run.top_up(0.05)
    assert (run.output, run.cost) == ("A", cents(10))


async def test_a_tool_leaves_the_money_for_an_answer_alone():
    search, ran = searcher(4)
    model = FakeModel(costing(1, call(search, query="a")), costing(10), price=CENT_A_TOKEN)
    agent = Agent("clerk", model=model, tools=[search], max_tokens=300)

    run = await agent.run("Go", budget=Budget(6.50, when_spent="answer"))

    assert (run.output, run.cost, ran) == ("Done.", cents(11), [])
    assert "money is nearly gone" in model.tool_results[0].content


async def test_the_price_is_for_the_arguments_that_really_run():
    search, ran = searcher(lambda pages: pages / 10, approval=True, alone=True)
    calls = [call(search, query="a", pages=n) for n in ("many", 9, 8)]
    agent = Agent("clerk", model=FakeModel(calls, "Done."), tools=[search])

    run = await agent.run("Go", budget=0.35)
    await assert_nothing_held()
    run = await (await run.deny()).approve(arguments={"query": "b", "pages": 3})

    assert (ran, charges(run)) == (["b"], [("completed", 30)])


@pytest.mark.parametrize(
    ("charged", "error", "cost"),
    [
        ([], None, 30),
        ([0], None, 0),
        ([0.02, "0.03"], None, 5),
        ([0.1 * 3], None, 30),
        ([], ToolError("No."), 30),
        ([0], ToolError("No."), 0),
        ([0.02], OSError("No."), 2),
    ],
)
async def test_a_tool_costs_its_price_unless_it_says_otherwise(charged, error, cost):
    @tool(price=0.30)
    def fetch(ctx: Context) -> None:
        for usd in charged:
            ctx.charge(usd)
        if error:
            raise error

    try:
        run = await step(fetch).run({})
    except RunFailed as failed:
        run = failed.run

    assert run.status == ("failed" if error else "completed")
    assert (run.cost, run.estimated_cost) == (cents(cost), 0)
    await assert_nothing_held()


@pytest.mark.parametrize(("price", "said"), [(0.10, r"price is \$0\.10"), (None, "has no price")])
async def test_a_charge_past_the_price_is_booked_and_stops_the_run(price, said):
    @tool(price=price)
    def fetch(ctx: Context) -> None:
        ctx.charge(0.08)
        ctx.charge(0.04)

    with pytest.raises(RunFailed, match=said) as failed:
        await step(fetch).run({}, budget=TEAM)

    cost = 12 if price else 8
    assert (failed.value.run.cost, failed.value.run.tree.over_hold) == (cents(cost), True)
    assert (await shared("team")).spent == cost * CENT
    await assert_nothing_held()


async def test_only_a_tool_can_charge():
    def plain(ctx: Context) -> None:
        ctx.charge(0.01)

    with pytest.raises(RunFailed, match="nothing was booked"):
        await step(plain).run("Go")


@pytest.mark.sqlite_only
@pytest.mark.parametrize("price", [-1, float("nan"), float("inf"), "free", True, [1]])
async def test_a_bad_price_is_refused_before_the_tool_runs(price):
    with pytest.raises(ConfigError, match="The price of 'search' must be a number of dollars"):
        searcher(price)
    search, ran = searcher(lambda: price)
    with pytest.raises(RunFailed, match="price function of 'search' returns must be a number"):
        await step(search).run({"query": "a"})
    assert ran == []


@pytest.mark.sqlite_only
async def test_a_price_function_that_is_wrong_says_so():
    with pytest.raises(ConfigError, match="price function of 'search' takes 'size'"):
        searcher(lambda size: 1)
    search, ran = searcher(lambda pages: 1 / pages)
    with pytest.raises(RunFailed, match=r"price function of 'search' raised ZeroDivisionError"):
        await step(search).run({"query": "a", "pages": 0})
    assert ran == []


async def test_plain_python_pays_in_a_run_and_a_replay_does_not_pay_again():
    search, ran = searcher()

    @tool(price=0.01)
    def fetch() -> str:
        return "page"

    def blocking(_):
        return fetch()

    async def both(_):
        return await search("a"), await fetch.acall(), await confirm()

    assert (await search("outside"), fetch()) == ("OUTSIDE", "page")
    run = await (await Workflow("flow").step(blocking).step(both).run("Go")).approve()

    assert (run.status, ran, run.cost) == ("completed", ["outside", "a"], cents(12))


async def test_a_tool_that_waits_holds_nothing_meanwhile_and_pays_for_each_pass():
    @tool(price=0.10)
    async def order() -> str:
        return await confirm()

    run = await step(order).run({})
    await assert_nothing_held()

    assert charges(await run.approve()) == [("completed", 10)] * 2


async def test_a_retry_pays_for_each_call_of_the_function():
    passes = []

    @tool
    async def flaky() -> None:
        if len(passes) == 1:
            raise ToolError("Not yet.")

    @tool
    async def fallback() -> None: ...

    @tool(price=0.10)
    async def order(size: int) -> None:
        passes.append(size)
        has_failed = False
        try:
            await flaky()
        except ToolError:
            has_failed = True
        if has_failed:
            await fallback()
            raise OSError

    with pytest.raises(RunFailed) as failed:
        await step(order).run({"size": 1})
    run = await failed.value.run.retry()
    assert (passes.count(1), run.cost) == (3, cents(30))  # The retry calls it twice.


async def test_a_retry_gives_a_priced_step_its_new_input():
    @tool(price=0.10)
    def divide(by: int) -> float:
        return 1 / by

    divisors = iter([0, 2])
    with pytest.raises(RunFailed) as failed:
        await Workflow("flow").step(divide, lambda _: {"by": next(divisors)}).run("Go")
    assert (await failed.value.run.retry()).output == 0.5


@pytest.mark.parametrize("queue", [None, "default"])
async def test_a_map_waits_for_holds_that_come_back_and_stops_at_the_cap(queue):
    ran = []

    @tool(price=0.30)
    async def fetch(ctx: Context, n: int) -> int:
        ran.append(n)
        await asyncio.sleep(0.01)
        ctx.charge(0.05)
        return n

    flow = Workflow("flow").map(fetch, queue=queue)
    async with Worker([flow]):
        with pytest.raises(BudgetExceeded) as stopped:
            await flow.run([{"n": n} for n in range(8)], budget=0.50)

    assert (len(ran), stopped.value.run.cost) == (5, cents(25))
    assert bool(stopped.value.run.snapshot.parts) == bool(queue)
    await assert_nothing_held()


def researcher(together=1):
    """A tool at 40 cents that runs an agent, which holds 30 and costs 1."""
    model = FakeModel(lambda _: costing(1), price=CENT_A_TOKEN)
    agent, arrived = Agent("reader", model=model, max_tokens=30), []

    @tool(price=0.40)
    async def research(topic: str) -> str:
        arrived.append(topic)
        await until(lambda: len(arrived) >= together)
        return (await agent.run(topic)).output

    return research


async def test_a_call_inside_a_tool_does_not_wait_for_that_tools_hold():
    budget = Budget(0.50, when_spent="wait")

    run = await step(researcher()).run({"topic": "a"}, budget=budget)

    [wait] = run.waits
    assert "besides $0.40 held by running tools" in wait.reason
    run = await run.top_up(wait.needed - wait.cap)
    assert (run.output, run.cost) == ("Done.", cents(81))


async def test_calls_inside_two_tools_do_not_wait_for_each_other():
    flow, team = step(researcher(together=2)), Budget(1, name="team")

    both = (flow.run({"topic": topic}, budget=team) for topic in "ab")
    ends = await asyncio.gather(*both, return_exceptions=True)

    assert [type(end) for end in ends] == [BudgetExceeded] * 2
    await assert_nothing_held()


async def test_a_cancelled_run_pays_for_the_tool_under_way_and_begins_no_other():
    @tool(price=0.10)
    async def fetch(ctx: Context, n: int) -> None:
        await asyncio.to_thread(tenuto, "cancel", ctx.run_id)

    flow = Workflow("flow").map(fetch, concurrency=1)
    await asyncio.gather(flow.run([{"n": 1}, {"n": 2}], id="job"), return_exceptions=True)

    run = await runs.load("job")
    assert (run.status, run.cost) == ("cancelled", cents(10))
    await assert_nothing_held()


async def test_a_tool_that_is_broken_off_costs_its_price_as_an_estimate():
    began = asyncio.Event()

    @tool(price=0.10, idempotent=True)
    async def fetch(ctx: Context) -> None:
        ctx.charge(0.01)
        began.set()
        await asyncio.Event().wait()

    task = asyncio.create_task(step(fetch).run({}, id="job"))
    await began.wait()
    task.cancel()
    await asyncio.wait([task])

    assert (await runs.load("job")).estimated_cost == cents(10)
    await assert_nothing_held()


@tool(price=0.10)
def dies_once(marker: str) -> str:
    if not Path(marker).exists():
        Path(marker).touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return "ran"


async def run_dying(marker):
    return await step(dies_once).run({"marker": marker}, id="job", budget=TEAM)


@pytest.mark.parametrize("answer", ["rerun", "supply"])
async def test_a_crash_books_the_hold_as_an_estimate_that_can_be_settled(tmp_path, answer):
    marker = str(tmp_path / "marker")
    with spawned(run_dying, marker, lease_seconds=1) as process:
        await process.ended()

    run = await run_dying(marker)
    assert [wait.kind for wait in run.waits] == ["outcome"]
    run = await (run.rerun() if answer == "rerun" else run.supply(result="given"))

    again = [("completed", 10)] * (answer == "rerun")
    assert (charges(run), run.estimated_cost) == ([("lost", 10), *again], cents(10))
    await budgets.settle("team", 0.04, by="ana", model="tool:dies_once")
    cost = 4 + 10 * len(again)
    [line] = await budgets.costs()
    assert (line.cost, line.estimated, line.calls) == (cents(cost), 0, 0)
    assert ((await shared("team")).calls, (await runs.load("job")).cost) == (0, cents(cost))
    await assert_nothing_held()


@pytest.mark.sqlite_only
def test_an_estimate_counts_a_fixed_price_as_often_as_the_tool_may_be_called():
    search, _ = searcher()
    options = {"model": FakeModel(), "max_steps": 4, "max_tool_calls": 2}

    assert Agent("clerk", tools=[search], **options).estimate().usd == cents(60)
    for budget in None, Budget(calls=1), Budget(calls=0):
        estimate = Workflow("flow").map(search, max_items=7, budget=budget).estimate()
        assert (estimate.usd, estimate.calls, estimate.unseen) == (cents(70), 0, ())


@pytest.mark.sqlite_only
def test_an_estimate_says_which_prices_it_cannot_see():
    varying, fixed = searcher(lambda pages: pages)[0], searcher()[0]

    async def plain(text):
        return await fixed(text)

    for target, reason in (varying, "depends on its arguments"), (plain, "priced tool 'search'"):
        estimate = Workflow("flow").step(target, budget=Budget(calls=0)).estimate()
        assert (estimate.usd, estimate.calls) == (estimate.budget_usd, 0)
        assert reason in estimate.unseen[0]
        capped = Workflow("flow", budget=Budget(calls=1)).step(target, budget=0.5)
        assert capped.estimate().usd == cents(50)
