"""Branches that are queued for workers."""

import asyncio

import pytest

import tenuto
from tenuto import Agent, BudgetExceeded, Failed, Price, RunFailed, Step, Worker, Workflow
from tenuto.journal.database import database
from tenuto.journal.runs import records as runs
from tenuto.testing import FakeModel
from tests.support.workers import PATIENCE, until


async def joined(run):
    return await run.join(timeout=PATIENCE)


async def test_one_slot_is_enough_for_nested_fan_outs_under_the_parents_budget(fake):
    writer = Agent("writer", max_tokens=10)
    model = fake(writer, lambda r: r.messages[0].text.upper(), price=Price(input=0, output=1000))
    inner = Workflow("inner").map(writer, queue="default")
    outer = Workflow("outer").map(inner, queue="default")
    words = [["a", "b"], ["c", "d"]]

    async with Worker([outer], concurrency=1):
        run = await outer.start(words, budget=tenuto.Budget(calls=3))
        with pytest.raises(BudgetExceeded) as stopped:
            await joined(run)
        assert len(model.requests) == 3
        run = await joined(await stopped.value.run.retry(budget=tenuto.Budget(calls=4)))
        here = await outer.run(words)

    assert run.output == here.output == [["A", "B"], ["C", "D"]]
    assert (run.usage.calls, len(model.requests)) == (4, 8)
    assert run.cost == run.tree.cost == here.cost > 0
    assert {each.id for each in await tenuto.runs.list()} == {run.id, here.id}


async def test_a_branch_can_wait_and_time_out_while_its_siblings_go_on():
    seen = []
    flow = Workflow("flow", hooks=[lambda notice: seen.append(notice.event.type)]).parallel(
        Workflow("asked").await_human("question"),
        Workflow("napping").sleep(0.1).step(lambda state: "rested"),
        Step(lambda state: state.input, name="plain"),
        queue="default",
    )
    async with Worker([flow]):
        run = await flow.start("input")

        async def only_the_question_is_left():
            now = await run.refresh()
            return now.status == "waiting" and "napping" in now.outputs and now

        run = await until(only_the_question_is_left)
        seen.clear()
        run = await joined(await run.resume("answer"))
        await until(lambda: "end" in seen)
    assert run.output == {"asked": "answer", "napping": "rested", "plain": "input"}
    assert seen.count("resumed") == 1


async def test_a_failed_branch_fails_the_run_only_once_its_siblings_have_ended():
    gate, failing, done = asyncio.Event(), asyncio.Event(), []
    broken = {0}

    async def work(state):
        if state.item in broken:
            await failing.wait()
            raise ValueError("No good.")
        if state.item == 2:
            failing.set()
            await gate.wait()
        done.append(state.item)
        return state.item

    flow = Workflow("flow").map(work, queue="default", concurrency=2)
    tolerant = Workflow("tolerant").map(work, queue="default", collect_failures=True)

    async def has_seen_the_failure():
        snapshot = await database().read(runs.snapshot, run.id)
        failed = any(part.status == "failed" for part in snapshot.parts.values())
        return failed and not snapshot.record.has_work and snapshot

    async with Worker([flow, tolerant]):
        run = await flow.start([0, 1, 2])
        assert (await until(has_seen_the_failure)).record.status == "running"
        gate.set()
        with pytest.raises(RunFailed, match="No good"):
            await joined(run)
        assert done == [1, 2]
        first, second = (await joined(await tolerant.start([0, 1]))).output
        assert (type(first), second) == (Failed, 1)

        broken.clear()
        assert (await joined(await run.retry())).output == [0, 1, 2]
    assert done == [1, 2, 1, 0]


async def test_cancelling_a_run_cancels_its_branches(fake):
    gate = asyncio.Event()

    async def slowly(request):
        await gate.wait()
        return "Paid for."

    writer = Agent("writer")
    model = fake(writer, slowly, price=Price(input=1, output=1))
    flow = Workflow("flow").map(writer, queue="default")
    last = Workflow("last").step(lambda state: "behind all of them")
    async with Worker([flow, last], concurrency=1):
        run = await flow.start(list("abcd"))
        await until(lambda: model.requests)
        await run.cancel()
        gate.set()
        await joined(await last.start())
    run = await run.refresh()
    assert (run.status, len(model.requests)) == ("cancelled", 1)
    assert run.cost > run.estimated_cost == 0


async def test_objects_that_cannot_reach_a_worker_are_refused():
    flow = Workflow("flow").map(lambda state: state.deps, queue="default")
    with pytest.raises(RunFailed, match="deps= function"):
        await flow.run([1], deps=object())
    with pytest.raises(RunFailed, match="model object"):
        await flow.run([1], model=FakeModel())


async def test_one_retry_reaches_every_branch_that_failed():
    broken, both_began = {0, 2}, asyncio.Barrier(2)

    async def work(number: int) -> int:
        if number in broken:
            await both_began.wait()
            raise ValueError("No good.")
        return number

    flow = Workflow("flow").map(work, queue="default", concurrency=2)
    async with Worker([flow]):
        run = await flow.start([0, 1, 2, 3])
        with pytest.raises(RunFailed, match="No good"):
            await joined(run)
        broken.clear()
        assert (await joined(await run.retry())).output == [0, 1, 2, 3]


async def test_workers_take_their_items_from_the_saved_list():
    unsent = list("abcd")

    def send(order: str) -> str:
        unsent.remove(order)
        return order

    flow = Workflow("flow").map(send, over=lambda _: list(unsent), queue="default", concurrency=1)
    async with Worker([flow]):
        assert (await joined(await flow.start())).output == list("abcd")
