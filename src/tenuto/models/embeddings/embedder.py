"""An embedding model: its name, its price and the way to reach it."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from functools import cached_property
from typing import Literal, Protocol

from tenuto.checks import check_count
from tenuto.errors import ConfigError
from tenuto.models.providers import ANTHROPIC, LOCAL, checked_url, split_name
from tenuto.pricing.prices import FREE, Price, Tariff
from tenuto.redaction import keep_secret
from tenuto.usage import Usage

Purpose = Literal["query", "document"]

EMBEDDINGS = "<embeddings>"
"""The caller that a test guard sees for any embedder. No agent can have this name."""
_FRAMING_TOKENS = 32  # Special tokens, and the task that some providers put before each text.


@dataclass(frozen=True)
class Embeddings:
    vectors: Sequence[Sequence[float]]
    tokens: int | None
    """None where the provider did not say."""


class Backend(Protocol):
    batch_size: int
    """The most texts in one call."""
    longest_chunk: int
    """The most tokens, by `measure`, that the model is sure to read in full."""

    def measure(self, text: str) -> int:
        """How many tokens this is, or about. It may block."""
        ...

    async def embed(self, texts: Sequence[str], purpose: Purpose) -> Embeddings:
        """Make exactly one attempt. Raises `CallFailed`."""
        ...


class Embedder:
    """An embedding model named `provider:name`, or an OpenAI-compatible server at `base_url`.

    Args:
        price: Dollars per million input tokens, for a model that the price table lacks.
        dimensions: Ask a provider for shorter vectors.
        query_prefix: Put before each query, for a model that was trained with one.
        document_prefix: The same, for each chunk.
        folder: Where the files of a `local:` model are, in place of a download.
        timeout: Seconds for each request.
    """

    backend: Backend
    """Set by `prepare`."""

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        price: Price | None = None,
        dimensions: int | None = None,
        query_prefix: str = "",
        document_prefix: str = "",
        folder: str | None = None,
        timeout: int = 60,
        retries: int = 2,
        max_concurrent: int | None = None,
        per_minute: int | None = None,
    ) -> None:
        if not isinstance(name, str) or not split_name(name)[1].strip():
            raise ConfigError(
                f'An embedder needs a name like "openai:text-embedding-3-small", not {name!r}.'
            )
        if not isinstance(price, Price | None):
            raise ConfigError("Embedder(price=) must be Price(input=..., output=0).")
        counts = {"dimensions": dimensions, "max_concurrent": max_concurrent}
        for what, count in (counts | {"per_minute": per_minute}).items():
            if count is not None:
                check_count(count, f"Embedder({what}=)")
        self._provider, self._provider_name = split_name(name)
        if self._provider is ANTHROPIC:
            raise ConfigError("Anthropic has no embedding models. Use openai:, google: or local:.")
        if dimensions and self._provider is LOCAL:
            raise ConfigError(f"The vectors of {name} have one length. Leave out dimensions=.")
        keep_secret(api_key)

        self.name = name
        self.base_url = None if base_url is None else checked_url(base_url, "Embedder(base_url=)")
        self.price = price
        self.dimensions = dimensions
        self.prefixes: dict[Purpose, str] = {"query": query_prefix, "document": document_prefix}
        self.folder = folder
        self.timeout = check_count(timeout, "Embedder(timeout=)")
        self.retries = check_count(retries, "Embedder(retries=)", least=0)
        self.max_concurrent = max_concurrent
        self.per_minute = per_minute
        self.ready = False
        self._api_key = api_key
        self._preparing = threading.Lock()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    @property
    def identity(self) -> str:
        """Stored vectors can be compared only if this is the same."""
        length = f" at {self.dimensions} dimensions" if self.dimensions else ""
        prefix = self.prefixes["document"]
        return self.name + length + (f" with the prefix {prefix!r}" if prefix else "")

    @property
    def is_metered(self) -> bool:
        """Work in this process that costs nothing needs no hold."""
        return self._provider is not LOCAL or self.price is not None

    def prepare(self) -> None:
        """Check the price and the key, or load the weights. Blocks, and may be repeated."""
        with self._preparing:
            if not self.ready:
                self.backend = self.connect()
                self.worst_case([], "query")
                self.ready = True

    def connect(self) -> Backend:
        """Build whatever answers for this model. A subclass may return its own."""
        if self._provider is LOCAL:
            from tenuto.models.embeddings.local import load

            return load(self._provider_name, self.folder)
        url = self._provider.find_url(self.base_url)
        if url is None:
            raise ConfigError(
                f"The embedder {self.name!r} names no known provider. Start it with openai:, "
                f'google:, ollama: or local:, or use Embedder("{self.name}", base_url=...).'
            )
        try:
            key = self._provider.find_key(self._api_key, self.name)
        except ConfigError as error:
            raise ConfigError(str(error).replace("Model(", "Embedder(")) from None

        from tenuto.models.embeddings.hosted import HostedEmbeddings

        return HostedEmbeddings(self.name, url, key, self.dimensions, self.timeout)

    def worst_case(self, texts: Sequence[str], purpose: Purpose) -> int:
        """In nano-dollars, at one token a byte. Needs no key."""
        framing = _FRAMING_TOKENS + len(self.prefixes[purpose].encode())
        return self._tariff.worst_case(sum(len(text.encode()) + framing for text in texts), 0)

    def cost(self, embeddings: Embeddings) -> int | None:
        if embeddings.tokens is None:
            return 0 if self._tariff.is_free else None
        return self._tariff.cost(Usage(embeddings.tokens))

    async def embed(self, texts: Sequence[str], purpose: Purpose) -> Embeddings:
        """Make exactly one attempt, after `prepare`. Raises `CallFailed`."""
        return await self.backend.embed([self.prefixes[purpose] + text for text in texts], purpose)

    @cached_property
    def _tariff(self) -> Tariff:
        if self.price:
            return Tariff(self.price)
        if self._provider.is_free:
            return FREE
        vendor = self._provider.vendor
        if vendor and (price := _listed_price(vendor, self._provider_name)):
            return Tariff(price)
        raise ConfigError(
            f"No price is known for the embedder {self.name}, so no budget could hold it. Check "
            "the name, or give dollars per million tokens: "
            f'Embedder("{self.name}", price=Price(input=..., output=0)).'
        )


def _listed_price(vendor: str, name: str) -> Price | None:
    from genai_prices.data_snapshot import get_snapshot

    try:
        _, model = get_snapshot().find_provider_model(name, None, vendor, None)
    except LookupError:
        return None
    rates = model.get_prices(datetime.now(UTC))
    is_embedder = isinstance(rates.input_mtok, Decimal) and rates.output_mtok is None
    return Price(input=str(rates.input_mtok), output=0) if is_embedder else None
