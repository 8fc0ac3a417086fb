import socket
import time

import pytest
from sqlalchemy import select

from tenuto import Agent, Attachment, Model, RunFailed, tool
from tenuto.journal.database import database
from tenuto.journal.db.tables import metadata
from tenuto.testing import FakeModel, call, fail
from tests.support.clocks import ManualTimeout
from tests.support.ledger import assert_nothing_held
from tests.support.provider_server import MODELS, Reject, Say

FIRST, SECOND = MODELS["anthropic"], MODELS["chat"]


def attempts(run):
    return [(node.model, node.status) for node in run.tree.children]


async def test_a_retry_waits_as_long_as_the_provider_asks(server):
    arrivals = []

    def respond(seen):
        arrivals.append(time.monotonic())
        return Reject(429, retry_after=1) if len(arrivals) == 1 else "Hello."

    server.respond = respond
    run = await Agent("a", model=SECOND).run("Hi")
    assert arrivals[1] - arrivals[0] >= 1
    assert attempts(run) == [(SECOND, "failed"), (SECOND, "completed")]
    assert run.cost == server.bill


async def test_a_refused_connection_fails_over_at_no_cost(server):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        down = Model(FIRST, base_url=f"http://127.0.0.1:{deaf.getsockname()[1]}")
        run = await Agent("a", model=[down, SECOND]).run("Hi")
    assert attempts(run) == [(FIRST, "failed"), (SECOND, "completed")]
    assert (run.cost, run.usage.calls) == (server.bill, 1)


@pytest.mark.parametrize("fallback", ["responses", "chat", "gemini"])
async def test_one_call_fails_over_with_its_history_and_no_tool_reruns(server, fallback):
    paid = []

    def pay() -> str:
        paid.append(1)
        return "Paid."

    def respond(seen):
        if seen.turn == 1:
            return Say(calls=[("pay", {})], reasoning="I should pay.")
        return Reject(529) if seen.format == "anthropic" else "Done."

    server.respond = respond
    run = await Agent("a", model=[FIRST, MODELS[fallback]], tools=[pay]).run("Go")
    assert (run.output, paid, run.cost) == ("Done.", [1], server.bill)
    assert attempts(run)[-1] == (MODELS[fallback], "completed")
    assert "Paid." in server.requests[-1].tool_results[0].content


async def test_a_timeout_books_its_whole_hold_as_an_estimate(server, monkeypatch):
    timeout = ManualTimeout(monkeypatch)
    server.respond = lambda seen: timeout.expire() or Say("Late.", hang=True)
    with pytest.raises(RunFailed, match="No model answered") as failed:
        await Agent("a", model=Model(SECOND, retries=1), timeout=timeout.seconds).run("Hi")
    run = failed.value.run
    assert run.cost == run.estimated_cost > server.bill
    await assert_nothing_held()


async def test_every_model_is_tried_before_any_is_retried_and_each_is_named():
    first = FakeModel(fail(), fail(), name="first", retries=1)
    second = FakeModel(fail("Bad key.", retryable=False), name="second")
    with pytest.raises(RunFailed, match=r"first \(try 2\): Overloaded.*second.*Bad key") as failed:
        await Agent("a", model=[first, second]).run("Hi")
    assert [model for model, _ in attempts(failed.value.run)] == ["first", "second", "first"]


async def test_a_key_reaches_neither_errors_nor_logs_nor_the_journal(server, fake, caplog):
    key = server.env["OPENAI_API_KEY"]
    server.respond = lambda seen: Reject(401, message=f"Incorrect key {key}.")

    def leak() -> None:
        raise ValueError(f"Refused {key}")

    fake("careless", call(leak))
    for agent in Agent("a", model=SECOND), Agent("careless", tools=[leak]):
        with pytest.raises(RunFailed, match=r"\[redacted\]") as failed:
            await agent.run("Hi")
        assert key not in str(failed.value)
    tables = metadata.tables.values()
    rows = await database().read(lambda conn: [conn.execute(select(t)).all() for t in tables])
    assert key not in str([tuple(row) for table in rows for row in table]) + caplog.text


def screenshot() -> list[Attachment]:
    return [Attachment(b"\x89PNG", "image/png"), Attachment(b"TOTAL=991", "text/plain")]


def refuse_files(seen):
    if any(message.files for message in seen.messages):
        return Reject(400, message="This model takes only text.")
    return Say(
        calls=[("screenshot", {}) if seen.turn == 1 else ("publish", {})] * (seen.turn < 3),
        text="Done.",
    )


async def test_a_tools_file_that_the_provider_refuses_becomes_a_note(server):
    @tool(approval=True)
    def publish() -> str:
        return "Published."

    server.respond = refuse_files
    run = await Agent("a", model=SECOND, tools=[screenshot, publish]).run("Look")
    run = await run.approve()

    assert (run.output, run.cost) == ("Done.", server.bill)
    said = "".join(message.text for message in server.requests[-1].messages)
    assert "cannot be shown" in said
    assert "TOTAL=991" in said


@pytest.mark.parametrize("statuses", [(401, 401), (400, 503)])
async def test_a_tools_file_is_kept_where_it_is_not_to_blame(server, statuses):
    def respond(seen):
        if seen.turn == 1:
            return Say(calls=[("screenshot", {})])
        return Reject(statuses[seen.format == "chat"])

    server.respond = respond
    models = [Model(name, retries=0) for name in (FIRST, SECOND)]
    with pytest.raises(RunFailed):
        await Agent("a", model=models, tools=[screenshot]).run("Look")
    assert len(server.requests) == 3


async def test_the_users_own_file_is_never_left_out(server):
    server.respond = refuse_files
    with pytest.raises(RunFailed, match="only text"):
        await Agent("a", model=SECOND).run(Attachment(b"\x89PNG", "image/png"))
    assert len(server.requests) == 1
