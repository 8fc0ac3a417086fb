"""What an agent asks its provider to cache."""

import json

import pytest

from tenuto import Agent, ConfigError, Workflow
from tests.support.provider_server import MODELS

CLAUDE = MODELS["anthropic"]
LONG = "Follow the house style. " * 300


def lookup(id: int) -> str:
    """Fetch an order."""
    return "Shipped."


def cached(seen):
    """Whether the instructions are marked for the cache, and whether the messages are."""
    in_messages = "cache_control" in seen.body or "cache_control" in json.dumps(
        seen.body["messages"]
    )
    return "cache_control" in json.dumps(seen.body.get("system")), in_messages


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (False, False)),
        ({"cache": True}, (True, False)),
        ({"tools": [lookup]}, (True, True)),
        ({"tools": [lookup], "cache": True}, (True, True)),
        ({"tools": [lookup], "cache": False}, (False, False)),
    ],
)
async def test_a_single_run(server, settings, expected):
    run = await Agent("a", instructions=LONG, model=CLAUDE, **settings).run("Hi")
    assert cached(server.requests[0]) == expected
    sent = await run.request("turn:1")
    assert (sent.cache, sent.cache and sent.cache_messages) == expected


@pytest.mark.parametrize(
    ("instructions", "items", "is_cached"),
    [(LONG, 2, True), (LONG, 1, False), ("Short.", 2, False), (lambda ctx: LONG, 2, False)],
    ids=["shared", "one item", "short", "may differ"],
)
async def test_a_map_caches_a_prefix_that_its_items_share(server, instructions, items, is_cached):
    agent = Agent("a", instructions=instructions, model=CLAUDE)
    workflow = Workflow("w").map(Workflow("each").step(agent), name="all").step(agent)
    await workflow.run(["Hi"] * items)
    assert list(map(cached, server.requests)) == [(is_cached, False)] * items + [(False, False)]


def test_another_value_is_refused():
    with pytest.raises(ConfigError, match="True, False or None"):
        Agent("a", cache="1h")
