"""Steering messages for runs and branches that workers walk."""

from tenuto import Agent, Worker, Workflow, runs
from tests.support.workers import PATIENCE


async def test_a_queued_run_reads_it_first_and_followers_are_told(fake):
    agent = Agent("a")
    model = fake(agent, "Done.")
    run = await (await agent.start("Go")).steer("Be brief.", by="ana")
    async with Worker([agent]):
        [event] = [event async for event in run.follow() if event.type == "steered"]
    assert (event.path, event.text, event.by) == ("steer:1", "Be brief.", "ana")
    assert [[m.text for m in request.messages] for request in model.requests] == [
        ["Go", "Be brief."]
    ]


async def test_one_queued_branch_reads_each_message(fake):
    async def respond(request):
        if [message.text for message in request.messages] == ["c"]:
            await (await runs.load("r")).steer("Again.", agent="items/item:2")
        return request.messages[-1].text

    writer = Agent("writer")
    fake(writer, respond)
    flow = Workflow("flow").map(writer, name="items", queue="default")
    run = await (await flow.start(["a", "b", "c"], id="r")).steer("Be brief.")
    async with Worker([flow], concurrency=1):
        run = await run.join(timeout=PATIENCE)
    assert (sorted(run.output), run.output[2]) == (["Again.", "Be brief.", "b"], "Again.")
    assert run.unread_messages == []
