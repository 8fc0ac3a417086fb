"""`Embedder`: an embedding model's name, price and limits, and the way to reach it."""

from collections.abc import Sequence
from functools import cached_property

from tenuto.checks import check_count, check_limit, check_type
from tenuto.errors import ConfigError
from tenuto.models import catalog
from tenuto.models.backend import EmbeddingBackend, Embeddings, Purpose
from tenuto.models.base import ModelBase
from tenuto.models.embeddings import local
from tenuto.models.providers import LOCAL
from tenuto.pricing import Price, Tariff
from tenuto.pricing.prices import FREE
from tenuto.usage import Usage

EMBEDDINGS = "<embeddings>"
"""The caller's name that test fakes see for any embedder. No agent can have this name."""
_FRAMING_TOKENS = 32  # Special tokens, and the task that some providers put before each text.


class Embedder(ModelBase):
    """An embedding model, with its address, price and limits.

    A knowledge base calls its methods for you. Calling `embed` yourself bypasses budgets.

    Args:
        name: `provider:model`, where the provider is `openai`, `google`, `ollama` or `local`. With
            no known prefix, it names a model on the OpenAI-compatible server at `base_url`.
        base_url: Where to send requests. By default, the provider's environment variable for it,
            or else the provider's usual address.
        api_key: By default, the provider's environment variable, such as `OPENAI_API_KEY`.
        price: `Price(input=..., output=0)`. It is required for a model that the price table lacks,
            except that `ollama:` and `local:` models are free by default.
        dimensions: Asks a hosted model for shorter vectors, of this length.
        query_prefix: Text to put before each query, for a model that was trained with one.
        document_prefix: Text to put before each chunk of a document, likewise.
        folder: Where the files of a `local:` model are, in place of a download.
        timeout: The seconds allowed for each request.
        retries: Further attempts after a failure that may pass. Each has its own hold.
        max_concurrent: The most calls in flight with this address and key, in all processes on the
            database.
        per_minute: The most such calls that may begin in a minute.
        tokens_per_minute: The most tokens that the calls of one minute may use.

    Raises:
        ConfigError: An argument is invalid.
    """

    _kind = "Embedder"
    _name_advice = 'An embedder needs a name like "openai:text-embedding-3-small"'
    backend: EmbeddingBackend
    """What answers for this model. `prepare` sets it."""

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
        tokens_per_minute: int | None = None,
    ) -> None:
        check_type(price, Price | None, "Embedder(price=)", "Price(input=..., output=0)")
        super().__init__(
            name, base_url, api_key, price, retries, max_concurrent, per_minute, tokens_per_minute
        )
        self.dimensions = check_limit(dimensions, "Embedder(dimensions=)")
        if self._provider is not LOCAL and not self._provider.open_embedder:
            raise ConfigError(
                f"{self._provider.prefix.title()} has no embedding models. "
                "Use openai:, google: or local:."
            )
        if dimensions and self._provider is LOCAL:
            raise ConfigError(f"The vectors of {name} have one length. Leave out dimensions=.")
        self.prefixes: dict[Purpose, str] = {"query": query_prefix, "document": document_prefix}
        self.folder = folder
        self.timeout = check_count(timeout, "Embedder(timeout=)")

    @property
    def identity(self) -> str:
        """The name, dimensions and document prefix. Vectors compare only within one identity."""
        length = f" at {self.dimensions} dimensions" if self.dimensions else ""
        prefix = self.prefixes["document"]
        return self.name + length + (f" with the prefix {prefix!r}" if prefix else "")

    @property
    def is_metered(self) -> bool:
        """Whether calls are held against budgets. Only a `local:` model with no price is exempt."""
        return self._provider is not LOCAL or self.price is not None

    def prepare(self) -> None:
        """Check the price and the key, and import the provider's SDK or load the weights.

        It blocks the first time, and does nothing after that.

        Raises:
            ConfigError: The model has no price, key or address, or cannot be loaded.
        """
        with self._preparing:
            if not self.ready:
                self.backend = self.connect()
                self.worst_case([], "query")
                self.ready = True

    def connect(self) -> EmbeddingBackend:
        """Build the backend that answers for this model. A subclass may return its own."""
        if self._provider is LOCAL:
            return local.load(self._provider_name, self.folder)
        endpoint, open_embedder = self._endpoint(), self._provider.open_embedder
        if not (endpoint and open_embedder):
            raise ConfigError(
                f"The embedder {self.name!r} names no known provider. Start it with openai:, "
                f'google:, ollama: or local:, or use Embedder("{self.name}", base_url=...).'
            )

        from tenuto.models.hosted.backend import HostedEmbeddings

        return HostedEmbeddings(self.name, open_embedder(endpoint), self.dimensions, self.timeout)

    def worst_case(self, texts: Sequence[str], purpose: Purpose) -> int:
        """Return the most that one call can cost, in nano-dollars. It needs no key.

        Args:
            texts: The texts to embed. Each byte is taken as a token.
            purpose: "query" or "document", which chooses the prefix.
        """
        return self._tariff.worst_case(self.bound(texts, purpose), 0)

    def bound(self, texts: Sequence[str], purpose: Purpose) -> int:
        """Return the most tokens that one call can be billed for.

        Args:
            texts: The texts to embed. Each byte is taken as a token.
            purpose: "query" or "document", which chooses the prefix.
        """
        framing = _FRAMING_TOKENS + len(self.prefixes[purpose].encode())
        return sum(len(text.encode()) + framing for text in texts)

    def cost(self, embeddings: Embeddings) -> int | None:
        """Return what a call cost in nano-dollars, or None if the provider reported no usage.

        Args:
            embeddings: What `embed` returned.
        """
        if embeddings.tokens is None:
            return 0 if self._tariff.is_free else None
        return self._tariff.cost(Usage(embeddings.tokens))

    async def embed(self, texts: Sequence[str], purpose: Purpose) -> Embeddings:
        """Make exactly one attempt to embed some texts. Call `prepare` first.

        Args:
            texts: Up to `backend.batch_size` texts.
            purpose: "query" or "document", which chooses the prefix.

        Raises:
            CallFailed: There was no answer. Its `outcome` says whether the call may be billed.
        """
        return await self.backend.embed([self.prefixes[purpose] + text for text in texts], purpose)

    @cached_property
    def _tariff(self) -> Tariff:
        if self.price:
            return Tariff(self.price)
        if self._provider.is_free:
            return FREE
        if price := catalog.embedding_price(self._provider, self._provider_name):
            return Tariff(price)
        raise ConfigError(
            f"No price is known for the embedder {self.name}, so no budget could hold it. Check "
            "the name, or give dollars per million tokens: "
            f'Embedder("{self.name}", price=Price(input=..., output=0)).'
        )
