"""A result shares a commit with the start that follows it, and is saved whatever follows."""

import pytest

from tenuto import Agent, Price, runs, tool
from tenuto.execution.host import Host
from tenuto.runs.definition import run_on
from tenuto.testing import call
from tests.support.processes import until

PRICE = Price(input=1, output=1)


async def saved(run_id):
    nodes = (await runs.load(run_id)).snapshot.tree.below()
    return [node.path for node in nodes if node.status == "completed"]


async def test_each_result_is_saved_before_any_code_sees_it(fake):
    seen = []

    async def look(*_):
        seen.append(await saved("r"))
        return "Done."

    async def gate():
        await look()

    @tool(approval=gate)
    async def check() -> str:
        return await look()

    agent = Agent("support", tools=[check])
    fake(agent, call(check), look)
    await agent.run("Go", id="r")

    assert seen == [["turn:1"], ["turn:1"], ["turn:1", "turn:1/tool:0"]]


async def test_a_quick_tool_is_saved_while_its_slow_sibling_runs(fake):
    def quick() -> str:
        return "quick"

    async def slow() -> str:
        await until(lambda: has_saved("turn:1/tool:0"))
        return "slow"

    async def has_saved(path):
        return path in await saved("r")

    agent = Agent("support", tools=[quick, slow])
    model = fake(agent, [call(quick), call(slow)], "Done.")
    await agent.run("Go", id="r")

    assert [result.content for result in model.tool_results] == ["quick", "slow"]


async def test_a_reply_that_lands_after_a_cancel_is_settled_and_its_tool_never_starts(fake):
    def pay() -> str:
        pytest.fail("It was cancelled.")

    async def cancel_first(request):
        await (await runs.load("r")).cancel()
        return call(pay)

    agent = Agent("support", tools=[pay])
    fake(agent, cancel_first, price=PRICE)
    run = await agent.run("Go", id="r")

    assert (run.status, run.estimated_cost, await saved("r")) == ("cancelled", 0, ["turn:1"])
    assert (await runs.list())[0].cost == run.cost > 0


async def test_a_tool_that_a_stop_kept_from_starting_is_not_in_doubt(fake):
    paid = []

    def pay() -> None:
        paid.append(1)

    def stop_first(request):
        host.drain()
        return call(pay)

    agent = Agent("support", tools=[pay])
    fake(agent, stop_first, "Done.")
    host = Host(agent)
    await run_on(host, "Go", {"id": "r"})
    assert paid == []

    assert ((await agent.run(id="r")).output, paid) == ("Done.", [1])
