import asyncio

import pytest

import tenuto
from tenuto import InputError, RunFailed, Worker, Workflow
from tests.support.workers import PATIENCE

asking = Workflow("asking").await_human("ok")


async def test_a_key_has_one_active_run_however_many_start_it_at_once():
    started = await asyncio.gather(*(asking.start(n, key="sync") for n in range(20)))
    assert len({run.id for run in started}) == len(await tenuto.runs.list()) == 1
    with pytest.raises(InputError, match="belongs to the workflow 'asking'"):
        await Workflow("other").step(lambda state: 1).start(key="sync")

    await started[0].cancel()
    assert (await asking.start(key="sync")).id != started[0].id


async def test_a_failed_run_cannot_be_retried_past_the_new_holder_of_its_key():
    flow = Workflow("flow").step(lambda state: 1 / state.input).await_human("ok")
    with pytest.raises(RunFailed) as failed:
        await flow.run(0, key="sync")
    await flow.run(1, key="sync")
    with pytest.raises(InputError, match="now active under the key 'sync'"):
        await failed.value.run.retry()


async def test_a_follow_up_runs_once_when_the_last_member_has_ended_in_any_way():
    gate, reports = asyncio.Barrier(8), []

    async def together(state):
        await gate.wait()
        return 1 / state.input

    async def summarise(state):
        reports.append(sorted(run.status for run in await tenuto.runs.list(group="batch")))

    member, report = Workflow("member").step(together), Workflow("report").step(summarise)
    members = [await member.start(number, group="batch") for number in range(8)]
    unserved = await member.start(1, group="batch", queue="nobody")
    follow_up = await report.start(after="batch", id="report")
    await unserved.cancel()
    with pytest.raises(TimeoutError):
        await tenuto.runs.join_group("batch", timeout=0.05)

    async with Worker([member, report]):
        ended = await tenuto.runs.join_group("batch", timeout=PATIENCE)
        await follow_up.join(timeout=PATIENCE)
        assert (await report.start(after="batch", id="report")).status == "completed"
        assert reports == [["cancelled", *["completed"] * 7, "failed"]]
        await (await report.start(after="batch")).join(timeout=PATIENCE)
    assert [run.id for run in ended] == [run.id for run in (*members, unserved)]
    assert len(reports) == 2


async def test_a_follow_up_needs_a_group_that_exists():
    with pytest.raises(InputError, match="has no runs"):
        await asking.start(after="misspelt")
