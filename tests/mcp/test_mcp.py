import asyncio
import os
import signal
import sys
from pathlib import Path

import pytest

from tenuto import Agent, AnswerRefused, Attachment, ConfigError, RunFailed
from tenuto.mcp import MCPServer
from tenuto.testing import FakeModel, call
from tests.mcp import notes_server
from tests.support.processes import spawned, until
from tests.support.web import serving_app


def over_stdio(log, **options):
    command = [sys.executable, notes_server.__file__]
    return MCPServer("notes", command=command, env={"NOTES_LOG": str(log)}, **options)


@pytest.fixture
def log(tmp_path):
    (tmp_path / "log").touch()
    return tmp_path / "log"


@pytest.fixture
async def url(log):
    app = notes_server.build(log).streamable_http_app()

    async def guarded(scope, receive, send):
        assert scope["type"] != "http" or (b"x-api-key", b"open-sesame") in scope["headers"]
        await app(scope, receive, send)

    async with serving_app(guarded) as address:
        yield f"{address}/mcp"


def over_http(url, **options):
    return MCPServer("notes", url=url, headers={"X-API-Key": "open-sesame"}, **options)


async def test_a_tool_can_be_final_or_read_only(url, fake):
    notes = over_http(url, final=["add"], read_only=["whoami"], timeout={"add": 400})
    async with notes.open() as tools:
        flags = {tool.name: (tool.read_only, tool.idempotent) for tool in tools}
    assert (flags["notes_whoami"], flags["notes_add"]) == ((True, True), (False, False))

    fake("assistant", call("notes_add", text="milk"))
    assert (await Agent("assistant", tools=[notes]).run("Note it")).output == "added milk"
    with pytest.raises(RunFailed, match="no tool 'ad'"):
        await Agent("assistant", tools=[over_http(url, timeout={"ad": 1})]).run("Note it")


async def test_a_tool_can_have_a_timeout_of_its_own(fake):
    server = notes_server.MCPServer("notes", log_level="CRITICAL")

    @server.tool()
    async def hang() -> str:
        return await asyncio.Future()

    fake("assistant", call("notes_hang"))
    async with serving_app(server.streamable_http_app()) as address:
        notes = MCPServer("notes", url=f"{address}/mcp", timeout={"hang": 0.5})
        run = await Agent("assistant", tools=[notes]).run("Go")
    assert [wait.kind for wait in run.waits] == ["outcome"]


async def test_results_errors_and_images_reach_the_model(url, log, fake):
    agent = Agent("assistant", tools=[over_http(url)])
    calls = [call("notes_add", text=text) for text in ("milk", "refuse", 5)]
    model = fake(agent, [*calls, call("notes_sketch")], "Done.")

    await agent.run("Note it")

    added, refused, invalid, _ = model.tool_results
    assert model.requests[0].tools[0].description == "Add a note."
    assert (added.content, log.read_text()) == ("added milk", "milk\n")
    assert refused.is_error
    assert "not allowed" in refused.content
    assert invalid.is_error
    assert "text: 5 is not of type 'string'" in invalid.content
    assert model.requests[-1].messages[-1].content == (Attachment(b"\x89PNG\xff", "image/png"),)


@pytest.mark.parametrize("approval", [True, ["add"], lambda name, given: given["text"] == "milk"])
async def test_a_tool_can_need_approval(url, log, fake, approval):
    agent = Agent("assistant", tools=[over_http(url, approval=approval, only=["add"])])
    model = fake(agent, call("notes_add", text="milk"), "Done.")

    run = await agent.load((await agent.run("Note it")).id)
    with pytest.raises(AnswerRefused, match="string"):
        await run.approve(arguments={"text": 5})
    assert log.read_text() == ""
    await run.approve(arguments={"text": "eggs"})

    assert log.read_text() == "eggs\n"
    assert [tool.name for tool in model.requests[0].tools] == ["notes_add"]


async def hang_after_the_first_call(log):
    def hang(request):
        Path(log).with_name("hanging").touch()
        return asyncio.Future()

    model = FakeModel(call("notes_add", text="milk"), hang)
    await Agent("assistant", model=model, tools=[over_stdio(log)]).run("Note it", id="killed")


