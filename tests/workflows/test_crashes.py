"""Runs outlive their processes. These are real ones, which exit or are killed."""

import asyncio
from collections import Counter

import pytest

from tenuto import RunNotFound, runs
from tests.support.processes import spawned
from tests.workflows import everything
from tests.workflows.everything import ledger, play


@pytest.fixture(autouse=True)
def _empty_ledger(tmp_path, monkeypatch):
    monkeypatch.setenv("LEDGER", str(tmp_path / "ledger"))


async def in_a_process(function, *args, **options):
    with spawned(function, *args, **options) as process:
        await asyncio.to_thread(process.popen.wait)
        return await process.result()


def nodes_of(node):
    return [node, *(below for child in node.children for below in nodes_of(child))] if node else []


async def finished_in(run_id):
    try:
        return [n for n in nodes_of((await runs.load(run_id)).tree) if n.status == "completed"]
    except RunNotFound:
        return []


async def test_a_deep_approval_in_one_branch_is_given_by_another_process():
    assert await in_a_process(everything.begin) == "waiting"
    run = await runs.load("r")
    [wait] = run.waits
    assert wait.path == "parallel/financial/turn:1/tool:0/clerk/turn:1/tool:0/approval"
    assert run.outputs == {"legal": "legal(terms)", "writer": "writer(terms)"}
    assert "paid r" not in ledger()

    assert await in_a_process(everything.approve, wait.id) == "completed"

    assert (await run.refresh()).outputs["financial"] == "financial(clerk(paid 5))"
    assert Counter(ledger()) == {
        "model financial": 2,
        "model clerk": 2,
        "model legal": 1,
        "model writer": 1,
        "paid r": 1,
    }


async def kill_and_finish(moment, stride):
    """Check the runs killed at every `stride`th write. Returns the kinds of wait that they met."""
    killed = await in_a_process(everything.sweep, moment, stride, lease_seconds=0.5)
    unharmed = await everything.everything.load("unharmed")
    calls = Counter(n.path for n in await finished_in("unharmed") if n.kind == "model")
    assert len(killed) * stride > 2 * len(calls) > 0

    kinds_of_wait = set()
    for run_id in killed:
        saved, so_far = await finished_in(run_id), len(ledger())

        run = await play(run_id)

        since = ledger()[so_far:]
        unsaved = calls - Counter(node.path for node in saved)
        assert run.output == unharmed.output, run_id
        assert sum(line.startswith("model") for line in since) == len(unsaved), run_id
        assert not {f"function {run_id} {node.path}" for node in saved} & set(since), run_id
        assert ledger().count(f"paid {run_id}") == 1, run_id
        kinds_of_wait |= {answer.kind for answer in run.answers}
    return kinds_of_wait


@pytest.mark.exhaustive
@pytest.mark.sqlite_only
@pytest.mark.timeout(900)
@pytest.mark.parametrize("moment", ["before", "after"])
async def test_a_kill_at_any_write_changes_nothing_and_repeats_no_saved_call(moment):
    assert await kill_and_finish(moment, 1) == {"approval", "outcome", "human", "event"}


@pytest.mark.sqlite_only
@pytest.mark.parametrize(("moment", "stride"), [("before", 11), ("after", 13)])
async def test_a_kill_at_a_few_of_the_writes_changes_nothing(moment, stride):
    assert await kill_and_finish(moment, stride) >= {"approval", "human", "event"}
