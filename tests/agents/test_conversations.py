import asyncio
import threading

import pytest
from pydantic import BaseModel

from tenuto import (
    Agent,
    Budget,
    BudgetExceeded,
    InputError,
    RunFailed,
    budgets,
    conversations,
    runs,
    tool,
)
from tenuto.journal.database import database
from tenuto.journal.db.tables import blobs
from tenuto.messages import Prompt, Reply
from tenuto.testing import call
from tests.support.models import every_format
from tests.support.processes import PATIENCE_SECONDS, until
from tests.support.provider_server import MODELS, Say

pytestmark = pytest.mark.both_databases


@tool(approval=True)
def refund(order: int) -> str:
    return "refunded"


def texts(messages):
    return [m.text for m in messages if isinstance(m, Prompt | Reply) and m.text]


async def are_saved(count):
    return len(await runs.list()) >= count


def echo(request):
    return f"re: {request.messages[-1].text}"


async def test_a_conversation_continues_and_sub_agents_see_none_of_it(fake):
    child = Agent("child")
    agent = Agent("support", tools=[child])
    model = fake(agent, "Hello, Sam.", call(child, task="Look it up"), "Found.", "Who?")
    child_model = fake(child, "Here.")

    await agent.run("I am Sam.", conversation="a")
    await agent.run("My order?", conversation="a")
    await agent.run("Who am I?", conversation="b")

    assert texts(model.requests[1].messages) == ["I am Sam.", "Hello, Sam.", "My order?"]
    assert texts(child_model.requests[0].messages) == ["Look it up"]
    assert texts(model.requests[-1].messages) == ["Who am I?"]
    assert [(c.id, c.turns) for c in await conversations.list()] == [("b", 1), ("a", 2)]
    assert [c.id for c in await conversations.list(prefix="a")] == ["a"]
    assert texts(await conversations.messages("a", turns=1)) == ["My order?", "Found."]


async def test_messages_at_once_take_turns(fake):
    agent = Agent("support")
    fake(agent, echo)

    sent = await asyncio.gather(*(agent.run(f"m{n}", conversation="c") for n in range(5)))

    said = texts(await conversations.messages("c"))
    assert [run.output for run in sent] == [f"re: m{n}" for n in range(5)]
    assert sorted(said[::2]) == [f"m{n}" for n in range(5)]
    assert said[1::2] == [f"re: {message}" for message in said[::2]]
    assert sorted([len((await run.request("turn:1")).messages) for run in sent]) == [1, 3, 5, 7, 9]


@pytest.mark.parametrize("ending", ["approve", "cancel"])
async def test_a_message_behind_a_wait_is_kept_and_answered_in_order(fake, ending):
    agent = Agent("support", tools=[refund])
    fake(
        agent,
        call(refund, order=1),
        lambda r: echo(r) if r.messages[-1].kind == "prompt" else "Paid.",
    )

    first = await agent.run("Refund.", conversation="c")
    second = await agent.run("Thanks.", conversation="c")
    assert (first.status, second.status) == ("waiting", "waiting")
    await getattr(await agent.load(first.id), ending)()
    await agent.run("Bye.", conversation="c")

    paid = ["Paid."] if ending == "approve" else []
    assert texts(await conversations.messages("c")) == [
        *("Refund.", *paid, "Thanks.", "re: Thanks.", "Bye.", "re: Bye.")
    ]


@every_format
@pytest.mark.parametrize("ending", ["limit", "failure", "cancel"])
@pytest.mark.sqlite_only
async def test_no_call_is_sent_without_a_result_however_a_turn_ends(server, name, ending):
    def broken() -> str:
        raise ValueError("down")

    def fine() -> str:
        return "ok"

    last = {"limit": ("fine", {}), "failure": ("broken", {}), "cancel": ("refund", {"order": 1})}
    agent = Agent("support", model=name, tools=[fine, broken, refund], max_steps=2)
    server.respond = lambda seen: Say(calls=[("fine", {}), last[ending]])
    if ending == "cancel":
        await (await agent.run("First", conversation="c")).cancel()
    else:
        with pytest.raises(RunFailed):
            await agent.run("First", conversation="c")
    server.respond = lambda seen: "Still here."

    assert (await agent.run("Second", conversation="c")).output == "Still here."
    assert len(server.requests[-1].tool_results) == 2
    assert server.requests[-1].prompt == "First"


