import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from mcp.server import mcpserver
from sqlalchemy import select

from tenuto import Agent, Context, RunFailed, Worker, Workflow, tool
from tenuto.events import ToolProgress
from tenuto.journal.database import database
from tenuto.journal.db.tables import feed
from tenuto.mcp import MCPServer
from tenuto.testing import call
from tests.support.streams import collect, reports
from tests.support.web import serving_app

CALL = "turn:1/tool:0"


async def in_async_code(ctx: Context) -> str:
    for page in range(3):
        ctx.report(f"Page {page}")
    return "read"


def in_blocking_code(ctx: Context) -> str:
    for page in range(3):
        ctx.report(f"Page {page}")
    return "read"


def in_a_pool(ctx: Context) -> str:
    with ThreadPoolExecutor(1) as pool:
        list(pool.map(ctx.report, [f"Page {page}" for page in range(3)]))
    return "read"


@pytest.mark.parametrize("read", [in_async_code, in_blocking_code, in_a_pool])
async def test_reports_come_between_a_call_and_its_result_and_no_model_sees_them(fake, read):
    model = fake("reader", call(read), "Done.")

    events = await collect(Agent("reader", tools=[read]).stream("Go"))

    assert [e.type for e in events if e.path == CALL] == [
        "tool_call",
        *["tool_progress"] * 3,
        "tool_result",
    ]
    assert reports(events) == [(CALL, f"Page {page}") for page in range(3)]
    assert "Page" not in str(model.requests[-1].messages)


async def test_a_step_is_heard_while_it_works_even_after_many_reports():
    was_heard = threading.Event()

    def read(ctx: Context) -> bool:
        for page in range(1, 91):
            ctx.report(f"Read {page} of 90 pages", done=page, total=90)
        return was_heard.wait(60)

    last = ToolProgress(path="read", name="read", text="Read 90 of 90 pages", done=90, total=90)
    async with Workflow("flow").step(read).stream() as events:
        async for event in events:
            if event == last:
                was_heard.set()
    assert event.run.output is True


@pytest.mark.both_databases
async def test_a_tight_loop_stores_little_and_its_last_report_arrives():
    async def count(ctx: Context) -> None:
        for number in range(20_001):
            ctx.report(f"<b>\0\ud800 {number}")

    flow = Workflow("flow").step(count)
    async with Worker([flow]):
        events = [event async for event in (await flow.start()).follow()]

    assert len(reports(events)) == 21
    assert reports(events)[-1] == ("count", "<b>\0\ufffd 20000")
    stored = await database().read(lambda conn: conn.scalars(select(feed.c.events)).all())
    assert len(json.dumps(stored)) < 10_000


async def test_a_report_is_redacted_and_shortened(monkeypatch):
    monkeypatch.setenv("CRM_API_KEY", key := "crm-0123456789abcdef")

    def fetch(ctx: Context) -> None:
        ctx.report("." * 985 + key + "." * 100_000)

    ((_, text),) = reports(await collect(Workflow("flow").step(fetch).stream()))
    assert text == "." * 985 + "[redacted]....."


async def test_a_late_report_is_dropped_and_a_replay_repeats_none(fake):
    kept = []

    def first(ctx: Context) -> None:
        ctx.report("First")
        kept.append(ctx)

    @tool(approval=True)
    async def second(ctx: Context) -> None:
        await asyncio.to_thread(kept[0].report, "Late")
        ctx.report("Second")

    fake("a", call(first), call(second), "Done.")
    agent = Agent("a", tools=[first, second])
    before = await collect(agent.stream("Go", id="run"))
    await before[-1].run.approve(proceed=False)
    after = await collect(agent.stream(id="run"))
    assert reports(before + after) == [(CALL, "First"), ("turn:2/tool:0", "Second")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"text": 40}, "takes text, not int"),
        ({"text": "", "done": "40"}, "finite number as done="),
        ({"text": "", "total": float("nan")}, "finite number as total="),
    ],
)
async def test_a_bad_report_is_refused_though_nobody_watches(arguments, message):
    def read(ctx: Context) -> None:
        ctx.report(**arguments)

    with pytest.raises(RunFailed, match=message):
        await Workflow("flow").step(read).run()


async def test_an_mcp_servers_progress_is_reported(fake):
    server, was_heard = mcpserver.MCPServer("docs", log_level="CRITICAL"), threading.Event()

    @server.tool()
    async def crawl(ctx: mcpserver.Context) -> bool:
        await ctx.report_progress(1, 2, "Reading the index")
        await ctx.report_progress(2, 2)
        return await asyncio.to_thread(was_heard.wait, 60)

    fake("a", call("docs_crawl"), "Done.")
    heard = []
    async with serving_app(server.streamable_http_app()) as address:
        agent = Agent("a", tools=[MCPServer("docs", url=f"{address}/mcp", approval=False)])
        async with agent.stream("Go") as events:
            async for event in events:
                if isinstance(event, ToolProgress):
                    heard.append((event.path, event.text, event.done, event.total))
                if len(heard) == 2:
                    was_heard.set()
    assert heard == [(CALL, "Reading the index", 1, 2), (CALL, "2 of 2", 2, 2)]
