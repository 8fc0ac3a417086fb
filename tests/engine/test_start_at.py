"""Runs that are started for later."""

import asyncio
from datetime import UTC, datetime, timedelta

import httpx2
import pytest

import tenuto
from tenuto import Agent, InputError, Worker, Workflow
from tenuto.engine.client import connect
from tenuto.journal.database import database
from tenuto.journal.runs import records
from tenuto.web import dashboard_app
from tests.engine import app
from tests.support import cli
from tests.support.workers import PATIENCE, until

clock = Workflow("clock").step(lambda state: datetime.now(UTC))
TOMORROW = timedelta(days=1)


async def output_of(run):
    return (await run.join(timeout=PATIENCE)).output


async def test_a_run_begins_no_sooner_than_it_is_due_and_at_once_if_that_has_passed():
    async with Worker([clock]):
        soon = await clock.start(at=timedelta(seconds=1))
        overdue = await clock.start(at=datetime(2001, 1, 1, tzinfo=UTC))
        assert await output_of(soon) >= soon.due_at > overdue.due_at
        assert await output_of(overdue)


async def test_nothing_starts_it_early_and_it_can_be_cancelled():
    when = datetime.now(UTC).replace(microsecond=0) + TOMORROW
    member = await clock.start(group="first")
    run = await clock.start(at=when, id="later", key="reminder", group="second", after="first")
    assert (await clock.start(key="reminder")).id == run.id
    assert (await clock.start(id="later", at=timedelta())).due_at == when

    async with Worker([clock]):
        await output_of(member)
        await run.retry()
        for waiting in clock.run(id="later"), run.join(), tenuto.runs.join_group("second"):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(waiting, 0.2)

        def make_due(conn):
            records.change(conn, records.get(conn, run.id), wake_at=1)

        await database().write(make_due)  # As a worker without the definition leaves it.
        async with asyncio.timeout(PATIENCE):
            while ((await run.refresh()).snapshot.record.wake_at or 0) < 2:  # noqa: ASYNC110
                await asyncio.sleep(0.05)

    [listed] = await tenuto.runs.list(status="queued")
    assert (listed.id, listed.due_at, (await run.refresh()).tree) == ("later", when, None)
    assert (await run.cancel()).status == "cancelled"


async def test_deleting_it_takes_its_timer_too():
    run = await clock.start(at=TOMORROW)
    client = await asyncio.to_thread(connect, database())
    assert [entry.status for entry in await client.list_workflows_async()] == ["DELAYED"]
    await tenuto.runs.delete((await run.cancel()).id)
    assert await client.list_workflows_async() == []


async def test_the_time_outlasts_the_worker_that_was_up_when_it_was_set(spawn):
    first = spawn()
    await until(lambda: first.is_ready)
    first.destroy()
    run = await app.echo.start("later", at=timedelta(seconds=1))
    second = spawn()
    assert (await output_of(run), app.calls()) == ("LATER", [("later", second.pid)])


async def test_a_replay_does_not_start_a_detached_reminder_again():
    async def remind(state):
        return (await clock.start(at=TOMORROW, detach=True)).id

    attempts = []

    async def flaky(state):
        attempts.append(await remind(state))
        assert len(attempts) > 1

    with pytest.raises(tenuto.RunFailed) as failed:
        await Workflow("flow").step(flaky).run()
    await failed.value.run.retry()
    assert [run.id for run in await tenuto.runs.list(name="clock")] * 2 == attempts


@pytest.mark.sqlite_only
def test_commands_say_when_it_is_due():
    run = clock.start_sync(at=datetime(2099, 6, 15, 12, tzinfo=UTC))
    assert "due 2099-06-1" in cli.tenuto("runs").out
    assert "due 2099-06-1" in cli.tenuto("show", run.id).out
    assert cli.tenuto("show", run.id, "--json").json["due_at"].startswith("2099-06-15T12")


@pytest.mark.sqlite_only
async def test_the_dashboard_does_not_call_it_stalled():
    run = await clock.start(at=TOMORROW)
    transport = httpx2.ASGITransport(dashboard_app(authenticate=lambda request: "ana"))
    async with httpx2.AsyncClient(transport=transport, base_url="http://localhost") as client:
        page = (await client.get("/run", params={"id": run.id})).text
    assert "Due in " in page
    assert "No process is working" not in page


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"at": datetime(2030, 1, 1)}, "has no time zone"),
        ({"at": 60}, "a datetime or a timedelta"),
        ({"at": timedelta.max}, "100 years"),
        ({"at": datetime.max.replace(tzinfo=UTC)}, "100 years"),
        ({"at": TOMORROW, "conversation": "c"}, "hold up"),
    ],
)
async def test_a_time_that_cannot_work_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        await Agent("agent").start("Hi", **options)
    assert await tenuto.runs.list() == []
