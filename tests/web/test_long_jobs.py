"""What a browser is streamed when a run meets its budget or its window."""

import httpx2
from starlette.applications import Starlette
from starlette.routing import Route

from tenuto import Budget, Worker, runs
from tenuto.web import follow_over_sse, vercel_chat
from tests.support.long_jobs import SUMMARY, reader, writer
from tests.support.web import data_of, serving_app

WAITS = Budget(0.05, when_spent="wait")
MESSAGE = {"id": "m1", "role": "user", "parts": [{"type": "text", "text": "Go"}]}


async def streamed(endpoint, **request):
    async with (
        serving_app(Starlette(routes=[Route("/", endpoint, methods=["POST"])])) as address,
        httpx2.AsyncClient(timeout=60) as client,
    ):
        return [each async for each in data_of(await client.post(address, **request))]


async def chat(agent, budget=None):
    async def endpoint(request):
        return await vercel_chat(request, agent, conversation="sam", budget=budget)

    return await streamed(endpoint, json={"messages": [MESSAGE]})


async def followed(run):
    async def endpoint(request):
        return follow_over_sse(request, run)

    return await streamed(endpoint)


def text_of(chunks):
    return "".join(chunk["delta"] for chunk in chunks if chunk["type"] == "text-delta")


async def test_a_cut_reply_is_retracted_and_the_message_goes_on_after_a_top_up():
    agent = writer(words=600)
    chunks = await chat(agent, WAITS)

    [end] = (chunk for chunk in chunks if chunk["type"] == "text-end")
    assert end["providerMetadata"] == {"tenuto": {"retracted": True}}
    assert {"type": "data-waiting", "data": ["budget"]} in chunks
    assert (chunks[-1]["finishReason"], "$" in str(chunks)) == ("other", False)

    run = await runs.load(chunks[-1]["messageMetadata"]["runId"])
    await run.top_up(1, proceed=False)
    assert text_of(await chat(agent, WAITS)) == "word " * 600


async def test_a_chat_is_sent_nothing_of_a_compaction():
    chunks = await chat(reader(notes=300))
    assert SUMMARY not in str(chunks)
    assert text_of(chunks) == "note " * 300 * 11 + "Done."
    assert sum(chunk["type"] == "start-step" for chunk in chunks) == 12


async def test_a_follower_hears_of_a_cut_reply_a_wait_for_money_and_a_compaction():
    cut, long = writer(words=600), reader(notes=300)
    async with Worker([cut, long]):
        stopped = await followed(await cut.start("Go", budget=WAITS))
        compacted = await followed(await long.start("Go"))

    told = [each for each in stopped if each["type"] in ("retracted", "waiting", "end")]
    assert [each["type"] for each in told] == ["retracted", "waiting", "end"]
    assert (told[1]["kind"], told[2]["status"]) == ("budget", "waiting")
    steps = [each["type"] for each in compacted if each.get("kind") == "compaction"]
    assert steps[:2] == ["step_started", "step_finished"]
    assert SUMMARY not in str(compacted)