async def test_a_window_keeps_whole_turns(fake):
    def lookup() -> str:
        return "found"

    agent = Agent("support", tools=[lookup], history_turns=1)
    model = fake(agent, "One.", call(lookup), "Two.", "Three.")
    for message in "abc":
        await agent.run(message, conversation="c")

    kinds = [message.kind for message in model.requests[-1].messages]
    assert kinds == ["prompt", "reply", "tool_result", "reply", "prompt"]
    assert texts(model.requests[-1].messages) == ["b", "Two.", "c"]


async def test_history_holds_the_accepted_answer_and_not_the_rejected_one(fake):
    class Score(BaseModel):
        score: int

    agent = Agent("scorer", output=Score)
    fake(agent, {"score": "high"}, Score(score=9))
    await agent.run("Rate it.", conversation="c")

    assert texts(await conversations.messages("c")) == ["Rate it.", '{"score": 9}']


async def test_an_earlier_turn_cannot_be_retried_into_the_middle(fake):
    agent = Agent("support")
    fake(agent, ValueError("down"), echo)
    with pytest.raises(RunFailed) as failed:
        await agent.run("First", conversation="c")
    await agent.run("Second", conversation="c")

    with pytest.raises(InputError, match="moved on"):
        await failed.value.run.retry()


async def test_a_message_whose_sender_went_away_does_not_jam_the_line(fake):
    agent = Agent("support")
    model = fake(agent, lambda request: asyncio.Future(), echo)
    first = asyncio.create_task(agent.run("First", conversation="c"))
    await until(lambda: model.requests)
    first.cancel()
    await asyncio.wait([first])

    await agent.run("Second", conversation="c")

    assert texts(await conversations.messages("c")) == [
        "First",
        "re: First",
        "Second",
        "re: Second",
    ]


async def test_deleting_removes_what_was_said_and_nothing_else(server):
    agent = Agent("support", model=MODELS["chat"], instructions="Be kind.", tools=[refund])
    team = Budget(1, name="team")
    await agent.run("my secret", conversation="gone", budget=team)
    await agent.run("shared words", conversation="gone", budget=team)
    kept = await agent.run("shared words", conversation="kept", budget=team)

    await conversations.delete("gone")

    stored = await database().read(
        lambda conn: conn.scalars(blobs.select().with_only_columns(blobs.c.text)).all()
    )
    assert not any("my secret" in text for text in stored)
    assert [run.id for run in await runs.list()] == [kept.id]
    request = await kept.request("turn:1")
    assert (request.instructions, texts(request.messages)) == ("Be kind.", ["shared words"])
    assert (await budgets.list())[0].spent == server.bill


async def test_a_conversation_that_waits_is_not_deleted(fake):
    agent = Agent("support", tools=[refund])
    fake(agent, call(refund, order=1))
    await agent.run("Refund.", conversation="c")

    with pytest.raises(InputError, match="not over"):
        await conversations.delete("c")
    assert len(await runs.waits()) == 1


