"""A saved run with a kind of step that no view has heard of."""

from tenuto import Agent, Workflow
from tenuto.journal.database import database
from tenuto.journal.db.tables import nodes
from tenuto.testing import FakeModel


async def run_with_a_ballot(run_id):
    """Its step `vote` is of the kind "ballot", and has the children `item:0` and `item:1`."""
    voter = Agent("voter", model=FakeModel(lambda _: "Aye."))
    await Workflow("council").map(voter, over=lambda _: ["a", "b"], name="vote").run(id=run_id)
    relabel = nodes.update().where(nodes.c.path == "vote").values(kind="ballot")
    await database().write(lambda conn: conn.execute(relabel))
