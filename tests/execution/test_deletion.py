"""`runs.delete`, on runs in every state and on those that were handed their text."""

import asyncio

import pytest

from tenuto import (
    Agent,
    Budget,
    Context,
    InputError,
    Price,
    RunFailed,
    RunNotFound,
    Workflow,
    budgets,
    conversations,
    evals,
    runs,
    tool,
)
from tenuto.journal.database import database
from tenuto.journal.deletion import content, rows
from tenuto.journal.runs import calls, progress
from tenuto.testing import FakeModel, call
from tests.support.ledger import assert_nothing_held
from tests.support.processes import until
from tests.support.traces import stored_text

ACME, BETA = {"tenant": "acme"}, {"tenant": "beta"}
PRICE = Price(input=1, output=1)


def repeat(request):
    return f"Noted: {request.messages[-1].text}"


parrot = Agent("parrot", instructions="Be brief.", model=FakeModel(repeat, price=PRICE))


@tool(approval=True)
def pay(to: str) -> str:
    return "paid"


def waiting_agent():
    def reply(request):
        return "Paid." if len(request.messages) > 1 else call(pay, to=request.messages[0].text)

    return Agent("payer", model=FakeModel(reply, price=PRICE), tools=[pay], hooks=[refuse])


def refuse(notice):
    raise ConnectionError  # So that notices stay in the outbox.


class Held:
    """An agent whose calls about "held" things end only on `go`."""

    def __init__(self, **options):
        self.begun, self.go = asyncio.Event(), asyncio.Event()
        self.agent = Agent("held", model=FakeModel(self.reply, price=PRICE), **options)

    async def reply(self, request):
        if "held" in request.messages[-1].text:
            self.begun.set()
            await self.go.wait()
        return repeat(request)


async def ids():
    return {run.id for run in await runs.list()}


async def test_a_customer_is_erased_in_every_state_and_the_others_lose_nothing(monkeypatch):
    monkeypatch.setattr(rows, "BATCH", 2)
    team, payer = Budget(1, name="team"), waiting_agent()
    await parrot.run("Shared words", metadata=ACME, budget=team)
    await parrot.run("acme said", metadata=ACME, budget=team, conversation="acme:1", key="acme")
    await parrot.start("acme queued", id="acme-queued", metadata=ACME, group="acme")
    waiting = await payer.run("acme's bank", id="acme-waiting", metadata=ACME, budget=team)
    await waiting.send("note", "acme mail")
    await waiting.steer("acme steering")
    kept = await parrot.run("Shared words", metadata=BETA, budget=team)
    other = await payer.run("a bank", metadata=BETA)
    before = await budgets.costs("day"), await budgets.list()

    assert await runs.delete(metadata=ACME, dry_run=True) == 4
    assert "acme" in stored_text()
    assert await runs.delete(metadata=ACME) == 4

    assert "acme" not in stored_text()
    assert await ids() == {kept.id, other.id}
    assert (await budgets.costs("day"), await budgets.list()) == before
    request = await kept.request("turn:1")
    assert (request.instructions, request.messages[0].text) == ("Be brief.", "Shared words")
    assert (await other.approve()).output == "Paid."
    with pytest.raises(RunNotFound):
        await waiting.approve()
    assert await runs.delete(metadata=ACME) == 0


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    "wanted",
    [{}, {"metadata": {}}, {"id": ""}, {"conversation": ""}, {"metadata": "x"}, {"id": ACME}],
)
async def test_an_empty_or_bad_filter_deletes_nothing(wanted):
    run = await parrot.run("Hi")
    with pytest.raises(InputError):
        await runs.delete(**wanted)
    assert await ids() == {run.id}


async def test_an_id_with_metadata_deletes_only_that_customers_run():
    run = await parrot.run("Hi", metadata=BETA)
    assert await runs.delete(run.id, metadata=ACME) == 0
    assert await runs.delete(run.id, metadata=BETA) == 1


