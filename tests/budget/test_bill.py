"""The provider's own bill against the cap, through real clients over HTTP.

Run with `-s` to see each figure.
"""

import asyncio
import itertools
from contextlib import ExitStack
from decimal import Decimal
from pathlib import Path

import pytest

from tenuto import Agent, Attachment, Budget, BudgetExceeded, Model, Price
from tenuto.models.model import as_model
from tenuto.pricing.limits import to_usd
from tests.support.clocks import ManualTimeout
from tests.support.clouds import cloud_model, every_route
from tests.support.ledger import assert_nothing_held, shared
from tests.support.models import every_format
from tests.support.processes import spawned, until
from tests.support.provider_server import DIALECTS, MODELS, UNLISTED_RATES, Reject, Say


def search(query: str) -> str:
    """Look something up."""
    return f"Nothing about {query} yet."


def looper(name, model, **settings):
    return Agent(name, model=model, tools=[search], max_tokens=400, **settings)


def runaway(seen, **fields):
    """Calls every tool that it may, for ever."""
    arguments = {"query": "it"} if "search" in seen.tools else {"task": "Keep looking."}
    calls = [(name, arguments) for name in seen.tools if seen.tools_allowed]
    return Say("Looking.", calls=calls, output_tokens=300, **fields)


async def exhausted(agent, budget):
    with pytest.raises(BudgetExceeded) as failed:
        await agent.run("Find it.", budget=budget)
    return failed.value.run


async def exhausted_streaming(agent, budget):
    with pytest.raises(BudgetExceeded) as failed:
        async with agent.stream("Find it.", budget=budget) as stream:
            _ = [event async for event in stream]
    return failed.value.run


@pytest.mark.sqlite_only
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("name", [*MODELS.values(), "ollama:llama3", "house"])
async def test_an_orchestrator_of_three_looping_sub_agents(server, name, streamed):
    server.respond, model = runaway, Model(name)
    if name not in MODELS.values():
        price = Price(input=UNLISTED_RATES.input, output=UNLISTED_RATES.output)
        model = Model(name, base_url=f"{server.url}/v1", price=price)
    cap = to_usd(10 * model.worst_case(2500, 400))
    children = [looper(f"child{n}", model, max_steps=3) for n in range(3)]
    lead = Agent("lead", model=model, tools=children, max_tokens=400)
    run = await (exhausted_streaming if streamed else exhausted)(lead, cap)

    print(f"{name}: ${server.bill} of ${cap} in {len(server.requests)} calls")
    assert {seen.stream for seen in server.requests} == {streamed}
    assert max(node.hold for node in run.snapshot.tree.below()) <= cap * 10**9 / 10
    assert cap * Decimal("0.8") <= server.bill <= cap
    assert run.cost == server.bill
    await assert_nothing_held()


@pytest.mark.sqlite_only
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("name", DIALECTS.values(), ids=DIALECTS)
@pytest.mark.exhaustive
async def test_looping_sub_agents_on_providers_that_bill_in_their_own_ways(server, name, streamed):
    def respond(seen):
        say = runaway(seen, reasoning="Where is it?")
        if seen.dialect == "xai":  # Far past the cap of 400, which xAI allows.
            say.output_tokens, say.hidden_reasoning = None, 150_000
        return say

    server.respond = respond
    cap = to_usd(10 * Model(name).worst_case(2500, 400))
    children = [looper(f"child{n}", name, max_steps=3) for n in range(3)]
    lead = Agent("lead", model=name, tools=children, max_tokens=400)
    run = await (exhausted_streaming if streamed else exhausted)(lead, cap)

    print(f"{name}: ${server.bill} of ${cap} in {len(server.requests)} calls")
    assert {seen.stream for seen in server.requests} == {streamed}
    assert all(node.cost <= node.hold for node in run.snapshot.tree.below() if node.model)
    assert cap * Decimal("0.8") <= server.bill == run.cost <= cap
    await assert_nothing_held()


@pytest.mark.sqlite_only
@pytest.mark.parametrize("streamed", [False, True])
@every_route
@pytest.mark.exhaustive
async def test_looping_sub_agents_on_a_cloud(clouds, route, streamed):
    clouds.respond, model = runaway, cloud_model(route)
    cap = to_usd(10 * model.worst_case(2500, 400))
    children = [looper(f"child{n}", model, max_steps=3) for n in range(3)]
    lead = Agent("lead", model=model, tools=children, max_tokens=400)
    run = await (exhausted_streaming if streamed else exhausted)(lead, cap)

    print(f"{route}: ${clouds.bill} of ${cap} in {len(clouds.requests)} calls")
    assert {(seen.stream, 0 < seen.max_tokens <= 400) for seen in clouds.requests} == {
        (streamed, True)
    }
    assert cap * Decimal("0.8") <= clouds.bill <= run.cost <= cap
    assert run.cost - clouds.bill <= to_usd(
        len(clouds.requests)
    )  # Each rounds up to a nano-dollar.
    await assert_nothing_held()


