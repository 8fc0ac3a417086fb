"""A worker embedded in the test's own event loop."""

import asyncio
import threading
import time

import pytest

import tenuto
from tenuto import Agent, ConfigError, InputError, Model, NotContinued, RunFailed, Worker, Workflow
from tenuto.engine.client import connect, drop_finished_segments, queue_name
from tenuto.execution.host import Host
from tenuto.journal.database import database
from tenuto.journal.runs import records as runs
from tenuto.journal.runs import wakeups
from tenuto.runs import walker
from tenuto.testing import FakeModel, call
from tests.support.workers import PATIENCE, until


async def output_of(run):
    return (await run.join(timeout=PATIENCE, through_waits=True)).output


async def was_passed_on(run):
    return (await database().read(runs.get, run.id)).wake_at is not None


async def test_a_started_run_stays_queued_until_a_worker_takes_it(fake):
    greeter = Agent("greeter")
    model = fake(greeter, "Hello.")
    run = await greeter.start("Hi", id="one")
    assert (await greeter.start("Hi", id="one")).status == "queued"
    with pytest.raises(TimeoutError):
        await run.join(timeout=0.05)

    async with Worker([greeter]):
        events = [event.type async for event in run.follow()]
        with pytest.raises(ConfigError, match="already runs a Worker"):
            async with Worker([greeter]):
                pass
        broken = await greeter.start("Hi", model="nobody:knows", budget=tenuto.Budget(calls=0))
        with pytest.raises(RunFailed):
            await broken.join(timeout=PATIENCE)

    assert (events[0], events[-1], await output_of(run)) == ("started", "end", "Hello.")
    assert len(model.requests) == 1
    assert await asyncio.to_thread(drop_finished_segments, database(), 0) == 0
    await greeter.start("Hi again")
    assert await asyncio.to_thread(drop_finished_segments, database(), time.time() + 1) == 2


async def test_a_run_and_its_queue_entry_are_saved_together_or_not_at_all():
    flow = Workflow("flow").step(lambda state: 1)
    await flow.start(id="kept")

    def refuse(*_):
        raise RuntimeError("No room.")

    wakeups.use_queue(database().engine, refuse)
    with pytest.raises(RuntimeError, match="No room"):
        await flow.start(id="lost")
    assert [run.id for run in await tenuto.runs.list()] == ["kept"]


async def test_timers_and_answers_move_a_waiting_run_on(fake):
    @tenuto.tool(approval=True)
    def refund(ctx: tenuto.Context[str]) -> str:
        """Pay a refund."""
        return ctx.deps

    clerk = Agent("clerk", tools=[refund])
    model = fake(clerk, call(refund), "Refunded.")
    flow = (
        Workflow("flow", deps=lambda: "the shop")
        .step(clerk, "Refund it.")
        .sleep(0.2)
        .await_human("sign_off", timeout=0.2, default="nobody came")
    )
    async with Worker([flow]):
        run = await (await flow.start()).join(timeout=PATIENCE)
        assert [wait.kind for wait in run.waits] == ["approval"]
        await (await tenuto.runs.load(run.id)).approve()
        assert await output_of(run) == "nobody came"
    assert model.tool_results[0].content == "the shop"


async def test_a_worker_serves_runs_begun_with_run_where_it_has_their_deps():
    asking = Workflow("asking", deps=lambda ctx: "made").await_human("ok").step(lambda s: s.deps)
    needy = Workflow("needy").await_human("ok").step(lambda s: s.deps)
    timed = Workflow("timed").await_human("ok", timeout=1, default="late")
    left, answered = await needy.run(deps="given"), await asking.run(deps="given")
    for run in left, answered:
        with pytest.warns(NotContinued):
            await (await tenuto.runs.load(run.id)).resume()
    overdue = await timed.run()

    async with Worker([asking, needy, timed], queues=["other"]):
        assert [await output_of(answered), await output_of(overdue)] == ["made", "late"]
    assert (await needy.run(id=left.id, deps="given")).output == "given"


async def test_a_run_is_left_for_a_worker_whose_code_fits(caplog, monkeypatch):
    monkeypatch.setattr(walker, "LOOK_AGAIN_SECONDS", 1)
    old = Workflow("flow").step(lambda s: 1, name="a").await_human("ok")
    new = Workflow("flow").step(lambda s: 1, name="renamed").await_human("ok")
    added = Workflow("added").step(lambda s: "new code")
    async with Worker([old]):
        begun = await (await old.start()).join(timeout=PATIENCE)
        unknown = await added.start()
        await until(lambda: was_passed_on(unknown))

    await begun.resume("yes")
    async with Worker([new, added]):
        assert await output_of(unknown) == "new code"
        await until(lambda: was_passed_on(begun))
    assert "'a'" in caplog.text

    async with Worker([old]):
        assert await output_of(begun) == "yes"


