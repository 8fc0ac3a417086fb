import asyncio
import threading
from urllib.parse import urlsplit

import numpy as np
import pytest

from tenuto import Workflow
from tenuto.errors import ConfigError
from tenuto.knowledge import Document, KnowledgeBase
from tenuto.models.backend import Embeddings
from tenuto.settings import overridden
from tenuto.testing import FakeEmbedder
from tests.support.hub import EMBEDDER, skip_without

HANDBOOK = """\
# Returns
Goods may be sent back within thirty days of delivery, and we repay the full price.

# Delivery
Parcels leave our warehouse on weekdays and reach most homes in two days.

# Accounts
If you cannot sign in, choose "Forgot password" and follow the link that we email you.

# Care
Wash wool by hand in cold water, and dry it flat.
"""


@pytest.mark.both_databases
@pytest.mark.allow_model_requests
async def test_minilm_finds_the_passage_by_its_meaning():
    skip_without(EMBEDDER)
    kb = KnowledgeBase("handbook")
    await kb.add([Document("handbook", HANDBOOK), Document("news", "Our shop won a prize.")])
    for question, heading in [
        ("Can I get a refund?", "# Returns"),
        ("How long does shipping take?", "# Delivery"),
        ("I'm locked out of my login", "# Accounts"),
        ("Is the sweater okay for the laundry machine?", "# Care"),
    ]:
        assert (await kb.search(question))[0].text.startswith(heading)


@pytest.mark.allow_model_requests
async def test_the_local_model_reads_all_of_each_chunk_and_off_the_loop(monkeypatch):
    skip_without(EMBEDDER)
    kb = KnowledgeBase("long", chunk_tokens=5000)
    await kb.add(Document("a", "Zxq7-kvw9 " * 150 + "Penguins live in Antarctica."))
    from fastembed import TextEmbedding

    embed, threads = TextEmbedding.query_embed, []
    monkeypatch.setattr(
        TextEmbedding,
        "query_embed",
        lambda *arguments: threads.append(threading.current_thread()) or embed(*arguments),
    )
    found = await kb.search("penguins", limit=20)
    assert "Penguins" in found[0].text
    sizes = [await asyncio.to_thread(kb.embedder.backend.measure, p.text) for p in found]
    assert len(sizes) > 1
    assert max(sizes) < 510
    assert threads
    assert threading.current_thread() not in threads


class Numbered(FakeEmbedder):
    """Text "n" has row n. The first 2,100 rows face one way, and the rest the other."""

    rows = np.random.default_rng(0).normal(size=(4200, 8))
    rows[:, 0] += np.where(np.arange(4200) < 2100, 6, -6)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)

    async def embed(self, texts, purpose):
        return Embeddings(self.rows[[int(text.strip("#. \n")) for text in texts]], None)


@pytest.mark.both_databases
async def test_a_filter_finds_its_matches_however_far_they_are(request, tenuto_database_url):
    kb = KnowledgeBase("many", embedder=Numbered())
    await kb.add(
        Document(str(n), "".join(f"# {n + i}\n.\n" for i in range(10)), metadata={"first": n})
        for n in range(0, 4200, 10)
    )

    async def check(where, passing):
        found = await kb.search("7", where=where)
        best = sorted(passing, key=lambda n: -Numbered.rows[n] @ Numbered.rows[7])[:5]
        assert [int(p.document) + p.position for p in found] == best

    await check(None, range(4200))
    await check({"first": 4000}, range(4000, 4010))
    await check({"first": {">=": 2100}}, range(2100, 4200))
    await kb.delete(where={"first": {"<": 4190}})
    await check(None, range(4190, 4200))
    if tenuto_database_url.startswith("postgres"):
        indexes = "SELECT count(*) FROM pg_indexes WHERE indexdef LIKE '%hnsw%'"
        name = urlsplit(tenuto_database_url).path[1:]
        assert request.getfixturevalue("postgres").execute(indexes, name) == [(1,)]


@pytest.mark.postgres_only
async def test_without_pgvector_only_retrieval_is_refused(kb, postgres):
    name = postgres.create_database()
    postgres.execute("CREATE ROLE no_extensions LOGIN PASSWORD 'plain-role'")
    postgres.execute(f"ALTER DATABASE {name} OWNER TO no_extensions")
    url = f"postgres://no_extensions:plain-role@127.0.0.1:{postgres.port}/{name}"
    with overridden(database_url=url):
        assert (await Workflow("plain").step(lambda state: 1, name="one").run()).output == 1
        for use in kb.add(Document("a", "text")), kb.search("text"):
            with pytest.raises(ConfigError, match=r"needs the pgvector extension.*CREATE EXT"):
                await use
        assert kb.embedder.texts == []

        postgres.execute("CREATE SCHEMA extras; GRANT USAGE ON SCHEMA extras TO PUBLIC", name)
        postgres.execute("CREATE EXTENSION vector SCHEMA extras", name)
        await kb.add(Document("a", "text"))
        assert len(await kb.search("text")) == 1