async def eight_runs(folder, number):
    as_model(MODELS["chat"]).prepare()
    await asyncio.to_thread((Path(folder) / f"ready{number}").touch)
    await until(lambda: len(list(Path(folder).glob("ready*"))) == 4)
    agent, team = looper("looper", MODELS["chat"], max_steps=100), Budget("0.05", name="team")
    runs = await asyncio.gather(*(exhausted(agent, team) for _ in range(8)))
    return sum(run.cost for run in runs)


@pytest.mark.exhaustive
async def test_32_runs_in_4_processes_on_one_shared_budget(server, tmp_path):
    server.respond = lambda seen: runaway(seen, delay=0.1)
    with ExitStack() as stack:
        processes = [stack.enter_context(spawned(eight_runs, str(tmp_path), n)) for n in range(4)]
        costs = [Decimal(await process.result()) for process in processes]

    print(f"${server.bill} of $0.05 in {len(server.requests)} calls")
    assert Decimal("0.04") <= server.bill <= Decimal("0.05")
    assert sum(costs) == to_usd((await shared("team")).spent) == server.bill
    await assert_nothing_held()


@pytest.mark.sqlite_only
async def test_timeouts_retries_and_failover(server, monkeypatch):
    timeout = ManualTimeout(monkeypatch)
    troubles = itertools.cycle(
        [{"hang": True}, 529, {}, {"cut": True}, 429, {"no_usage": True}, {}]
    )

    def respond(seen):
        if (trouble := next(troubles)) == {"hang": True}:
            timeout.expire()
        return Reject(trouble) if isinstance(trouble, int) else runaway(seen, **trouble)

    server.respond = respond
    models = [Model(name, retries=50) for name in MODELS.values()]
    run = await exhausted(looper("looper", models, max_steps=100, timeout=timeout.seconds), "0.06")

    print(f"${server.bill} of $0.06, booked as ${run.cost}, in {len(server.requests)} calls")
    assert run.estimated_cost > 0
    assert 0 < server.bill <= run.cost <= Decimal("0.06")
    await assert_nothing_held()


@pytest.mark.sqlite_only
async def test_two_agents_on_one_model_object_report_only_their_own_usage(server):
    model = Model(MODELS["chat"])
    server.respond = lambda seen: Say("Hi.", output_tokens=int(seen.prompt))
    agents = [Agent("a", model=model), Agent("b", model=model)] * 2
    runs = await asyncio.gather(*(agent.run(str(n)) for n, agent in enumerate(agents, 1)))
    assert [run.usage.output_tokens for run in runs] == [1, 2, 3, 4]
    assert sum(run.cost for run in runs) == server.bill


@pytest.mark.sqlite_only
@every_format
async def test_cached_tokens_are_priced_as_the_provider_bills_them(server, name):
    server.respond = lambda seen: Say("Hi.", input_tokens=1000, cached_tokens=900)
    run = await Agent("a", model=name).run("x" * 4000)
    assert (run.usage.input_tokens, run.usage.cached_tokens, run.cost) == (1000, 900, server.bill)


@pytest.mark.sqlite_only
async def test_the_provider_counts_only_for_a_pdf_or_where_the_crude_bound_would_refuse(server):
    agent = Agent("reader", model=MODELS["anthropic"], max_tokens=100)
    await agent.run("word " * 8000, budget=1)
    assert len(server.counted) == 0
    await agent.run("word " * 8000, budget=0.02)
    assert len(server.counted) == 1
    run = await agent.run(Attachment(b"%PDF /Page", "application/pdf"), budget=1)
    assert len(server.counted) == 2
    assert run.cost <= to_usd(run.tree.children[0].node.hold) < Decimal("0.005")


@pytest.mark.sqlite_only
async def test_a_hold_builds_on_what_the_provider_last_reported(server):
    server.respond = runaway
    run = await looper("looper", MODELS["chat"], max_steps=2).run("word " * 8000)
    first, second = (turn.node.hold for turn in run.tree.children)
    assert second < first / 3


@pytest.mark.sqlite_only
async def test_a_fee_per_request_is_held_booked_and_estimated(server):
    server.respond = runaway
    model = Model(MODELS["chat"], price=Price(input=0, output=0, per_request="0.01"))
    run = await exhausted(looper("looper", model, max_steps=100), "0.035")
    assert (len(server.requests), run.cost) == (3, Decimal("0.03"))
    assert Agent("once", model=model, max_steps=1).estimate().usd == Decimal("0.01")
