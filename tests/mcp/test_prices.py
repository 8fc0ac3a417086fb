from decimal import Decimal

import pytest

from tenuto import Agent, BudgetExceeded, ConfigError
from tenuto.mcp import MCPServer
from tenuto.testing import call
from tests.mcp import asking_server, notes_server
from tests.support.web import serving_app


@pytest.mark.parametrize("price", [0.25, {"add": 0.25}, lambda _, given: len(given["text"]) / 16])
async def test_a_price_is_held_before_a_call_is_sent(tmp_path, fake, price):
    log = tmp_path / "log"
    fake("assistant", call("notes_add", text="milk"), call("notes_add", text="eggs"))
    async with serving_app(notes_server.build(log).streamable_http_app()) as address:
        server = MCPServer("notes", url=f"{address}/mcp", price=price)
        with pytest.raises(BudgetExceeded) as stopped:
            await Agent("assistant", tools=[server]).run("Note them", budget=0.40)

    assert (log.read_text(), stopped.value.run.cost) == ("milk\n", Decimal("0.25"))


async def test_a_call_that_goes_on_over_several_requests_is_paid_for_once(tmp_path, fake):
    fake("host", call("inn_cook", rounds=2), call("inn_book"), "Done.")
    async with serving_app(asking_server.build(tmp_path / "log").streamable_http_app()) as address:
        agent = Agent("host", tools=[MCPServer("inn", url=f"{address}/mcp", price=0.25)])
        run = await (await agent.run("Dinner")).resume({"size": 4})

    assert (run.output, run.cost) == ("Done.", Decimal("0.50"))


async def test_a_bad_price_or_name_is_refused(tmp_path):
    async with serving_app(notes_server.build(tmp_path / "log").streamable_http_app()) as address:
        with pytest.raises(ConfigError, match="A price of 'notes' must be"):
            MCPServer("notes", url=f"{address}/mcp", price={"add": -1})
        with pytest.raises(ConfigError, match="has no tool 'ad'"):
            async with MCPServer("notes", url=f"{address}/mcp", price={"ad": 1}).open():
                pass
