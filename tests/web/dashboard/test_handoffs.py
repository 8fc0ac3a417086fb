"""Handoffs on the dashboard."""

from tenuto import Agent
from tenuto.testing import call
from tests.web.dashboard.reading import text_of


async def test_the_tree_shows_who_took_over(connect, fake):
    desk = Agent("desk", handoffs=[Agent("billing")])
    fake(desk, call("billing")), fake("billing", "Done.")
    run = await desk.run("Go")
    async with connect(desk) as client:
        page = text_of(await client.get("/run", params={"id": run.id, "path": "handoff:1"}))
    assert "Handoff to billing" in page
