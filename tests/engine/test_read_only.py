"""A database that can be read but not written, as in a failover or on a full disk."""

import asyncio
import resource
import signal

import pytest
from sqlalchemy import event, make_url

from tenuto import Agent, Budget, DatabaseError, Worker, Workflow, budgets, configure
from tenuto.journal.database import database
from tenuto.testing import FakeModel
from tests.support.ledger import CENT_A_TOKEN, costing
from tests.support.postgres import PASSWORD, USER, Postgres
from tests.support.processes import spawned, until


async def assert_a_reply_outlives(begin, end, *, queued=False):
    """`begin` starts the fault while the call is in flight, and `end` mends it once it is felt."""

    async def reply(request):
        await begin()
        return costing(3)

    model = FakeModel(reply, price=CENT_A_TOKEN)
    clerk = Agent("clerk", model=model, max_tokens=10, budget=Budget(1, name="team"))

    async def through_a_worker():
        async with Worker([clerk]):
            return await (await clerk.start("Go")).join()

    running = asyncio.create_task(through_a_worker() if queued else clerk.run("Go"))
    await until(lambda: running.done() or database().last_outage_at > 0)
    end()
    run, (team,) = await running, await budgets.list()
    assert (run.output, len(model.requests)) == ("Done.", 1)
    assert (team.spent * 100, team.estimated, team.held) == (3, 0, 0)


@pytest.mark.postgres_only
@pytest.mark.parametrize("queued", [False, True])
async def test_connections_that_stay_read_only_are_replaced(postgres, tenuto_database_url, queued):
    name = make_url(tenuto_database_url).database

    async def demote():
        # Only new sessions get the setting, and they keep it after it is reset.
        postgres.execute(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
        postgres.execute(
            f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{name}'"
        )
        database().engine.dispose()

    def promote():
        postgres.execute(f"ALTER DATABASE {name} RESET default_transaction_read_only")

    await assert_a_reply_outlives(demote, promote, queued=queued)


@pytest.mark.postgres_only
async def test_of_several_hosts_the_one_that_takes_writes_is_used(
    postgres, postgres_binaries, tenuto_database_url
):
    name = make_url(tenuto_database_url).database
    with Postgres(postgres_binaries) as demoted:
        demoted.execute(f"CREATE DATABASE {name}")
        demoted.execute(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
        hosts = f"host=127.0.0.1:{demoted.port}&host=127.0.0.1:{postgres.port}"
        configure(database_url=f"postgresql://{USER}:{PASSWORD}@/{name}?{hosts}")
        run = await Agent("clerk", model=FakeModel(lambda request: "Saved.")).run("Go")
    assert run.output == "Saved."


@pytest.mark.sqlite_only
async def test_a_sqlite_connection_that_stays_read_only_is_replaced():
    def make_read_only(conn):  # As one is that was opened while the file was.
        conn.connection.dbapi_connection.execute("PRAGMA query_only = ON")

    async def begin():
        event.listen(database().engine, "begin", make_read_only)

    await assert_a_reply_outlives(
        begin, lambda: event.remove(database().engine, "begin", make_read_only)
    )


def rename_table(old, new):
    with database().engine.begin() as conn:
        schema = "" if database().is_sqlite else "tenuto."
        conn.exec_driver_sql(f"ALTER TABLE {schema}{old} RENAME TO {new}")


async def test_a_run_whose_writes_were_refused_can_go_on_beside_live_ones():
    began, may_end, faults = asyncio.Event(), asyncio.Event(), [("tenuto_blobs", "moved")]

    async def keep_the_lease(_: str):
        began.set()
        await may_end.wait()

    def reply(request):
        if faults:
            rename_table(*faults.pop())
        return costing(3)

    model = FakeModel(reply, price=CENT_A_TOKEN)
    clerk = Agent("clerk", model=model, max_tokens=10, budget=Budget(1, name="team"))
    other = asyncio.create_task(Workflow("other").step(keep_the_lease).run("Go"))
    await began.wait()
    with pytest.raises(DatabaseError, match="blobs"):
        await clerk.run("Go", id="refused")
    rename_table("moved", "tenuto_blobs")
    async with asyncio.timeout(30):
        run = await clerk.run(id="refused")
    may_end.set()
    await other
    (team,) = await budgets.list()
    assert (run.output, team.held) == ("Done.", 0)


async def run_out_of_space():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)

    async def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, usual[1]))

    await assert_a_reply_outlives(fill, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, usual))
    return database().last_outage_at > 0


@pytest.mark.sqlite_only
async def test_a_file_that_cannot_grow_is_an_outage():
    with spawned(run_out_of_space) as process:
        assert await process.result() is True