async def test_a_call_in_flight_is_booked_and_its_reply_reaches_no_run_of_the_same_id():
    held, team = Held(tools=[pay]), Budget(1, name="team", when_spent="answer")
    first = asyncio.create_task(held.agent.run("acme held", id="job", budget=team))
    await held.begun.wait()

    assert await runs.delete("job") == 1
    await assert_nothing_held()
    (booked,) = await budgets.list()
    assert booked.spent == booked.estimated == (await budgets.costs())[0].cost > 0

    successor = Held()
    second = asyncio.create_task(successor.agent.run("beta held", id="job"))
    await successor.begun.wait()
    held.go.set()
    with pytest.raises(RunNotFound, match="has been deleted"):
        await first
    successor.go.set()
    assert (await second).output == "Noted: beta held"
    assert "acme" not in stored_text()
    await assert_nothing_held()


async def test_a_step_that_outlives_its_run_brings_nothing_back():
    begun, go = asyncio.Event(), asyncio.Event()
    capped = Agent("capped", model=FakeModel(repeat), budget=Budget(1, name="acme"))

    async def work(state):
        begun.set()
        await go.wait()
        late = parrot.start("acme detached", detach=True), capped.run("acme nested")
        await asyncio.gather(*late, return_exceptions=True)
        return "acme result"

    task = asyncio.create_task(Workflow("flow").step(work).run(id="acme"))
    await begun.wait()
    await runs.delete("acme")
    go.set()
    with pytest.raises(RunNotFound):
        await task
    assert "acme" not in stored_text()


async def test_a_message_goes_only_with_the_later_ones_that_have_read_it():
    @tool
    def note(ctx: Context, text: str) -> str:
        ctx.store["note"] = text
        return "Saved."

    model = FakeModel("Hello.", call(note, text="card-4111"), "Done.", "Bye.", "Again.")
    agent = Agent("clerk", model=model, tools=[note])
    first, second, _ = [await agent.run(m, conversation="c") for m in ("Hi", "card-4111", "Bye")]

    with pytest.raises(InputError, match=r"1 other run.*cascade=True"):
        await runs.delete(second.id)
    assert len(await ids()) == 3
    assert await runs.delete(second.id, cascade=True) == 2

    assert "card-4111" not in stored_text()
    assert await ids() == {first.id}
    again = await agent.run("Hi again", conversation="c")
    assert model.requests[-1].messages[0].text == "Hi"
    assert (len(model.requests[-1].messages), dict(await again.store())) == (3, {})


async def test_a_message_that_waits_its_turn_goes_on_without_the_deleted_one():
    held = Held()
    first = asyncio.create_task(held.agent.run("acme held", id="first", conversation="c"))
    await held.begun.wait()
    second = asyncio.create_task(held.agent.run("Next", id="second", conversation="c"))

    async def has_arrived():
        return "second" in await ids()

    await until(has_arrived)
    assert await runs.delete("first") == 1

    assert (await second).output == "Noted: Next"
    held.go.set()
    with pytest.raises(RunNotFound):
        await first
    assert "acme" not in stored_text()


async def test_detached_runs_go_along_unless_they_are_labelled_as_anothers():
    async def work(state):
        await parrot.run("acme's child", detach=True)
        if state.input:
            await parrot.run("acme's report", detach=True, metadata=BETA)

    flow = Workflow("flow").step(work)
    plain, mixed = await flow.run(False), await flow.run(True, metadata=ACME)

    assert await runs.delete(plain.id) == 2
    with pytest.raises(InputError, match="1 other run"):
        await runs.delete(metadata=ACME)
    assert await runs.delete(mixed.id, cascade=True) == 3
    assert "acme" not in stored_text()


