"""`id=`, `load`, `cancel`, pacing and the `_sync` twins."""

import asyncio

import pytest
from sqlalchemy import update

from tenuto import Agent, InputError, NotContinued, RunError, RunFailed, RunNotFound, tool
from tenuto.journal.database import database
from tenuto.journal.db.tables import nodes
from tenuto.testing import FakeModel, call, fail
from tests.support.ledger import CENT_A_TOKEN, assert_nothing_held, on_held_back
from tests.support.processes import until

agent = Agent("clerk", max_tokens=10)


async def test_the_same_id_follows_or_returns_the_one_run(fake):
    model = fake(agent, "Done.")
    together = await asyncio.gather(*(agent.run("Go", id="r") for _ in range(4)))
    later = [await agent.run("Go", id="r"), await agent.run(id="r"), await agent.load("r")]
    assert {run.output for run in together + later} == {"Done."}
    assert len(model.requests) == 1


async def test_an_id_belongs_to_one_input_and_one_definition(fake):
    fake(agent, "Done.")
    run = await agent.run("Go", id="r")
    with pytest.raises(InputError, match="other input"):
        await agent.run("Stop", id="r")
    with pytest.raises(InputError, match="belongs to the agent 'clerk'"):
        await Agent("other").run("Go", id="r")
    with pytest.raises(RunNotFound):
        await agent.load("missing")
    with pytest.raises(InputError, match="Only a failed run"):
        await run.retry()


async def test_cancel_keeps_the_call_under_way_and_starts_nothing_more(fake):
    paid = []

    def pay() -> None:
        paid.append(1)

    answer = asyncio.Future()
    model = fake("payer", lambda request: answer, price=CENT_A_TOKEN)
    payer = Agent("payer", tools=[pay], max_tokens=100)
    running = asyncio.create_task(payer.run("Go", id="r"))
    await until(lambda: model.requests)
    await (await payer.load("r")).cancel()
    answer.set_result(call(pay))

    run = await running
    assert (run.status, paid, run.estimated_cost) == ("cancelled", [], 0)
    assert run.cost > 0
    with pytest.raises(RunError, match="it is cancelled"):
        _ = run.output
    await assert_nothing_held()


async def test_cancelling_the_caller_inside_a_tool_leaves_its_outcome_in_doubt(fake):
    inside = asyncio.Event()

    async def pay() -> None:
        inside.set()
        await asyncio.Future()

    fake("payer", call(pay))
    payer = Agent("payer", tools=[pay])
    running = asyncio.create_task(payer.run("Go", id="r"))
    await inside.wait()
    running.cancel()
    await asyncio.wait([running])
    assert [wait.kind for wait in (await payer.run(id="r")).waits] == ["outcome"]


async def test_max_concurrent_holds_across_runs(monkeypatch):
    in_flight, peaks, held_back = [], [], set()
    on_held_back(monkeypatch, held_back.add)

    async def reply(request):
        in_flight.append(1)
        await until(lambda: peaks or len(in_flight) + len(held_back) >= 6)
        peaks.append(len(in_flight))
        return str(in_flight.pop())

    model = FakeModel(reply)
    model.max_concurrent = 2
    await asyncio.gather(*(agent.run("Go", model=model) for _ in range(6)))
    assert max(peaks) <= 2


async def test_per_minute_holds_a_call_back_until_an_earlier_one_is_a_minute_old(monkeypatch):
    held_back = []
    on_held_back(monkeypatch, held_back.append)
    model = FakeModel("First.", "Second.")
    model.per_minute = 1
    await agent.run("Go", model=model)
    second = asyncio.create_task(agent.run("Go", model=model))
    await until(lambda: len(held_back) > 1 or second.done())
    assert len(model.requests) == 1
    aged = update(nodes).values(started_at=nodes.c.started_at - 60)
    await database().write(lambda conn: conn.execute(aged).rowcount)
    assert (await second).output == "Second."


def test_the_sync_twins_need_no_event_loop(fake):
    fake(agent, fail(retryable=False), "Done.")
    for _ in range(2):  # A failed run stays failed until it is retried.
        with pytest.raises(RunFailed):
            agent.run_sync("Go", id="r")
    run = agent.load_sync("r").retry_sync()
    assert run.refresh_sync().output == "Done."
    assert run.request_sync("turn:1").messages[0].text == "Go"


async def test_the_sync_twins_work_under_a_running_loop_as_in_a_notebook(fake):
    fake(agent, "Done.")
    assert agent.run_sync("Go").output == "Done."


@pytest.mark.parametrize("annotation", [None, dict[str, list[set[int]]]])
async def test_a_set_is_the_same_input_in_any_order(fake, annotation):
    typed = Agent("clerk", input=annotation)
    model = fake(typed, "Done.")
    assert list({*(0, 8)}) != list({*(8, 0)})

    for tags in ({*(0, 8)}, {*(8, 0)}):
        assert (await typed.run({"tags": [tags]}, id="r")).output == "Done."
    assert len(model.requests) == 1


async def test_a_run_begun_with_a_model_object_never_goes_on_with_another(fake):
    @tool(approval=True)
    def look() -> None: ...

    own, private = FakeModel("Own."), FakeModel(call(look), "Private.")
    reader = Agent("reader", model=own, tools=[look])
    await reader.run("Go", id="r", model=private)

    with pytest.warns(NotContinued):
        await (await reader.load("r")).approve()

    assert (await reader.run(id="r", model=private)).output == "Private."
    assert not own.requests
