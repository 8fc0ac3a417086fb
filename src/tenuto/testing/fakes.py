"""Puts fakes in the place of agents' models and of embedders, and refuses every real one."""

import re
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import TracebackType
from typing import Any, Self

from tenuto.agents.agent import Agent
from tenuto.errors import ConfigError
from tenuto.messages import Request
from tenuto.models.backend import Embeddings, Purpose
from tenuto.models.embeddings.embedder import EMBEDDINGS, Embedder
from tenuto.models.interception import interceptors
from tenuto.pricing import Price
from tenuto.testing.model import FakeModel

_DIMENSIONS = 256


class FakeEmbedder(Embedder):
    """An embedder that needs no model: two texts are as close as the words that they share.

    Args:
        name: The name that its vectors are stored under.
        price: With one, its calls are booked against budgets as a hosted embedder's are.
    """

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


class ModelRequestForbidden(AssertionError):
    """A test reached a real model without allowing it."""


class Fakes:
    """Scripts agents' models and forbids real ones, as the `fake` fixture or a context manager.

    On leaving its block, it raises for a forbidden request or an exhausted script, even one that
    the code under test caught.

    Args:
        allow_requests: Let agents and knowledge bases that have no fake use their real models.
    """

    def __init__(self, *, allow_requests: bool = False) -> None:
        self.allow_requests = allow_requests
        self._scripts: dict[str, FakeModel] = {}
        self._embedder: FakeEmbedder | None = None
        self._problems: list[AssertionError] = []

    def __call__(
        self,
        agent: Agent[Any] | str,
        *replies: Any,
        price: Price | None = None,
        context_window: int | None = None,
    ) -> FakeModel:
        """Script one agent, wherever in a run it is used.

        Args:
            agent: The agent, or its name.
            *replies: Its model's replies, in order. `FakeModel` says what a reply can be.
            price: What its tokens cost, to test a budget. By default they are free.
            context_window: The most input tokens that the fake accepts, to test compaction.

        Returns:
            The fake model, which records what it is asked. It takes the output limits of the
            agent's real model, such as `default_max_tokens`.
        """
        name = agent if isinstance(agent, str) else agent.name
        fake = FakeModel(*replies, name=f"fake:{name}", price=price, context_window=context_window)
        self._scripts[name] = fake
        fake._problems = self._problems
        return fake

    def embeddings(self, *, price: Price | None = None) -> FakeEmbedder:
        """Put a `FakeEmbedder` in the place of every knowledge base's embedder, and return it.

        Args:
            price: What its tokens cost, to test a budget. By default they are free.
        """
        self._embedder = FakeEmbedder(price=price)
        return self._embedder

    def __enter__(self) -> Self:
        interceptors.append(self._intercept)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        interceptors.remove(self._intercept)
        if kind is None and (problem := self.take_problem()):
            raise problem

    def take_problem(self) -> AssertionError | None:
        """The first forbidden request or exhausted script so far, or None.

        All such problems are then forgotten, so a test that expects one does not fail for it.
        """
        first = next(iter(self._problems), None)
        self._problems.clear()
        return first

    def _intercept(self, caller: str, real: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        """The models that the agent named `caller` is to use. `real` gives its own."""
        if caller == EMBEDDINGS:
            return [self._embedder_for(real()[0])]
        if fake := self._scripts.get(caller):
            with suppress(ConfigError):  # A scripted agent needs no model.
                fake._stand_in_for(real()[0])
            return [fake]
        if self.allow_requests:
            return real()
        try:
            if all(isinstance(model, FakeModel) for model in real()):
                return real()
        except ConfigError:
            pass  # An agent that the test never reaches needs no model.

        def refuse(_: Request) -> ModelRequestForbidden:
            others = f" (scripted: {', '.join(self._scripts)})" if self._scripts else ""
            return self._forbid(
                f"{caller!r} would call a real model{others}. Script it with fake({caller!r}, ...)"
            )

        return [FakeModel(refuse, name="forbidden")]

    def _embedder_for(self, real: Any) -> Any:
        if self._embedder or self.allow_requests or isinstance(real, FakeEmbedder):
            return self._embedder or real
        raise self._forbid(
            f"A knowledge base would use the real embedder {real.name}. Call fake.embeddings()"
        )

    def _forbid(self, advice: str) -> ModelRequestForbidden:
        problem = ModelRequestForbidden(
            f"{advice}, or mark the test with @pytest.mark.allow_model_requests."
        )
        self._problems.append(problem)
        return problem
