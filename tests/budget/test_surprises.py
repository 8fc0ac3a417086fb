"""Servers that bill more than the bounds allow for."""

import asyncio
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tenuto import Agent, Budget, BudgetExceeded, Model, Price, RunFailed, budgets
from tenuto.pricing.margins import TokenBound, margin_for
from tenuto.usage import Usage
from tests.support.ledger import assert_nothing_held, on_held_back
from tests.support.processes import spawned, until
from tests.support.provider_server import Reject, Say

PRICE = Price(input=1, output=2)


def agent_at(url, name="house-model", price=PRICE):
    return Agent("a", model=Model(name, base_url=f"{url}/v1", price=price), max_tokens=100)


def with_hidden_prompt(seen):
    return Say("Hi.", input_tokens=5000)


def without_output_cap(seen):
    seen.max_tokens = None
    return Say("Hi.", output_tokens=2500)


async def is_over_hold(url, name="house-model", prompt="Hi"):
    run = await agent_at(url, name).run(prompt)
    return run.tree.children[0].over_hold


@pytest.mark.parametrize("respond", [with_hidden_prompt, without_output_cap])
async def test_a_surprise_costs_one_call_however_many_begin_at_once(server, respond):
    server.respond = respond
    agent, team = agent_at(server.url), Budget("0.05", name="team")
    ended = await asyncio.gather(
        *(agent.run("Hi", budget=team) for _ in range(30)), return_exceptions=True
    )

    stops = [each for each in ended if isinstance(each, BudgetExceeded)]
    calls = [run.tree.children[0] for run in ended if not isinstance(run, Exception)]
    assert len(stops) + len(calls) == 30
    assert "billed more than expected" in str(stops[0])
    assert sum(call.over_hold for call in calls) == 1
    assert Decimal("0.035") < server.bill <= Decimal("0.05")
    await assert_nothing_held()


async def test_a_hidden_prompt_that_a_long_first_call_absorbed_still_costs_one_call(server):
    server.respond = lambda seen: Say("Hi.", input_tokens=5000 + len(seen.prompt) // 4)
    assert not await is_over_hold(server.url, prompt="word " * 3000)
    assert sum(await asyncio.gather(*(is_over_hold(server.url) for _ in range(8)))) == 1


async def test_a_margin_from_a_faulty_report_can_be_cleared(server):
    server.respond = lambda seen: Say("Hi.", input_tokens=9_000_000)
    assert await is_over_hold(server.url)
    server.respond = lambda seen: "Hi."
    with pytest.raises(BudgetExceeded, match="clear-margins"):
        await is_over_hold(server.url)
    assert await budgets.clear_margins() == 1
    assert not await is_over_hold(server.url)


async def test_other_processes_hold_for_what_one_has_learnt_of_that_model_and_address(server):
    server.respond = with_hidden_prompt
    assert await is_over_hold(server.url, prompt="word " * 500)
    with spawned(is_over_hold, server.url) as process:
        assert await process.result() is False
    assert await is_over_hold(server.url, "another-model")
    assert await is_over_hold(f"{server.url}/another-address")


async def test_a_server_that_keeps_to_the_bounds_is_held_no_more_and_takes_calls_together(server):
    agent = agent_at(server.url)
    first = await agent.run("Hi")

    async def together(seen):
        await until(lambda: len(server.requests) == 4)
        return "Hi."

    server.respond = together
    later = await asyncio.gather(*(agent.run("Hi") for _ in range(3)))
    assert {run.tree.children[0].node.hold for run in later} == {first.tree.children[0].node.hold}


async def test_the_next_call_goes_alone_if_the_first_is_rejected_or_its_process_dies(
    server, monkeypatch
):
    held_back = []
    on_held_back(monkeypatch, held_back.append)
    server.respond = lambda seen: Reject(400)
    with pytest.raises(RunFailed):
        await agent_at(server.url).run("Hi")

    server.respond = lambda seen: Say("Hi.", hang=len(server.requests) == 2)
    with spawned(is_over_hold, server.url, lease_seconds=1) as process:
        await process.reaches(lambda: len(server.requests) == 2)
        waiting = asyncio.create_task(agent_at(server.url).run("Hi"))
        await until(lambda: len(held_back) > 1 or waiting.done())
        assert len(server.requests) == 2
    assert (await waiting).output == "Hi."


tokens = st.integers(0, 10**6)


@pytest.mark.sqlite_only
@settings(derandomize=True, max_examples=200, deadline=None)
@given(tokens, tokens, tokens, tokens, st.integers(0, 10**10))
def test_a_margin_covers_the_bill_that_it_was_learnt_from(input, output, sent, received, cost):
    def price(input_tokens, output_tokens):
        return 1000 * input_tokens + 2000 * output_tokens

    bound = TokenBound(input, output, reported=input // 2)
    assert margin_for(bound, price, Usage(sent, received), cost).hold(bound, price) >= cost


@pytest.mark.sqlite_only
async def test_output_that_the_hold_already_allows_for_is_no_surprise(server):
    server.respond = without_output_cap
    model = Model("xai:grok-x", base_url=server.url, api_key="k", price=PRICE, context_window=9000)
    agent = Agent("a", model=model, max_tokens=100)
    await agent.run("Hi")
    with pytest.raises(BudgetExceeded) as stop:
        await agent.run("Hi", budget=0.01)
    assert "than expected" not in str(stop.value)
    assert "max_tokens" not in str(stop.value)
