"""Runs every case on every model, side by side and under one budget."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tenuto.agents.agent import Agent, models_of
from tenuto.checks import check_count
from tenuto.errors import ConfigError, InputError
from tenuto.evals import history
from tenuto.evals.attempts import (
    Attempts,
    OutOfBudget,
    Terms,
    lost_cost,
    obstacle_of,
    working_seconds,
)
from tenuto.evals.cases import Cases, Example, examples_of
from tenuto.evals.fingerprint import fingerprint
from tenuto.evals.report import EvalReport, Result
from tenuto.evals.routes import DIRECT
from tenuto.evals.scorers import Match, Scorer, Scoring, Unscored, check_labels
from tenuto.execution.concurrency.blocking import sync_version
from tenuto.execution.halts import safe_text
from tenuto.execution.runnable import prepare_all, reachable
from tenuto.models.model import Model, as_model
from tenuto.pricing.limits import DEFAULT_CAPS, Budget, Budgets, Caps
from tenuto.runs.definition import Definition

OnProgress = Callable[[int, int], object]

_CONCURRENCY = 8


@dataclass(frozen=True)
class _Candidate:
    position: int
    label: str
    model: str | Model | None
    version: str


async def evaluate(
    definition: Definition[Any],
    cases: Cases,
    *,
    score: Scorer | None = None,
    input: str | Sequence[str] = "input",
    expected: str | None = None,
    models: Sequence[str | Model] = (),
    margin: float = 0.02,
    budget: Budgets = None,
    concurrency: int | None = None,
    deps: Any = None,
    trial: int = 1,
    retry_errors: bool = False,
    on_progress: OnProgress | None = None,
) -> EvalReport:
    """Score an agent or workflow. Called again, it pays only for what has not run yet.

    Args:
        cases: A CSV or JSON Lines file, or pairs of input and expected value, or dicts.
        score: `Match`, `Routing`, `Check` or `Judge`. The default is `Match()`.
        input: The column that holds the input. Several make a dict.
        expected: The column that holds the expected value. The default is "expected".
        models: Each in turn stands in for the model of every agent.
        margin: How much accuracy the cheapest model may give up. 0.02 is two points.
        budget: For the whole eval, however often it is continued. The default is $5.
        concurrency: Cases at a time: 8, or 1 with a `local:` model.
        trial: Another number asks the models afresh.
        retry_errors: Give a new try to cases that failed. An outage always gets one.
        on_progress: Called with how many runs are dealt with, and how many there are.
    """
    score = score or Match()
    if not isinstance(score, Scorer):
        raise ConfigError("score= takes Match(...), Routing(...), Check(function) or Judge(agent).")
    if not (isinstance(margin, int | float) and 0 <= margin <= 1):
        raise ConfigError(f"The margin is from 0 to 1, as in 0.02 for two points, not {margin!r}.")
    overrides = list(dict.fromkeys([models] if isinstance(models, str | Model) else models))
    lanes = _lanes(definition, overrides or [None], concurrency)
    examples = examples_of(cases, definition, input, expected, needs_expected=score.needs_expected)
    scoring = score.fit(definition, examples)
    notes = check_labels(scoring, examples, definition.name)

    stop = scoring.stop_at and scoring.stop_at.path
    candidates = _candidates(definition, overrides, (deps, stop, check_count(trial, "trial")))
    scored = [(example.input, scoring.expected(example)) for example in examples]
    eval_id = fingerprint([each.version for each in candidates], score, scored)[:16]
    terms = Terms(eval_id, _caps(budget, eval_id), retry_errors)
    for candidate in candidates:
        await prepare_all(definition, candidate.model)
    await scoring.prepare()
    plan = history.Plan(
        name=definition.name,
        scoring=scoring.description,
        source=Path(cases).name if isinstance(cases, str | Path) else "",
        cases=len(examples),
        models=[candidate.label for candidate in candidates],
        margin=margin,
        has_labels=scoring.labels is not None,
        notes=notes,
    )
    await history.save_plan(eval_id, plan)
    sitting = _Sitting(definition, deps, scoring, terms, on_progress)
    await sitting.run(examples, candidates, lanes)
    await history.save_plan(eval_id, replace(plan, notes=notes + sitting.refusals[:1]))
    return await history.load_eval(eval_id)


evaluate_sync = sync_version(evaluate)


class _Sitting:
    """One call of `evaluate`."""

    def __init__(
        self,
        definition: Definition[Any],
        deps: Any,
        scoring: Scoring,
        terms: Terms,
        on_progress: OnProgress | None,
    ) -> None:
        self.refusals: list[str] = []
        self._definition = definition
        self._deps = deps
        self._scoring = scoring
        self._terms = terms
        self._on_progress = on_progress or (lambda done, total: None)

    async def run(self, examples: list[Example], candidates: list[_Candidate], lanes: int) -> None:
        # Case by case, so that an eval which stops early has the same cases on every model.
        work = ((*case, candidate) for case in _numbered(examples) for candidate in candidates)
        done, total = 0, len(examples) * len(candidates)

        async def lane() -> None:
            nonlocal done
            for number, key, example, candidate in work:
                if result := await self._result(number, key, example, candidate):
                    await history.save_result(self._terms.eval_id, candidate.position, result)
                done += 1
                self._on_progress(done, total)

        self._on_progress(done, total)
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(min(lanes, total)):
                    group.create_task(lane())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _result(
        self, number: int, key: Any, example: Example, candidate: _Candidate
    ) -> Result | None:
        """None if the budget ran out before it began."""
        attempts = Attempts(self._terms)
        found = await self._findings(key, example, candidate, attempts)
        if not attempts.made:
            return None
        run, *rulings = attempts.made
        if (orchestrator := self._scoring.orchestrator) and (
            chosen := orchestrator.chosen(run.snapshot.tree)
        ):
            found["delegated"] = chosen != DIRECT
        for ruling in rulings:
            found |= {"judge_run_id": ruling.id, "judge_cost": ruling.cost}
        return Result(
            candidate.label,
            number,
            example.input,
            self._scoring.expected(example),
            run.id,
            cost=run.cost,
            lost_cost=lost_cost(run),
            seconds=working_seconds(run),
            **found,
        )

    async def _findings(
        self, key: Any, example: Example, candidate: _Candidate, attempts: Attempts
    ) -> dict[str, Any]:
        scoring = self._scoring
        try:
            run = await attempts.run(
                self._definition,
                example.saved,
                (candidate.version, key),
                model=candidate.model,
                deps=self._deps,
                stop_at=scoring.stop_at,
            )
            if not scoring.can_score(run):
                raise Unscored(obstacle_of(run))
            score = await scoring.score(example, run, attempts)
        except OutOfBudget as stop:
            self.refusals += stop.args
            return {"outcome": "pending"}
        except Unscored as error:
            return {"outcome": "error", "detail": safe_text(str(error))}
        outcome = "correct" if score.is_correct else "wrong"
        return {"outcome": outcome, "predicted": score.predicted, "detail": score.detail}


def _numbered(examples: list[Example]) -> Iterator[tuple[int, tuple[str, int], Example]]:
    """A case is known by its input, so that files can be reordered and labels put right."""
    seen: Counter[str] = Counter()
    for number, example in enumerate(examples, 1):
        digest = fingerprint(example.input, (example.saved.exact or {}).get("value"))
        seen[digest] += 1
        yield number, (digest, seen[digest]), example


def _candidates(
    definition: Definition[Any], models: Sequence[str | Model], conditions: Any
) -> list[_Candidate]:
    candidates: list[_Candidate] = []
    seen: Counter[str] = Counter()
    for position, model in enumerate(models or [None]):
        name = as_model(model).name if model else ", ".join(_names(definition, None)) or "no model"
        seen[name] += 1
        label = name if seen[name] == 1 else f"{name} ({seen[name]})"
        version = fingerprint(definition, conditions, label, model and as_model(model), model=model)
        candidates.append(_Candidate(position, label, model, version))
    return candidates


def _names(definition: Definition[Any], override: str | Model | None) -> list[str]:
    agents = (part for part in reachable(definition) if isinstance(part, Agent))
    return list(dict.fromkeys(models_of(agent, override)[0].name for agent in agents))


def _lanes(
    definition: Definition[Any], models: Sequence[str | Model | None], concurrency: int | None
) -> int:
    if any(model is not None and not model for model in models):
        raise InputError("A model's name is empty.")
    if concurrency is not None:
        return check_count(concurrency, "concurrency")
    # A local model serves one call at a time. The others' wait would count as latency.
    names = (name for model in models for name in _names(definition, model))
    return 1 if any(name.startswith("local:") for name in names) else _CONCURRENCY


def _caps(budget: Budgets, eval_id: str) -> Caps:
    given = Caps.of(budget)
    usd = DEFAULT_CAPS.usd if given.usd is None else given.usd
    return Caps(shared=(Budget(usd, calls=given.calls, name=f"eval-{eval_id}"), *given.shared))
