"""An embedder that needs no model."""

import re
import zlib
from collections.abc import Sequence

from tenuto.models.embeddings.embedder import Embedder, Embeddings, Purpose
from tenuto.pricing.prices import Price

_DIMENSIONS = 256


class FakeEmbedder(Embedder):
    """Texts are as close as the words that they share. With a price, it is metered."""

    def __init__(self, name: str = "fake", *, price: Price | None = None) -> None:
        super().__init__(name, price=price or Price(input=0, output=0))
        self.texts: list[str] = []
        """Every chunk and query that it has embedded."""
        self._is_priced = price is not None
        self.prepare()

    @property
    def is_metered(self) -> bool:
        return self._is_priced

    def connect(self) -> "_WordCounts":
        return _WordCounts(self.texts)


class _WordCounts:
    batch_size = 64
    longest_chunk = 8000

    def __init__(self, seen: list[str]) -> None:
        self._seen = seen

    def measure(self, text: str) -> int:
        return -(-len(text) // 4)

    async def embed(self, texts: Sequence[str], purpose: Purpose) -> Embeddings:
        self._seen.extend(texts)
        return Embeddings(list(map(_vector, texts)), sum(map(self.measure, texts)))


def _vector(text: str) -> list[float]:
    counts = [0.0] * _DIMENSIONS
    for word in re.findall(r"\w+", text.casefold()) or [text]:
        counts[zlib.crc32(word.encode()) % _DIMENSIONS] += 1
    return counts