async def test_a_finished_call_is_not_repeated_after_a_crash(log, fake):
    with spawned(hang_after_the_first_call, str(log), lease_seconds=1) as process:
        await process.reaches(log.with_name("hanging").exists)
    agent = Agent("assistant", tools=[over_stdio(log)])
    model = fake(agent, "Done.")

    run = await agent.run("Note it", id="killed")

    assert (run.output, log.read_text()) == ("Done.", "milk\n")
    assert model.tool_results[0].content == "added milk"


@pytest.mark.parametrize("idempotent", [False, True])
async def test_a_server_that_dies_in_a_call_leaves_its_outcome_in_doubt(log, fake, idempotent):
    agent = Agent("assistant", tools=[over_stdio(log, idempotent=idempotent)])
    fake(agent, call("notes_add", text="die"), "Done.")

    run = await agent.run("Note it")
    if not idempotent:
        assert [wait.kind for wait in run.waits] == ["outcome"]
        run = await run.supply(result="added")

    assert (run.output, log.read_text().count("die")) == ("Done.", 1 + idempotent)


async def test_mistakes_are_named_before_any_model_call(url, fake):
    model = fake("assistant", "Unused.")

    async def run_with(*tools):
        await Agent("assistant", tools=tools).run("Hi")

    with pytest.raises(RunFailed, match=r"no tool 'ad'\. It has: add, sketch, whoami"):
        await run_with(over_http(url, approval=["ad"]))
    with pytest.raises(RunFailed, match="Cannot use the MCP server 'gone'"):
        await run_with(MCPServer("gone", command=["no-such-program"]))
    with pytest.raises(ConfigError, match="two tools named 'notes'"):
        await run_with(over_http(url), over_http(url))
    for options in {"approval": "add"}, {"approval": iter(["add"])}, {"idempotent": len}:
        with pytest.raises(ConfigError, match="lists of names"):
            over_http(url, **options)
    assert model.requests == []


def test_an_estimate_does_not_take_unknown_tools_for_none():
    agent = Agent("assistant", model="anthropic:claude-haiku-4-5", tools=[over_stdio("log")])

    estimate = agent.estimate()

    assert "'notes'" in estimate.unseen[0]
    assert estimate.usd >= 5


async def test_a_dropped_stream_ends_a_server_that_never_answers(tmp_path, fake):
    pid = tmp_path / "pid"
    silent = f"import os, time; print(os.getpid(), file=open({str(pid)!r}, 'w')); time.sleep(120)"
    agent = Agent("assistant", tools=[MCPServer("mute", command=[sys.executable, "-c", silent])])
    fake(agent, "Unused.")

    def is_gone():
        try:
            os.kill(int(pid.read_text()), 0)
        except ProcessLookupError:
            return True

    async with agent.stream("Hi", id="dropped"):
        await until(lambda: pid.exists() and pid.read_text())

    await until(is_gone)
    assert (await agent.load("dropped")).status == "cancelled"


async def test_calls_after_a_lost_connection_share_one_new_server(log, fake):
    agent = Agent("assistant", tools=[over_stdio(log, idempotent=True)])
    steps = call("notes_add", text="die"), call("notes_whoami"), call("notes_whoami")
    model = fake(agent, *steps, "Done.")

    await agent.run("Note it")

    *_, first, second = model.tool_results
    assert (first.is_error, first.content) == (False, second.content)


async def test_a_server_that_died_between_calls_leaves_nothing_in_doubt(log, fake):
    async def kill_it(request):
        os.kill(pid := int(request.messages[-1].content), signal.SIGKILL)
        await until(lambda: not Path(f"/proc/{pid}").exists())
        return call("notes_add", text="milk")

    agent = Agent("assistant", tools=[over_stdio(log)])
    fake(agent, call("notes_whoami"), kill_it, "Done.")

    assert ((await agent.run("Note it")).output, log.read_text()) == ("Done.", "milk\n")
