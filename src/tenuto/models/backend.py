"""The interface between a `Model` or an `Embedder` and the backend that answers for it."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar

from tenuto.errors import TenutoError
from tenuto.messages import Reply, Request

K = TypeVar("K")
V = TypeVar("V")

OnDelta = Callable[[Literal["text", "reasoning"], str], None]
"""Called on the event loop with each piece of a streamed reply."""

Purpose = Literal["query", "document"]
"""What a text is embedded as. Some models embed the two differently."""


class CallFailed(TenutoError):
    """One attempt to call a model gave no reply.

    Args:
        message: What went wrong, for the user.
        outcome: "unsent" and "rejected" release the call's hold. "unknown" books all of it, since
            the provider may bill the call.
        retryable: Whether the same model is worth trying again.
        retry_after: The seconds that the provider asked the caller to wait.
    """

    def __init__(
        self,
        message: str,
        outcome: Literal["unsent", "rejected", "unknown"],
        *,
        retryable: bool,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.outcome = outcome
        self.retryable = retryable
        self.retry_after = retry_after


@dataclass(frozen=True)
class Answer:
    """A model's reply, with what it cost."""

    reply: Reply
    cost: int | None
    """Nano-dollars, or None where the provider reported no usage."""


@dataclass(frozen=True)
class Embeddings:
    """An embedding model's answer."""

    vectors: Sequence[Sequence[float]]
    """One for each text, in order."""
    tokens: int | None
    """The input tokens used, or None where the provider did not say."""


class Backend(Protocol):
    """Answers for a `Model`. It may also have `async count(request)`, to count input tokens."""

    async def send(self, request: Request, on_delta: OnDelta | None) -> Reply:
        """Make exactly one attempt, streamed if `on_delta` is given. Raises `CallFailed`."""
        ...


class EmbeddingBackend(Protocol):
    """Answers for an `Embedder`."""

    batch_size: int
    """The most texts in one call."""
    longest_chunk: int
    """The most tokens, by `measure`, that the model is sure to read in full."""

    def measure(self, text: str) -> int:
        """Count or estimate the tokens of `text`. May block."""
        ...

    async def embed(self, texts: Sequence[str], purpose: Purpose) -> Embeddings:
        """Make exactly one attempt. Raises `CallFailed`."""
        ...


def per_object(compute: Callable[[K], V]) -> Callable[[K], V]:
    """Cache `compute` by its argument's identity, for as long as the argument lives.

    Every call resends the same messages and tools, which are immutable but not hashable. A result
    must not refer to its argument, or neither would ever be freed.
    """
    results: dict[int, tuple[V, weakref.ref[K]]] = {}

    def cached(argument: K) -> V:
        key = id(argument)
        if (entry := results.get(key)) is None:
            forget = weakref.ref(argument, lambda _: results.pop(key, None))
            entry = results[key] = compute(argument), forget
        return entry[0]

    return cached
