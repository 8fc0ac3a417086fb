"""Puts scripts in the place of agents' models, and refuses every real one."""

from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, Self

from tenuto.agents.agent import Agent
from tenuto.budget.prices import Price
from tenuto.errors import ConfigError
from tenuto.messages import Request
from tenuto.runtime.interception import interceptors
from tenuto.testing.script import FakeModel


class ModelRequestForbidden(AssertionError):
    """A test reached a real model without allowing it."""


class Fakes:
    """A context manager. On leaving, it fails for a forbidden request or an exhausted script,
    even one that the code under test caught."""

    def __init__(self, *, allow_requests: bool = False) -> None:
        self.allow_requests = allow_requests
        self._scripts: dict[str, FakeModel] = {}
        self.problems: list[AssertionError] = []

    def __call__(
        self, agent: Agent[Any] | str, *replies: Any, price: Price | None = None
    ) -> FakeModel:
        """Script one agent, wherever in a tree it runs. See `FakeModel` for what a reply can be."""
        name = agent if isinstance(agent, str) else agent.name
        fake = self._scripts[name] = FakeModel(*replies, name=f"fake:{name}", price=price)
        fake.problems = self.problems
        return fake

    def __enter__(self) -> Self:
        interceptors.append(self._intercept)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        interceptors.remove(self._intercept)
        if self.problems and kind is None:
            raise self.problems[0]

    def _intercept(self, caller: str, real: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        if caller in self._scripts:
            return [self._scripts[caller]]
        if self.allow_requests:
            return real()
        try:
            if all(isinstance(model, FakeModel) for model in real()):
                return real()
        except ConfigError:
            pass  # An agent that the test never reaches needs no model.

        def refuse(_: Request) -> ModelRequestForbidden:
            problem = ModelRequestForbidden(
                f"{caller!r} would call a real model. Script it with fake({caller!r}, ...), "
                "or mark the test with @pytest.mark.allow_model_requests."
            )
            self.problems.append(problem)
            return problem

        return [FakeModel(refuse, name="forbidden")]