async def test_each_queue_has_its_own_slots_and_others_are_left_alone():
    gate, inside = asyncio.Event(), []

    async def hold(state):
        inside.append(state.input)
        if state.input == "bulk":
            await gate.wait()

    flow = Workflow("flow").step(hold)
    bulk = [await flow.start("bulk", queue="bulk") for _ in range(5)]
    elsewhere = await flow.start("elsewhere", queue="_dbos_internal_queue")
    async with Worker([flow], queues=["bulk", "urgent"], concurrency=2):
        await until(lambda: len(inside) >= 2)
        await output_of(await flow.start("urgent", queue="urgent"))
        assert inside == ["bulk", "bulk", "urgent"]
        gate.set()
        await asyncio.gather(*map(output_of, bulk))
    assert (await elsewhere.refresh()).status == "queued"


async def test_a_worker_keeps_its_own_limit_when_a_larger_one_raises_the_queues():
    gate, inside = asyncio.Event(), []

    async def hold(state):
        inside.append(state.input)
        await gate.wait()

    flow, probe = Workflow("flow").step(hold), Workflow("probe").step(lambda state: 1)
    async with Worker([flow, probe], queues=["bulk", "other"], concurrency=1):
        engine = await asyncio.to_thread(connect, database())
        larger = {"worker_concurrency": 3, "on_conflict": "always_update"}
        await engine.register_queue_async(queue_name("bulk"), **larger)
        started = [await flow.start(number, queue="bulk") for number in range(3)]

        async def has_taken_all():
            return len(await engine.list_workflows_async(status="PENDING", load_input=False)) == 3

        await until(has_taken_all)
        await output_of(await probe.start(queue="other"))
        held = len(inside)
        gate.set()
        await asyncio.gather(*map(output_of, started))
    assert (held, len(inside)) == (1, 3)


async def test_odd_text_in_one_runs_deps_does_not_stop_the_sweep():
    timed = Workflow("timed").await_human("ok", timeout=0.2, default="late")
    await timed.run(deps={"user\0_id": "ana", "user_id\ud800": "ana"})
    overdue = await timed.run()
    async with Worker([timed]):
        run = await overdue.join(timeout=PATIENCE, through_waits=True)
    assert run.output == "late"


async def test_a_call_that_outlasts_the_grace_is_booked_and_sent_again(fake):
    async def hang(request):
        await asyncio.Future()

    agent = Agent("agent")
    model = fake(agent, hang, "Done.", price=tenuto.Price(input=1, output=1))
    async with Worker([agent], grace=0):
        run = await agent.start("Go.")
        await until(lambda: model.requests)
    run = await run.refresh()
    assert run.status == "queued"
    assert run.cost == run.estimated_cost > 0

    async with Worker([agent]):
        assert await output_of(run) == "Done."


@pytest.mark.sqlite_only
@pytest.mark.allow_model_requests
async def test_models_are_prepared_before_any_run_is_taken(monkeypatch):
    model = FakeModel("Hello.")
    model.ready = False
    async with Worker([Workflow("flow").step(Agent("inner", model=model), "Hi")]):
        assert model.ready

    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
    with pytest.raises(ConfigError, match="ANTHROPIC_API_KEY"):
        async with Worker([Agent("keyless", model=Model("anthropic:claude-haiku-4-5"))]):
            pass


@pytest.mark.sqlite_only
async def test_bad_arguments_are_refused():
    agent = Agent("agent")
    for definitions, options, problem in [
        (agent, {}, "list of agents"),
        ([], {}, "list of agents"),
        (["app"], {}, "list of agents"),
        ([agent, Agent("agent")], {}, "Two different agents"),
        ([agent], {"queues": []}, "at least one queue"),
        ([agent], {"concurrency": 0}, "concurrency"),
        ([agent], {"grace": -1}, "grace"),
    ]:
        with pytest.raises(ConfigError, match=problem):
            Worker(definitions, **options)
    with pytest.raises(InputError, match="deps= function"):
        await agent.start("Hi", deps=object())


@pytest.mark.parametrize("grace", [PATIENCE, 0])
async def test_stopping_never_repeats_a_tool_that_goes_on_to_call_an_agent(
    fake, grace, monkeypatch
):
    charges, is_stopping = [], threading.Event()
    # The tool goes on only once its run has been told to finish, or with no grace, to break off.
    order = Host.drain if grace else Host.abort
    monkeypatch.setattr(Host, order.__name__, lambda host: (order(host), is_stopping.set()))
    writer = Agent("writer")
    fake(writer, "Receipt.")

    def charge() -> str:
        charges.append(1)
        assert is_stopping.wait(PATIENCE)
        return writer.run_sync("Write a receipt.").output

    agent = Agent("cashier", tools=[charge])
    fake(agent, call(charge), "Done.")
    async with Worker([agent], grace=grace):
        run = await agent.start("Charge it.")
        await until(lambda: charges)
    async with Worker([agent]):
        run = await run.join(timeout=PATIENCE)

    assert charges == [1]
    assert [wait.kind for wait in run.waits] == ([] if grace else ["outcome"])
