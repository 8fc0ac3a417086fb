"""One request to a provider's embedding model."""

import asyncio
from collections.abc import Sequence
from typing import Any

from pydantic_ai.embeddings import EmbeddingModel, EmbeddingSettings

from tenuto.models.embeddings.embedder import Embeddings, Purpose
from tenuto.models.hosted.dialect import open_dialect
from tenuto.models.hosted.failures import classify
from tenuto.models.hosted.http import attempt
from tenuto.models.providers import GOOGLE, split_name

_BYTES_PER_TOKEN = 4


class HostedEmbeddings:
    # The SDKs parse a reply on the event loop, so replies are kept small.
    batch_size = 64
    # 2,000 bytes, which fit the smallest window of OpenAI's and Google's models in any script.
    longest_chunk = 500

    def __init__(
        self, name: str, url: str, key: str | None, dimensions: int | None, timeout: float
    ) -> None:
        self._name, self._timeout = name, timeout
        self._model = _open(name, url, key)
        self._settings: EmbeddingSettings = {"dimensions": dimensions} if dimensions else {}

    def measure(self, text: str) -> int:
        return -(-len(text.encode()) // _BYTES_PER_TOKEN)

    async def embed(self, texts: Sequence[str], purpose: Purpose) -> Embeddings:
        async with attempt() as wire:
            try:
                async with asyncio.timeout(self._timeout):
                    result = await self._model.embed(
                        texts, input_type=purpose, settings=self._settings
                    )
                return Embeddings(result.embeddings, result.usage.input_tokens or None)
            except Exception as error:
                failure = classify(error, wire, self._name, self._timeout)
        # Raised out here so that it is not chained to an error that may quote the key.
        raise failure


def _open(name: str, url: str, key: str | None) -> EmbeddingModel:
    """The client is made as for chat, so it sends once, and only its own provider's key."""
    provider, model = split_name(name)
    chat: Any = open_dialect(name, url, key, {}).model
    if provider is GOOGLE:
        from pydantic_ai.embeddings.google import GoogleEmbeddingModel
        from pydantic_ai.providers.google import GoogleProvider

        return GoogleEmbeddingModel(model, provider=GoogleProvider(client=chat.client))

    from pydantic_ai.embeddings.openai import OpenAIEmbeddingModel
    from pydantic_ai.providers.openai import OpenAIProvider

    _ = chat.client.embeddings  # Imported on first use, which would stall the event loop.
    return OpenAIEmbeddingModel(model, provider=OpenAIProvider(openai_client=chat.client))
