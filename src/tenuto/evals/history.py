"""Saved evals. Their results stand on their own, without the runs or the code."""

from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from tenuto.checks import check_label, check_page
from tenuto.evals.report import EvalReport, Heading, ModelReport, Result
from tenuto.execution import sync_version
from tenuto.journal.database import database
from tenuto.journal.queries import evals
from tenuto.pricing import to_nanos, to_usd
from tenuto.values import Codec, jsonable

_RESULTS = Codec[list[Result]](list[Result])


@dataclass(frozen=True)
class Plan:
    """What is known of an eval before its first case."""

    name: str
    scoring: str
    source: str
    cases: int
    models: list[str]
    margin: float
    has_labels: bool
    notes: list[str]


@dataclass(frozen=True)
class ModelSummary:
    """One model's counts in a listed eval."""

    model: str
    """The model's name."""
    correct: int
    """How many cases it got right."""
    scored: int
    """How many cases have a result, errors included."""
    errors: int
    """How many cases gave no answer that could be scored."""
    cost: Decimal
    """What its runs cost in dollars, without the judge's."""

    @property
    def accuracy(self) -> float | None:
        """The share of scored cases that are correct. None while no case is scored."""
        return self.correct / self.scored if self.scored else None


@dataclass(frozen=True)
class Summary(Heading):
    """An eval as `list_evals` gives it, without its cases."""

    cost: Decimal
    """What all its runs cost in dollars, the judge's included."""
    models: list[ModelSummary]
    """The counts of each model that it compares."""

    @property
    def is_complete(self) -> bool:
        """Whether every case is scored on every model."""
        return all(model.scored == self.cases for model in self.models)


async def list_evals(limit: int = 50, offset: int = 0) -> list[Summary]:
    """The saved evals, the most recently run first.

    Args:
        limit: The most to return.
        offset: How many to skip, for a later page.
    """
    page = check_page(limit, offset)
    return [_summary(row, totals) for row, totals in await database().read(evals.newest, *page)]


async def load_eval(id: str) -> EvalReport:
    """The report of a saved eval.

    Args:
        id: The eval's id, from its report or from `list_evals`.

    Raises:
        RunNotFound: No eval has that id.
    """
    row, stored = await database().read(evals.load, check_label(id, "An eval's id"))
    plan, results = Plan(**row.plan), _RESULTS.load(stored)
    return EvalReport(
        **_heading(row, plan),
        margin=plan.margin,
        notes=plan.notes,
        models=[_model_report(model, plan, results) for model in plan.models],
        judge_cost=sum((result.judge_cost for result in results), Decimal(0)),
    )


list_evals_sync = sync_version(list_evals)
load_eval_sync = sync_version(load_eval)


async def save_plan(eval_id: str, plan: Plan) -> None:
    await database().retry_forever(evals.begin, eval_id, jsonable(asdict(plan)))


async def save_result(eval_id: str, position: int, result: Result) -> None:
    """Save one case's result. `position` is that of its model in the plan."""
    await database().retry_forever(
        evals.save_result,
        eval_id,
        position,
        result.number,
        outcome=result.outcome,
        cost=to_nanos(result.cost),
        judge_cost=to_nanos(result.judge_cost),
        result=jsonable(result),
    )


def _heading(row: Any, plan: Plan) -> dict[str, Any]:
    copied = {name: getattr(plan, name) for name in ("name", "scoring", "source", "cases")}
    return {"id": row.id, "updated_at": datetime.fromtimestamp(row.updated_at, UTC), **copied}


def _model_report(model: str, plan: Plan, results: list[Result]) -> ModelReport:
    mine = [result for result in results if result.model == model]
    scored = [result for result in mine if result.outcome != "pending"]
    cost = sum((result.cost for result in mine), Decimal(0))
    return ModelReport(model, scored, plan.cases - len(scored), cost, plan.has_labels)


def _summary(row: Any, totals: list[Any]) -> Summary:
    plan, models = Plan(**row.plan), []
    for position, model in enumerate(plan.models):
        mine = [total for total in totals if total.model == position]
        counts = {total.outcome: total.cases for total in mine}
        correct, wrong, errors = (counts.get(each, 0) for each in ("correct", "wrong", "error"))
        cost = to_usd(sum(total.cost for total in mine))
        models.append(ModelSummary(model, correct, correct + wrong + errors, errors, cost))
    cost = to_usd(sum(total.cost + total.judge_cost for total in totals))
    return Summary(**_heading(row, plan), cost=cost, models=models)
