import asyncio
import json

import httpx2
import pytest
from starlette.applications import Starlette
from starlette.routing import Route, WebSocketRoute
from websockets.asyncio.client import connect

from tenuto import Agent, Middleware, Worker, Workflow, runs, tool
from tenuto.journal.database import database
from tenuto.journal.db.tables import feed
from tenuto.testing import call
from tenuto.web import follow_over_sse, follow_over_websocket
from tests.support.provider_server import MODELS, Say
from tests.support.web import data_of, serving_app

WORDS = [f"word{number}\n\ndata: " for number in range(200)]
child = Agent("child", model=MODELS["chat"])
parent = Agent("parent", model=MODELS["chat"], tools=[child])


@pytest.fixture
def delegating(server):
    def respond(seen):
        if not seen.tools:
            return Say(chunks=WORDS, chunk_delay=0.002)
        return "Done." if seen.tool_results else Say(calls=[("child", {"task": "Talk"})])

    server.respond = respond


@pytest.fixture
async def url():
    async def events(request):
        return follow_over_sse(request, await runs.load(request.path_params["id"]))

    async def socket(websocket):
        await follow_over_websocket(websocket, await runs.load(websocket.path_params["id"]))

    routes = [Route("/events/{id}", events), WebSocketRoute("/socket/{id}", socket)]
    async with serving_app(Starlette(routes=routes)) as address:
        yield address


@pytest.mark.both_databases
@pytest.mark.usefixtures("delegating")
async def test_a_follower_that_keeps_reconnecting_misses_and_repeats_nothing(url):
    run = await parent.start("Go")
    heard = []
    async with Worker([parent]), httpx2.AsyncClient(base_url=url, timeout=60) as http:
        while not heard or heard[-1]["type"] != "end":
            last = {"last-event-id": str(heard[-1]["cursor"])} if heard else {}
            async with http.stream("GET", f"/events/{run.id}", headers=last) as response:
                async for event in data_of(response):
                    heard.append(event)
                    if len(heard) % 3 == 0:
                        break

    async with connect(f"{url.replace('http', 'ws')}/socket/{run.id}") as socket:
        assert [json.loads(message) async for message in socket] == heard
    async with connect(f"{url.replace('http', 'ws')}/socket/{run.id}?after=2") as socket:
        assert [json.loads(message) async for message in socket] == heard[2:]
    assert "".join(e["text"] for e in heard if e["type"] == "text") == "".join(WORDS) + "Done."
    assert [e["content"] for e in heard if e.get("preliminary")][-1] == "".join(WORDS)
    assert (heard[0]["type"], heard[-1]["output"]) == ("started", "Done.")
    commits = await database().read(lambda conn: len(conn.execute(feed.select()).all()))
    assert commits < len(WORDS) / 2


async def test_following_stops_at_a_wait_and_goes_on_from_its_cursor(fake):
    @tool(approval=True)
    def pay() -> str:
        return "paid"

    agent = Agent("support", tools=[pay])
    fake(agent, call(pay), "Paid.")
    async with Worker([agent]):
        run = await agent.start("Pay")
        before = [event async for event in run.follow()]
        await before[-1].run.approve()
        after = [event async for event in run.follow(after=before[-1].cursor)]

    assert [e.type for e in before] == ["started", "cost", "tool_call", "waiting", "end"]
    assert [e.type for e in after] == ["resumed", "tool_result", "text", "cost", "end"]
    assert (before[-1].status, after[-1].run.output) == ("waiting", "Paid.")


async def test_a_bad_cursor_is_refused(url):
    run = await parent.start("Go")
    async with httpx2.AsyncClient() as http:
        assert (await http.get(f"{url}/events/{run.id}?after=-1")).status_code == 400


async def test_cancelling_a_follower_leaves_the_run_going(fake):
    agent = Agent("support")
    fake(agent, "Done.")
    run = await agent.start("Go")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(run.follow()), 0.2)

    async with Worker([agent]):
        assert (await run.join()).output == "Done."


async def test_what_follows_an_answer_is_streamed_from_a_worker_too(fake):
    @tool(approval=True)
    def refund() -> str:
        return "refunded"

    agent = Agent("support", tools=[refund])
    fake(agent, call(refund), "All done.")
    async with Worker([agent]):
        run = await (await agent.start("Refund")).join()
        await run.approve(proceed=False)
        async with agent.stream(id=run.id) as stream:
            seen = [event async for event in stream]

    assert "".join(e.text for e in seen if e.type == "text") == "All done."
    assert [e.type for e in seen if e.type in ("tool_call", "tool_result", "end")] == [
        "tool_result",
        "end",
    ]


async def test_text_that_middleware_withholds_stays_out_of_the_feed_in_queued_branches_too(fake):
    class Withhold(Middleware):
        async def run(self, ctx, prompt, proceed):
            await proceed(prompt)
            return "Withheld."

    fan_out = Workflow("fan_out").parallel(Agent("reader"), queue="default")
    agent = Agent("support", tools=[fan_out], middleware=[Withhold()])
    fake(agent, call(fan_out, task="Read"), "Secret.")
    fake("reader", "Also secret.")
    async with Worker([agent]):
        events = [event async for event in (await agent.start("Go")).follow()]

    assert [event.text for event in events if event.type == "text"] == ["Withheld."]