async def test_an_answer_leaves_the_next_message_to_its_sender_who_is_still_there(fake):
    paying, is_stalled, is_answered = asyncio.Event(), threading.Event(), threading.Event()

    @tool(approval=True)
    async def pay() -> None:
        paying.set()
        await until(is_stalled.is_set)

    async def send_and_stall():
        """On a loop of its own, so that the sender is sure to lose any race for its message."""
        sending = asyncio.create_task(agent.run("Hello.", conversation="c", deps="Bob"))
        await until(lambda: are_saved(2))
        is_stalled.set()
        is_answered.wait(PATIENCE_SECONDS)
        return await sending

    agent = Agent("support", tools=[pay], instructions=lambda ctx: f"Serve {ctx.deps}.")
    fake(agent, call(pay), lambda request: request.instructions)
    first = await agent.run("Pay.", conversation="c", deps="Ana")
    approving = asyncio.create_task(first.approve())
    approving.add_done_callback(lambda _: is_answered.set())
    await paying.wait()
    second = asyncio.create_task(asyncio.to_thread(asyncio.run, send_and_stall()))

    assert [(await task).output for task in (approving, second)] == ["Serve Ana.", "Serve Bob."]


async def test_a_message_is_not_run_without_the_deps_that_it_was_sent_with(fake):
    agent = Agent("support", tools=[refund], instructions=lambda ctx: f"Serve {ctx.deps}.")
    model = fake(agent, call(refund, order=1), lambda request: request.instructions)
    first = await agent.run("Refund.", conversation="c", deps="Ana")
    second = await agent.run("Hello.", conversation="c", deps="Bob")

    assert (await first.approve()).output == "Serve Ana."

    assert ((await second.refresh()).status, len(model.requests)) == ("queued", 2)
    assert (await agent.run(id=second.id, deps="Bob")).output == "Serve Bob."


async def test_a_result_that_could_not_be_sent_does_not_fail_every_later_message(server):
    def export() -> str:
        return "word " * 400_000

    agent = Agent("support", model=MODELS["chat"], max_tokens=100, tools=[export], compaction=None)
    server.respond = lambda seen: "Hi." if seen.tool_results else Say(calls=[("export", {})])
    with pytest.raises(BudgetExceeded):
        await agent.run("Export it.", conversation="c", budget=0.02)

    assert (await agent.run("Hello?", conversation="c", budget=0.02)).output == "Hi."


async def test_each_message_in_a_line_is_run_with_its_own_deps(fake):
    async def once_all_are_in_line(request):
        await until(lambda: are_saved(6))
        return request.instructions

    async def send(number):
        await until(lambda: are_saved(number))
        return (await agent.run("Hello.", conversation="c", deps=number)).output

    agent = Agent("support", instructions=lambda ctx: f"User {ctx.deps}")
    fake(agent, once_all_are_in_line)

    assert await asyncio.gather(*map(send, range(6))) == [f"User {n}" for n in range(6)]


async def test_a_message_behind_a_wait_is_answered_once_the_wait_is_streamed_past(fake):
    agent = Agent("support", tools=[refund])
    fake(agent, call(refund, order=1), "Paid.", "Welcome.")
    first = await agent.run("Refund.", conversation="c")
    second = await agent.run("Thanks.", conversation="c")

    await first.approve(proceed=False)
    async with agent.stream(id=first.id) as stream:
        async for _ in stream:
            pass

    assert (await second.refresh()).output == "Welcome."


async def test_a_message_that_could_not_be_sent_does_not_fail_every_later_one(server):
    agent = Agent("support", model=MODELS["chat"], max_tokens=100)
    with pytest.raises(BudgetExceeded):
        await agent.run("word " * 400_000, conversation="c", budget=0.02)

    await agent.run("Hello?", conversation="c", budget=0.02)

    assert server.requests[-1].prompt == "Hello?"


async def test_another_tenant_cannot_join_a_conversation_and_another_user_can(fake):
    agent = Agent("support")
    model = fake(agent, lambda request: "Noted.")
    await agent.run("A secret.", conversation="1", metadata={"tenant": "acme", "user": "ana"})
    await agent.run("Hello.", conversation="1")
    with pytest.raises(InputError, match="other metadata under 'tenant'") as refused:
        await agent.run("Hello.", conversation="1", metadata={"tenant": "zeta"})
    assert ("acme" in str(refused.value), len(model.requests)) == (False, 2)
    await agent.run("Hello.", conversation="1", metadata={"tenant": "acme", "user": "ben"})