async def test_deleting_a_conversation_takes_the_ended_runs_that_it_detached():
    @tool
    async def research() -> str:
        await parrot.start("Later", id="queued", detach=True)
        return (await parrot.run("card-4111", detach=True)).output

    agent = Agent("clerk", model=FakeModel(call(research), "Done."), tools=[research])
    await agent.run("Hi", conversation="c")
    await conversations.delete("c")
    assert "card-4111" not in stored_text()
    assert await ids() == {"queued"}


async def test_a_conversation_can_be_erased_while_it_waits():
    await waiting_agent().run("card-4111", conversation="c")
    assert await runs.delete(conversation="c") == 1
    assert "card-4111" not in stored_text()


async def test_an_evals_results_and_judges_go_with_its_cases():
    judge = Agent("judge", model=FakeModel(lambda _: True), output=bool)
    cases = [{"input": "card-4111"}, {"input": "Hi"}]
    report = await evals.evaluate(parrot, cases, score=evals.Judge(judge))

    assert await runs.delete(report.models[0].results[0].run_id) == 2

    assert "card-4111" not in stored_text()
    (left,) = (await evals.load_eval(report.id)).models[0].results
    assert left.input == "Hi"


async def test_a_blob_that_another_run_stores_during_the_search_is_spared():
    run, db = await parrot.run("Same words"), database()
    await db.write(rows.remove, [run.id], is_erasure=True)
    unused = await db.read(content.unused_blobs)
    again = await parrot.run("Same words")

    await db.write(content.delete_blobs, unused)

    assert (await runs.load(again.id)).output == "Noted: Same words"
    assert (await again.request("turn:1")).messages[0].text == "Same words"


async def test_a_reply_that_was_stored_before_its_row_survives_a_deletion(monkeypatch):
    close_call = calls.close_call

    def overtaken(conn, batch, *rest):
        """As when another branch's write takes the staged reply, and a deletion follows."""
        progress.save(conn, batch)
        content.delete_blobs(conn, content.unused_blobs(conn))
        return close_call(conn, progress.Batch(batch.run), *rest)

    monkeypatch.setattr(calls, "close_call", overtaken)
    run = await runs.load((await parrot.run("Hi")).id)
    assert all(node.output for node in run.snapshot.tree.below() if node.model)


async def test_a_delete_that_was_cut_short_is_finished_by_the_next():
    run = await parrot.run("card-4111", metadata=ACME)
    await database().write(rows.remove, [run.id], is_erasure=True)
    assert await runs.delete(run.id) == 0
    assert "card-4111" not in stored_text()
    assert "acme" not in stored_text()


async def test_a_key_that_another_customer_holds_does_not_give_away_their_run():
    agent = Agent("flaky", model=FakeModel(ValueError("down")))
    with pytest.raises(RunFailed) as failed:
        await agent.run("Hi", key="sync", metadata=BETA)
    await waiting_agent().run("Hi", id="acme-run", key="sync", metadata=ACME)

    for attempt in (
        lambda: waiting_agent().run("Hi", key="sync", metadata=BETA),
        lambda: parrot.run("Hi", key="sync"),
        failed.value.run.retry,
    ):
        with pytest.raises(InputError, match="key 'sync'") as refused:
            await attempt()
        assert "acme" not in str(refused.value)


async def test_waits_are_filtered_by_metadata_and_time(travel):
    payer = waiting_agent()
    early = await payer.run("Hi", metadata=ACME)
    await payer.run("Hi", metadata=BETA)
    travel(60)
    late = await payer.run("Hi", metadata={**ACME, "user": 7})
    opened = late.waits[0].opened_at
    between = early.waits[0].opened_at + (opened - early.waits[0].opened_at) / 2

    async def waiting(**wanted):
        return [wait.run_id for wait in await runs.waits(**wanted)]

    assert await waiting(metadata=ACME) == [early.id, late.id]
    assert await waiting(metadata={**ACME, "user": 7}) == [late.id]
    assert await waiting(metadata=ACME, since=between) == [late.id]
    assert await waiting(metadata=ACME, until=between) == [early.id]
    assert await waiting(metadata={"tenant": "nobody"}) == []
