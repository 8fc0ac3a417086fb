"""Erasing runs that worker processes have queued up or under way."""

import pytest

from tenuto import Budget, InputError, budgets, runs
from tenuto.journal.database import database
from tenuto.journal.runs import records
from tests.engine import app
from tests.support.ledger import assert_nothing_held
from tests.support.traces import stored_text
from tests.support.workers import PATIENCE, until

ACME = {"tenant": "acme"}


async def test_a_worker_outlives_the_erasing_of_its_runs_and_writes_nothing_back(spawn, board):
    worker, team = spawn("--concurrency", "3"), Budget(5, name="team")
    await app.echo.start("held-acme", id="acme-1", metadata=ACME, budget=team, group="batch")
    await app.spread.start(["held-acme-a", "held-acme-b"], id="acme-2", metadata=ACME, budget=team)
    await until(lambda: len(app.prompts()) == 3)
    await app.echo.start("acme-queued", id="acme-3", metadata=ACME)
    await app.echo.start("acme-after", id="acme-4", metadata=ACME, after="batch")
    follower = await app.echo.start("report", after="batch")
    branch, _ = (await database().read(records.snapshot, "acme-2")).parts.values()
    with pytest.raises(InputError, match="is a queued branch"):
        await runs.delete(branch.id)

    assert await runs.delete(metadata=ACME) == 4

    assert "acme" not in stored_text()
    (board / "go").touch()
    assert (await follower.join(timeout=PATIENCE)).output == "REPORT"
    worker.terminate()
    assert await worker.ended() == 0
    assert "acme" not in stored_text().lower()
    assert len(app.prompts()) == 4
    assert "acme" not in worker.output
    assert "Traceback" not in worker.output
    await assert_nothing_held()
    (booked,) = await budgets.list()
    assert (float(booked.spent), booked.estimated) == (0.3, booked.spent)
