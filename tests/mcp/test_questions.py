import asyncio
import sys
from pathlib import Path

import httpx2
import pytest

from tenuto import Agent, AnswerRefused, Worker, runs
from tenuto.mcp import MCPServer
from tenuto.testing import FakeModel, call
from tenuto.web.dashboard import dashboard_app
from tests.mcp import asking_server
from tests.support.cli import tenuto
from tests.support.processes import spawned
from tests.support.web import serving_app


@pytest.fixture
def log(tmp_path):
    (tmp_path / "log").touch()
    return tmp_path / "log"


@pytest.fixture
async def url(log):
    async with serving_app(asking_server.build(log).streamable_http_app()) as address:
        yield f"{address}/mcp"


def host(**options):
    return Agent("host", tools=[MCPServer("inn", **options)])


def program(log):
    return [sys.executable, asking_server.__file__, str(log)]


@pytest.mark.both_databases
async def test_a_question_is_a_wait_that_new_objects_can_answer(url, log, fake):
    model = fake("host", call("inn_book"), "Done.")
    run = await host(url=url).run("A table", id="table")
    assert [(w.kind, w.reason) for w in run.waits] == [("human", "For how many?")]

    with pytest.raises(AnswerRefused, match="integer"):
        await (await runs.load("table")).resume({"size": "some"})
    run = await (await host(url=url).load("table")).resume({"size": 4})

    assert (run.output, log.read_text()) == ("Done.", "booked 4\n")
    assert model.tool_results[0].content == "booked 4"


async def test_the_command_line_and_the_dashboard_answer_for_a_worker(url, log, fake):
    agent = host(url=url)
    fake(agent, call("inn_book"), call("inn_book"), call("inn_book"), "Done.")

    async with (
        Worker([agent]),
        serving_app(dashboard_app(authenticate=lambda _: "ana")) as origin,
        httpx2.AsyncClient(base_url=origin, headers={"Origin": origin}) as browser,
    ):
        run = await (await agent.start("Three tables")).join()
        assert (await asyncio.to_thread(tenuto, "resume", run.id, '{"size": 2}')).code != 1
        for form in {"do": "submit", '["size"]': "3"}, {"do": "decline"}:
            run = await run.join()
            page = await browser.get("/inbox")
            assert "For how many?" in page.text
            assert 'value="decline"' in page.text
            await browser.post("/answer", params={"id": run.id, "wait": run.waits[0].id}, data=form)
        run = await run.join()

    assert (run.output, log.read_text()) == ("Done.", "booked 2\nbooked 3\n")


async def test_a_server_that_has_forgotten_the_call_is_not_called_again_unasked(url, log, fake):
    fake("host", call("inn_book"), "Done.")
    await host(url=url).run("A table", id="table")

    async with serving_app(asking_server.build(log).streamable_http_app()) as restarted:
        run = await (await host(url=f"{restarted}/mcp").load("table")).resume({"size": 4})
        assert "forgotten the call" in run.waits[0].reason
        run = await run.rerun()

    assert (run.output, log.read_text()) == ("Done.", "booked 4\n")


async def test_a_tool_that_asks_in_mid_call_is_repeated_only_on_request(log, fake):
    agent = host(command=program(log))
    calls = [call("inn_hold", name=name, together=2, asks=name == "Ana") for name in ("Ana", "Bo")]
    model = fake(agent, calls, "Done.")

    async with agent.toolbox.toolsets[0].open():
        run = await agent.run("Two tables")
        assert [(w.reason, w.arguments["name"]) for w in run.waits] == [
            ("For how many, Ana?", "Ana")
        ]
        run = await run.resume({"size": 4})
        assert (run.waits[0].kind, log.read_text().count("Ana")) == ("outcome", 1)
        await run.rerun()

    assert [result.content for result in model.tool_results] == ["Ana 4", "Bo"]
    assert sorted(log.read_text().splitlines()) == ["held Ana", "held Ana", "held Bo"]


async def ask_and_hang(log):
    server = MCPServer("inn", command=program(log), idempotent=True)
    model = FakeModel(call("inn_hold", name="Ana"))
    await Agent("host", model=model, tools=[server]).run("A table", id="table")
    Path(log).with_name("asked").touch()
    await asyncio.Future()


async def test_a_question_outlives_the_process_and_its_server(log, fake):
    with spawned(ask_and_hang, str(log)) as process:
        await process.reaches(log.with_name("asked").exists)
    agent = host(command=program(log), idempotent=True)
    model = fake(agent, "Done.")

    await (await agent.load("table")).resume({"size": 4})

    assert model.tool_results[0].content == "Ana 4"


async def test_questions_that_cannot_be_told_apart_are_asked_again_apart(log, fake):
    agent = host(command=program(log), idempotent=True)
    fake(agent, [call("inn_hold", name=name, together=2) for name in ("Ana", "Bo")], "Done.")

    run = await agent.run("Two tables")

    assert {wait.arguments["name"]: wait.reason for wait in run.waits} == {
        "Ana": "For how many, Ana?",
        "Bo": "For how many, Bo?",
    }


@pytest.mark.parametrize(("answer", "told"), [({"size": 4}, "Ana 4"), (None, "declined")])
async def test_a_mid_call_question_works_over_http(url, fake, answer, told):
    agent = host(url=url, idempotent=True)
    model = fake(agent, call("inn_hold", name="Ana"), "Done.")

    await (await agent.run("A table")).resume(answer)

    assert told in model.tool_results[0].content


@pytest.mark.parametrize(
    ("prices", "asked", "told"),
    [
        ([5, 5, 6, 6, 6], ["at 5?", "at 6?", "are children?"], "2 at 6, 3"),
        ([5, 5, 6, 7, 8], ["at 5?", "at 6?"], "a different question each time"),
    ],
)
async def test_a_question_that_changes_is_asked_once_more(url, fake, prices, asked, told):
    agent = host(url=url, idempotent=True)  # Its first call only finds that it needs a handshake.
    model = fake(agent, call("inn_quote", prices=prices), "Done.")

    run = await agent.run("A table")
    for size, question in enumerate(asked, 1):
        assert run.waits[0].reason == f"How many {question}"
        run = await run.resume({"size": size})

    assert run.output == "Done."
    assert told in model.tool_results[0].content


async def test_a_call_that_is_still_at_work_waits_and_is_taken_up(url, log, fake, monkeypatch):
    monkeypatch.setattr("tenuto.mcp.tools._MOST_ROUNDS", 2)
    model = fake("host", call("inn_cook", rounds=2), "Done.")

    run = await host(url=url).run("Dinner")
    assert [(w.kind, "still at work" in w.reason) for w in run.waits] == [("outcome", True)]
    await run.rerun()

    assert model.tool_results[0].content == "served"
    assert log.read_text().splitlines() == ["round 0", "round 1", "round 2"]
