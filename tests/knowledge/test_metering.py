import asyncio
import sqlite3
import sys
import threading
from contextlib import closing

import pytest

from tenuto import Budget, BudgetExceeded, Price, RunFailed, Workflow, runs
from tenuto.errors import ConfigError
from tenuto.knowledge import Document, Embedder, KnowledgeBase
from tenuto.testing import FakeEmbedder
from tests.support.provider_server import Reject
from tests.support.provider_server.embeddings import vectors_for

SMALL = "openai:text-embedding-3-small"


def notes(count):
    return [Document(f"note{n}", f"Note number {n} is about topic{n}.") for n in range(count)]


def sent(server):
    return [text for request in server.embedded for text in request.texts]


@pytest.fixture
def kb(server):
    return KnowledgeBase("docs", embedder=SMALL)


@pytest.mark.both_databases
async def test_the_ledger_matches_the_providers_bill(kb, server):
    added = await kb.add(notes(100))
    assert sorted(len(request.texts) for request in server.embedded) == [36, 64]
    assert added.cost == (await runs.load(added.run_id)).cost == server.embeddings_bill > 0
    again = await kb.add(notes(100))
    assert (again.unchanged, again.cost, again.run_id, len(server.embedded)) == (100, 0, None, 2)
    assert (await kb.search("number 7 topic7"))[0].document == "note7"
    with pytest.raises(BudgetExceeded):
        await kb.search("topic7", budget=0)
    assert len(server.embedded) == 3


async def test_gemini_reports_no_usage_so_the_hold_is_booked(server):
    kb = KnowledgeBase("docs", embedder=Embedder("google:gemini-embedding-001", dimensions=64))
    added = await kb.add(notes(3))
    assert (await runs.load(added.run_id)).estimated_cost == added.cost > server.embeddings_bill
    assert (await kb.search("2 topic2"))[0].document == "note2"
    tasks = [request.body["requests"][0]["taskType"] for request in server.embedded]
    assert tasks == ["RETRIEVAL_DOCUMENT", "RETRIEVAL_QUERY"]
    assert {request.dimensions for request in server.embedded} == {64}


async def test_another_server_needs_a_price_and_gets_no_key_of_openais(server):
    options = {"base_url": f"{server.url}/v1", "query_prefix": "q: ", "document_prefix": "d: "}
    with pytest.raises(ConfigError, match="No price is known"):
        await KnowledgeBase("docs", embedder=Embedder("e5", **options)).add(notes(1))
    embedder = Embedder("e5", price=Price(input=1, output=0), **options)
    kb = KnowledgeBase("docs", embedder=embedder)
    assert (await kb.add(Document("a", "text"))).cost == server.embeddings_bill
    await kb.search("query")
    assert sent(server) == ["d: text", "q: query"]
    assert "dummy-openai-key" not in str(server.embedded[0].headers)


async def test_a_stopped_add_stores_no_document_and_pays_for_nothing_twice(kb, server):
    await kb.add(Document("note0", "The old note."))
    with pytest.raises(BudgetExceeded) as stopped:
        await kb.add(notes(400), budget=0.00012)
    assert 0 < stopped.value.run.cost <= 0.00012
    assert [passage.text for passage in await kb.search("note")] == ["The old note."]
    await stopped.value.run.retry(budget=1)
    assert len(await kb.ids()) == 400
    assert len(sent(server)) == len(set(sent(server))) == 402


async def test_a_killed_add_repeats_only_the_call_in_flight(kb, server):
    hanging = threading.Event()

    async def embed(asked):
        if len(server.embedded) == 2:
            hanging.set()
            await asyncio.Future()
        return vectors_for(asked)

    server.embed = embed
    script = f"""
from tenuto.knowledge import Document, Embedder, KnowledgeBase
notes = [Document(f"note{{n}}", f"Note number {{n}} is about topic{{n}}.") for n in range(128)]
KnowledgeBase("docs", embedder=Embedder({SMALL!r}, max_concurrent=1)).add_sync(notes)
"""
    child = await asyncio.create_subprocess_exec(sys.executable, "-c", script)
    try:
        assert await asyncio.to_thread(hanging.wait, 200)
    finally:
        child.kill()
        await child.wait()
    assert await kb.ids() == []
    await kb.add(notes(128))
    assert [request.texts for request in server.embedded[2:]] == [server.embedded[1].texts]


async def test_inside_a_run_it_is_under_that_budget_and_replays(kb, server):
    async def look(state):
        await kb.add(notes(2))
        found = await kb.search("1 topic1", limit=1)
        if not is_mended:
            raise RuntimeError("Not yet.")
        return found[0].document

    flow, is_mended = Workflow("flow").step(look), False
    with pytest.raises(BudgetExceeded):
        await flow.run(budget=Budget(calls=0))
    assert server.embedded == []
    with pytest.raises(RunFailed, match="Not yet") as failed:
        await flow.run()
    await kb.clear()
    is_mended = True
    run = await failed.value.run.retry()
    assert (run.output, run.cost, len(server.embedded)) == ("note1", server.embeddings_bill, 2)


async def test_a_rejection_is_retried_and_a_bad_answer_is_never_stored(kb, server):
    server.embed = lambda asked: Reject(429) if len(server.embedded) == 1 else vectors_for(asked)
    assert (await kb.add(notes(1))).cost == server.embeddings_bill
    for answer, message in [
        ([[1.0] * 256], "one usable vector"),
        ([[float("nan")] * 256] * 2, "one usable vector"),
        ([[1.0] * 8] * 2, "256 dimensions"),
    ]:
        server.embed = lambda asked, answer=answer: answer
        with pytest.raises(RunFailed, match=message) as failed:
            await kb.add(notes(3))
        assert failed.value.run.estimated_cost > 0
    assert await kb.ids() == ["note0"]


async def test_a_large_add_passes_250_calls_and_leaves_the_journal_small(tenuto_database_url):
    embedder = FakeEmbedder(price=Price(input=1, output=0))
    embedder.backend.batch_size = 1
    added = await KnowledgeBase("docs", embedder=embedder).add(notes(260))
    assert (await runs.load(added.run_id)).usage.calls == 260
    with closing(sqlite3.connect(tenuto_database_url.removeprefix("sqlite:///"))) as db:
        assert db.execute("SELECT sum(length(text)) FROM tenuto_blobs").fetchone()[0] < 1000


async def test_the_default_cap_on_dollars_holds():
    kb = KnowledgeBase("docs", embedder=FakeEmbedder(price=Price(input=100_000, output=0)))
    with pytest.raises(BudgetExceeded, match=r"of \$5\.00"):
        await kb.add(notes(1))
