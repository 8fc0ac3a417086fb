"""OpenAI's and Gemini's embedding routes. Texts are as close as the words that they share."""

import base64
import hashlib
import re
import struct
from dataclasses import dataclass, field
from decimal import Decimal

from .billing import UNLISTED_RATES, tokens
from .script import BadRequest

ROUTES = ("/embeddings", ":batchEmbedContents")
_RATES = {
    "text-embedding-3-small": "0.02",
    "text-embedding-3-large": "0.13",
    "gemini-embedding-001": "0.15",
}
_MOST_TEXTS = {"openai": 2048, "gemini": 100}
_MOST_TOKENS = 8192


@dataclass
class ToEmbed:
    """A request, the same in both formats."""

    format: str
    model: str
    texts: list[str]
    dimensions: int
    body: dict = field(repr=False)
    headers: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def tokens(self) -> int:
        return sum(map(tokens, self.texts))

    @property
    def price(self) -> Decimal:
        return self.tokens * Decimal(_RATES.get(self.model, UNLISTED_RATES.input)) / 1_000_000


def read(path: str, body: dict) -> ToEmbed:
    if path.endswith("/embeddings"):
        texts = [body["input"]] if isinstance(body["input"], str) else body["input"]
        asked = ToEmbed("openai", body["model"], texts, body.get("dimensions", 256), body)
    else:
        each = body["requests"]
        texts = [request["content"]["parts"][0]["text"] for request in each]
        model = path.rpartition("/")[2].partition(":")[0]
        asked = ToEmbed("gemini", model, texts, each[0].get("outputDimensionality", 256), body)
    if not 0 < len(texts) <= _MOST_TEXTS[asked.format]:
        raise BadRequest(f"{len(texts)} texts in one request")
    if not all(0 < tokens(text) <= _MOST_TOKENS for text in texts):
        raise BadRequest("a text is empty or too long")
    return asked


def vectors_for(asked: ToEmbed) -> list[list[float]]:
    vectors = [[0.0] * asked.dimensions for _ in asked.texts]
    for vector, text in zip(vectors, asked.texts, strict=True):
        for word in re.findall(r"\w+", text.lower()) or [text]:
            vector[int(hashlib.sha1(word.encode()).hexdigest(), 16) % len(vector)] += 1
    return vectors


def write(asked: ToEmbed, vectors: list[list[float]]) -> dict:
    if asked.format == "gemini":
        return {"embeddings": [{"values": vector} for vector in vectors]}
    if asked.body.get("encoding_format") == "base64":
        vectors = [base64.b64encode(struct.pack(f"<{len(v)}f", *v)).decode() for v in vectors]
    return {
        "object": "list",
        "model": asked.model,
        "data": [
            {"object": "embedding", "index": n, "embedding": v} for n, v in enumerate(vectors)
        ],
        "usage": {"prompt_tokens": asked.tokens, "total_tokens": asked.tokens},
    }
