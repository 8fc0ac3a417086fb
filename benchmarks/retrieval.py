"""Search time and recall over many chunks, embedding aside.

    python -m benchmarks.retrieval [sqlite|postgres] [--chunks N]

PostgreSQL is a throwaway server with pgvector, from TENUTO_TEST_POSTGRES_BIN.
"""

import argparse
import asyncio
import contextlib
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import tenuto
from tenuto.journal.database import close_all
from tenuto.knowledge import Document, Embedder, KnowledgeBase
from tenuto.models.backend import Embeddings

DIMENSIONS, QUERIES, LIMIT, PER_DOCUMENT = 384, 100, 10, 10
FILTERS = {1: None, 2: {"in2": 0}, 20: {"in20": {"<": 1}}, 1000: {"in1000": 0}}
"""By how many documents there are for each one that passes."""
FILLER = "Some ordinary words to make this a chunk of the usual length. " * 10


class Lookup(Embedder):
    """Each text begins with the number of its vector."""

    batch_size, longest_chunk = 1000, 1000

    def __init__(self, vectors):
        super().__init__("local:lookup")
        self.vectors = vectors

    def connect(self):
        return self

    def measure(self, text):
        return len(text) // 4

    async def embed(self, texts, purpose):
        return Embeddings(self.vectors[[int(text.split()[1]) for text in texts]], None)


def vectors_like_text(count):
    """Overlapping topics in 48 latent dimensions, plus noise in all of them."""
    random = np.random.default_rng(0)
    topics = random.normal(size=(500, 48))
    latent = topics[random.integers(500, size=count)] + random.normal(size=(count, 48))
    vectors = (latent @ random.normal(size=(48, DIMENSIONS))).astype(np.float32)
    vectors += 4 * random.standard_normal(vectors.shape, np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def documents(count):
    for number in range(count // PER_DOCUMENT):
        first = number * PER_DOCUMENT
        text = "".join(f"# {n}\n{FILLER}\n" for n in range(first, first + PER_DOCUMENT))
        yield Document(str(number), text, metadata={f"in{n}": number % n for n in (2, 20, 1000)})


def cpu_seconds(server):
    """Of this process and the server's connections. Other load on the machine hardly moves it."""
    others = "SELECT pid FROM pg_stat_activity WHERE datname LIKE 'test%' AND usename IS NOT NULL"
    pids = [pid for (pid,) in server.execute(others)] if server else []
    nanos = sum(int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) for pid in pids)
    return time.process_time() + nanos / 1e9


async def measure(count, server):
    vectors = vectors_like_text(count + QUERIES)
    base = KnowledgeBase("benchmark", embedder=Lookup(vectors))
    began = time.perf_counter()
    added = await base.add(documents(count))
    print(f"added {added.embedded:,} chunks in {time.perf_counter() - began:.0f} s")
    began = time.perf_counter()
    await base.search(f"# {count}")
    print(f"first search: {(time.perf_counter() - began) * 1000:.0f} ms")
    print(f" filter passes  median ms   p95 ms   CPU ms  recall@{LIMIT}")
    scores = vectors[count:] @ vectors[:count].T
    for share, where in FILTERS.items():
        passing = np.flatnonzero(np.arange(count) // PER_DOCUMENT % share == 0)
        times, recalls, cpu = [], [], -cpu_seconds(server)
        for query in range(QUERIES):
            began = time.perf_counter()
            found = await base.search(f"# {count + query}", where=where, limit=LIMIT)
            times.append((time.perf_counter() - began) * 1000)
            best = set(passing[np.argsort(-scores[query, passing])[:LIMIT]].tolist())
            recalls.append(len(best & {int(p.text.split()[1]) for p in found}) / len(best))
        recall = statistics.mean(recalls)
        cpu = (cpu + cpu_seconds(server)) * 1000 / QUERIES
        median, p95 = statistics.median(times), statistics.quantiles(times, n=20)[-1]
        print(f"{1 / share:>14.1%} {median:>10.1f} {p95:>8.1f} {cpu:>8.1f} {recall:>10.3f}")


@contextlib.contextmanager
def throwaway(kind):
    if kind == "sqlite":
        with tempfile.TemporaryDirectory() as folder:
            yield f"sqlite:///{folder}/tenuto.db", None
        return
    from tests.support.postgres import Postgres, find_binaries

    with Postgres(find_binaries(), durable=True) as server:
        yield server.url(server.create_database()), server


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("database", nargs="?", choices=["sqlite", "postgres"], default="sqlite")
    parser.add_argument("--chunks", type=int, default=100_000)
    options = parser.parse_args()
    with throwaway(options.database) as (url, server):
        tenuto.configure(database_url=url)
        asyncio.run(measure(options.chunks, server))
        close_all()
