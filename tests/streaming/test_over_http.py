import asyncio
import json
import os
from pathlib import Path

import httpx2
import pytest
from pydantic import BaseModel
from starlette.applications import Starlette
from starlette.routing import Route

from tenuto import Agent, Context, Worker, runs
from tenuto.testing import call
from tenuto.web import follow_over_sse, vercel_chat
from tests.support.web import data_of, serving_app

CLIENT = Path(__file__).parents[1] / "web" / "ai_client"


class Article(BaseModel):
    title: str
    words: int


def read(ctx: Context) -> str:
    ctx.report("Opening\n\ndata: <b>")
    ctx.report("Read 2 of 2", done=2, total=2)
    return "read"


researcher = Agent("researcher", tools=[read], output=list[str])
writer = Agent("writer", tools=[researcher], output=Article)


@pytest.fixture
async def url(fake):
    async def chat(request):
        return await vercel_chat(request, writer, conversation="sam")

    async def events(request):
        return follow_over_sse(request, await runs.load("run"))

    rejected, accepted = {"title": "No count"}, Article(title="A fox", words=12)
    fake(writer, call(researcher, task="Look"), rejected, accepted)
    fake(researcher, call(read), ["red fox"])
    routes = [Route("/chat", chat, methods=["POST"]), Route("/events", events)]
    async with serving_app(Starlette(routes=routes)) as address:
        yield address


async def test_the_real_client_replaces_partial_outputs_and_reports_in_place(url):
    if not (CLIENT / "node_modules").is_dir():
        lacking = pytest.fail if os.environ.get("TENUTO_REQUIRE_NODE") else pytest.skip
        lacking("The npm `ai` client is not installed: `make test` installs it where npm is found.")
    node = await asyncio.create_subprocess_exec(
        "node", "parts.js", url, cwd=CLIENT, stdout=asyncio.subprocess.PIPE
    )
    seen = json.loads((await node.communicate())[0])
    states, (_, delegated, *data) = seen["states"], seen["parts"]

    assert [part["type"] for part in data] == [
        "data-progress",
        "data-partial-output",
        "data-output",
    ]
    assert states["data-partial-output"] == [
        *({}, {"title": "No "}, {"title": "No count"}, None),
        *({}, {"title": "A "}, {"title": "A fox"}, {"title": "A fox", "words": 12}, None),
    ]
    assert states["data-output"] == [{"title": "A fox", "words": 12}]
    assert states["tool-researcher"] == [["red "], ["red fox"]]
    about = {"toolCallId": delegated["toolCallId"]}
    assert states["data-progress"] == [
        {"text": "Opening\n\ndata: <b>", "done": None, "total": None, **about},
        {"text": "Read 2 of 2", "done": 2, "total": 2, **about},
    ]


async def test_server_sent_events_carry_whole_values_and_reports(url):
    await writer.start("Write", id="run")
    async with Worker([writer]), httpx2.AsyncClient(timeout=60) as http:
        events = [event async for event in data_of(await http.get(f"{url}/events"))]

    last = [event for event in events if event["type"] == "partial_output"][-1]
    assert last.keys() == {"type", "path", "cursor", "agent", "value"}
    assert last["value"] == events[-1]["output"] == {"title": "A fox", "words": 12}
    assert [event["text"] for event in events if event["type"] == "tool_progress"] == [
        "Opening\n\ndata: <b>",
        "Read 2 of 2",
    ]
