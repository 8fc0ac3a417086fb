"""Scores which specialist or branch a run chose."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tenuto.evals.attempts import Attempts
from tenuto.evals.examples import Example
from tenuto.evals.labels import Labels
from tenuto.evals.routes import Orchestrator, decider_in
from tenuto.evals.scorers import Score, Scorer, Scoring
from tenuto.runs.definition import Definition
from tenuto.runs.run import Run
from tenuto.values import as_text


@dataclass(frozen=True)
class Routing(Scorer):
    """The sub-agent that an agent calls first, or the branch that a workflow takes.

    Args:
        step: The workflow's step that decides. The default is its first route or orchestrator.
        stop: End each run at the decision, so that specialists cost nothing.
    """

    step: str | None = None
    stop: bool = True

    def fit(self, definition: Definition[Any], examples: Sequence[Example]) -> Scoring:
        return _Routed(definition, self, examples)


class _Routed(Scoring):
    labels: Labels

    def __init__(
        self, definition: Definition[Any], routing: Routing, examples: Sequence[Example]
    ) -> None:
        self._decider = decider = decider_in(definition, routing.step)
        self.orchestrator = decider if isinstance(decider, Orchestrator) else None
        self.stop_at = decider if routing.stop else None
        self.labels = decider.labels([as_text(example.expected) for example in examples])
        self.description = f"choice at {decider.path}" if decider.path else "first choice"

    def expected(self, example: Example) -> str:
        return self.labels.spell(example.expected)

    def can_score(self, run: Run[Any]) -> bool:
        return run.status != "failed" and self._decider.chosen(run.snapshot.tree) is not None

    async def score(self, example: Example, run: Run[Any], attempts: Attempts) -> Score:
        predicted = self.labels.spell(self._decider.chosen(run.snapshot.tree))
        return Score(predicted == self.expected(example), predicted)
