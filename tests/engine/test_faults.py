"""A database that goes away."""

import asyncio
import logging

import pytest

import tenuto
from tenuto import Agent, DatabaseError, Price, Worker, Workflow
from tenuto.journal.database import database
from tests.support.postgres import PASSWORD
from tests.support.workers import PATIENCE, until

pytestmark = pytest.mark.postgres_only


async def test_a_paid_reply_outlives_an_outage_in_which_nothing_is_sent(fake, postgres, caplog):
    caplog.set_level(logging.DEBUG, "tenuto")
    is_down = asyncio.Event()

    async def once_it_is_down(request):
        await is_down.wait()
        return "Paid for."

    first, second = Agent("first"), Agent("second")
    paid = fake(first, once_it_is_down, price=Price(input=1, output=1))
    later = fake(second, lambda request: request.messages[0].text)
    flow = Workflow("flow").step(first, "Go.").step(second)
    async with Worker([flow, second]):
        run = await flow.start()
        await until(lambda: paid.requests)
        await asyncio.to_thread(postgres.crash)
        try:
            is_down.set()
            with pytest.raises(DatabaseError, match="Cannot use the database") as refused:
                await second.start("Never saved.")
            assert not later.requests
        finally:
            await asyncio.to_thread(postgres.start)
        run = await run.join(timeout=PATIENCE)
        fresh = await (await second.start("Back again.")).join(timeout=PATIENCE)

    assert (run.output, fresh.output) == ("Paid for.", "Back again.")
    assert len(paid.requests) == 1
    assert run.cost > run.estimated_cost == 0
    assert "Trying again" in caplog.text
    assert PASSWORD not in caplog.text + str(refused.value)


@pytest.mark.parametrize("form", ["tenuto:{}@{}", "tenuto@{1}?password={0}"])
async def test_a_refused_login_is_explained_without_the_password(postgres, form, caplog):
    caplog.set_level(logging.DEBUG)
    where = f"127.0.0.1:{postgres.port}/postgres"
    tenuto.configure(database_url=f"postgresql://{form.format('qz7x', where)}")
    flow = Workflow("flow").step(lambda state: 1)
    for attempt in flow.run, flow.start, Worker([flow]).__aenter__:
        with pytest.raises(DatabaseError, match="authentication failed") as refused:
            await attempt()
        assert "qz7x" not in f"{refused.value} {caplog.text} {database().url}"


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    "url",
    [
        "postgresql://user:qz7x@127.0.0.1",
        "postgresql://user:q@qz7x@127.0.0.1/name",
        "postgresql://user:qz7x@127.0.0.1:port/name",
        "mysql://user:qz7x@127.0.0.1/name",
        "sqlite://",
    ],
)
def test_an_unusable_url_is_refused_without_being_shown(url):
    tenuto.configure(database_url=url)
    with pytest.raises(tenuto.ConfigError, match="TENUTO_DATABASE_URL must be") as refused:
        database()
    assert "qz7x" not in str(refused.value)
