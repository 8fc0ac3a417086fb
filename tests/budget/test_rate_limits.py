"""Rate limits, which count the calls of one key at one address."""

import asyncio

import pytest
from sqlalchemy import select, update

from tenuto import Agent, Model
from tenuto.journal.database import database
from tenuto.journal.db.tables import nodes
from tests.support.ledger import on_held_back
from tests.support.processes import until
from tests.support.provider_server import MODELS, Say

CHAT = MODELS["chat"]


@pytest.fixture
def must_wait(server, monkeypatch):
    """Runs a model, and says whether its call had to wait for earlier ones to be a minute old."""
    held_back = []
    on_held_back(monkeypatch, held_back.append)

    async def run(model, max_tokens=100):
        held_back.clear()
        task = asyncio.create_task(Agent("a", model=model, max_tokens=max_tokens).run("Hi"))
        await until(lambda: len(held_back) > 1 or task.done())
        if has_waited := not task.done():
            aged = update(nodes).values(started_at=nodes.c.started_at - 61)
            await database().write(lambda conn: conn.execute(aged).rowcount)
        await task
        return has_waited

    return run


async def test_each_key_and_address_has_its_own_count_over_all_models(server, must_wait):
    assert not await must_wait(Model(CHAT, api_key="key-of-ana", per_minute=1))
    assert not await must_wait(Model(CHAT, api_key="key-of-bo", per_minute=1))
    elsewhere = f"{server.url}/eu/v1"
    assert not await must_wait(Model(CHAT, api_key="key-of-ana", base_url=elsewhere, per_minute=1))
    assert await must_wait(Model(MODELS["responses"], api_key="key-of-ana", per_minute=1))
    assert "key-of" not in str(await database().read(lambda c: c.execute(select(nodes)).all()))


async def test_tokens_count_as_used_and_a_large_call_needs_only_half_the_limit_free(
    server, must_wait
):
    server.respond = lambda seen: Say("Hi.", input_tokens=100, output_tokens=300)
    model = Model(CHAT, tokens_per_minute=2000)
    assert [await must_wait(model, 1000) for _ in range(4)] == [False, False, False, True]
    assert [await must_wait(model, 5000) for _ in range(3)] == [False, False, True]


async def test_a_call_in_flight_counts_at_its_bound(server, monkeypatch):
    held_back = []
    on_held_back(monkeypatch, held_back.append)
    agent = Agent("a", model=Model(CHAT, tokens_per_minute=2000), max_tokens=1000)
    await agent.run("Hi")

    async def slowly(seen):
        await until(lambda: held_back)
        return "Hi."

    server.respond = slowly
    first, second = await asyncio.gather(agent.run("Hi"), agent.run("Hi"))
    calls = sorted((run.tree.children[0].node for run in (first, second)), key=lambda n: n.ended_at)
    assert set(held_back) == {calls[1].run_id}
