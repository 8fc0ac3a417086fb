import asyncio
import subprocess
import sys
from datetime import date
from decimal import Decimal

import pytest

from tenuto.errors import ConfigError, InputError
from tenuto.knowledge import Document, Embedder, KnowledgeBase
from tenuto.testing import FakeEmbedder

on_both = pytest.mark.both_databases
MANUAL = "# Refunds\nRefunds take five days.\n\n# Shipping\nParcels leave on Monday."


async def sources(kb, query="text", **options):
    return [passage.document for passage in await kb.search(query, **options)]


@on_both
async def test_add_replace_and_delete(kb):
    assert await kb.search("anything") == []
    manual = Document("manual", MANUAL, title="Manual", metadata={"year": 2024})
    added = await kb.add([manual, Document("cats", "Cats purr."), Document("blank", " \n")])
    assert (added.new, added.embedded, added.run_id) == (3, 3, None)
    assert await kb.get("manual") == manual
    [best] = await kb.search("when do parcels leave", min_score=0.3)
    assert (best.document, best.position, best.title) == ("manual", 1, "Manual")
    assert (best.text, best.metadata) == ("# Shipping\nParcels leave on Monday.", {"year": 2024})

    kb.embedder.texts.clear()
    assert (await kb.add(manual)).unchanged == 1
    edited = await kb.add(Document("manual", MANUAL.replace("Monday", "Friday")))
    assert (edited.new, edited.replaced) == (0, 1)
    assert kb.embedder.texts == ["# Shipping\nParcels leave on Friday."]
    assert not any("Monday" in passage.text for passage in await kb.search("Monday"))
    assert await kb.ids(where={"year": 2024}) == []

    assert await kb.delete("manual", "absent") == 1
    assert await kb.get("manual") is None
    assert await sources(kb, "parcels") == ["cats"]


@on_both
async def test_the_same_text_is_embedded_once_and_outlives_one_of_its_documents(kb):
    await kb.add([Document(name, "Same text.", metadata={"of": name}) for name in "abc"])
    assert kb.embedder.texts == ["Same text."]
    assert await sources(kb, limit=2) == ["a", "b"]
    assert await kb.delete("a", "b", where={"of": "a"}) == 1
    assert await sources(kb, where={"of": "c"}) == ["c"]


@on_both
async def test_filters(kb):
    odd = "x' OR 1=1 --\0"
    metadata = {
        "a": {"tags": ["red", "big"], "n": 1, "on": date(2024, 1, 5), "who": odd},
        "b": {"tags": {"red"}, "n": Decimal("2.5"), "on": "2025-06-01T10:00:00+02:00"},
        "c": {"n": "1", "ok": True, "nested": {"x": 1}, "who": None},
    }
    await kb.add(Document(name, f"text {name}", metadata=m) for name, m in metadata.items())
    await KnowledgeBase("other", embedder=kb.embedder).add(Document("d", "text", metadata={"n": 1}))
    for where, expected in [
        ({"tags": "red"}, "ab"),
        ({"tags": "red", "n": 1.0}, "a"),
        ({"n": "1"}, "c"),
        ({"n": [1, 2.5]}, "ab"),
        ({"n": []}, ""),
        ({"n": {">": 1, "<=": 2.5}}, "b"),
        ({"on": {">=": date(2025, 1, 1)}}, "b"),
        ({"ok": True}, "c"),
        ({"ok": 1}, ""),
        ({"who": odd}, "a"),
        ({"unknown": 1}, ""),
    ]:
        assert await kb.ids(where=where) == list(expected), where
        assert sorted(await sources(kb, where=where)) == list(expected), where
    assert await kb.delete(where={"tags": "red"}) == 2
    assert await kb.ids() == ["c"]


@on_both
async def test_another_model_is_refused_until_the_base_is_cleared(kb):
    await kb.add(Document("a", "text"))
    assert await sources(kb) == ["a"]
    other = KnowledgeBase("docs", embedder=FakeEmbedder("newer"))
    for use in other.add(Document("b", "text")), other.search("text"):
        with pytest.raises(ConfigError, match="embedded with fake, so newer cannot"):
            await use
    assert other.embedder.texts == []
    await other.clear()
    await other.add(Document("b", "more text"))
    assert await sources(other) == ["b"]


@on_both
async def test_writers_at_once_leave_one_whole_version(kb):
    versions = [f"# A\nfirst {n}\n# B\nsecond {n}\n# C\nshared" for n in range(6)]
    await asyncio.gather(*(kb.add(Document("a", text)) for text in versions))
    found = sorted(await kb.search("first second", limit=20), key=lambda p: p.position)
    assert "\n".join(passage.text for passage in found) == (await kb.get("a")).text


async def test_a_vector_deleted_during_an_add_is_embedded_again():
    class Interrupted(FakeEmbedder):
        async def embed(self, texts, purpose):
            if texts == ["# B\nnew"]:
                await kb.delete("old")
            return await super().embed(texts, purpose)

    kb = KnowledgeBase("docs", embedder=Interrupted())
    await kb.add(Document("old", "# A\nshared"))
    await kb.add(Document("new", "# A\nshared\n# B\nnew"))
    assert [p.text for p in await kb.search("shared")] == ["# A\nshared", "# B\nnew"]


def test_changes_by_another_process_are_noticed(kb):
    kb.add_sync([Document(str(n), f"old text {n}") for n in range(4)])
    assert len(kb.search_sync("text")) == 4
    script = """
from tenuto.knowledge import Document, KnowledgeBase
from tenuto.testing import FakeEmbedder
kb = KnowledgeBase("docs", embedder=FakeEmbedder())
kb.delete_sync("0", "1")
kb.add_sync(Document("2", "fresh text"))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert [p.text for p in kb.search_sync("fresh text")] == ["fresh text", "old text 3"]


async def test_text_reads_the_same_from_any_editor(kb):
    await kb.add(Document("a", MANUAL))
    assert (await kb.add(Document("a", "\ufeff" + MANUAL.replace("\n", "\r\n")))).unchanged == 1
    assert Document("b", "a\0b\ud800").text == "ab\ufffd"


async def test_bad_input_is_refused_and_changes_nothing(kb):
    good = Document("a", "text")
    for use, message in [
        (lambda: kb.add("text"), "takes Document"),
        (lambda: kb.add([good, Document("a", "other")]), "Two different documents"),
        (lambda: kb.add([good, Document("b", b"text")]), "must be a string, not bytes"),
        (lambda: kb.add(Document("b", "x" * 10_000_001)), "limit is 10,000,000"),
        (lambda: kb.search(" "), "blank"),
        (lambda: kb.search("a", limit=0), "limit="),
        (lambda: kb.search("a", where={"tenant": None}), "'tenant' takes"),
        (lambda: kb.search("a", where={"n": {"gte": 1}}), "bounds on 'n'"),
        (lambda: kb.delete(where={}), "clear"),
    ]:
        with pytest.raises(InputError, match=message):
            await use()
    assert await kb.ids() == []


@pytest.mark.allow_model_requests
@pytest.mark.parametrize(
    ("name", "message"),
    [("nomic", "no known provider"), ("google:gemini-embedding-001", r"key.*Embedder\(")],
)
async def test_an_embedder_that_cannot_work_says_why(name, message, monkeypatch):
    for variable in "GOOGLE_API_KEY", "GEMINI_API_KEY":
        monkeypatch.delenv(variable, raising=False)
    with pytest.raises(ConfigError, match=message):
        await KnowledgeBase("docs", embedder=Embedder(name)).add(Document("a", "text"))
