"""What an eval found."""

import csv
import io
import unicodedata
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from statistics import fmean, median
from typing import Any, Literal

from tenuto.evals import metrics
from tenuto.evals.metrics import Confusion, LabelScore
from tenuto.values import as_text, jsonable

Outcome = Literal["correct", "wrong", "error", "pending"]

ERROR = "(error)"
"""The prediction that an error counts as."""


@dataclass(frozen=True)
class Result:
    """One case on one model."""

    model: str
    number: int
    """The case's position, from 1."""
    input: Any
    expected: str | None
    run_id: str
    outcome: Outcome
    """A pending case has been stopped by the budget, and is in no metric."""
    predicted: str | None = None
    detail: str = ""
    """The error, or the judge's reason."""
    cost: Decimal = Decimal(0)
    lost_cost: Decimal = Decimal(0)
    """The part of `cost` booked for calls that broke off. It says nothing of the model's price."""
    seconds: float = 0.0
    delegated: bool | None = None
    """None unless an agent with sub-agents came to a decision."""
    judge_run_id: str | None = None
    judge_cost: Decimal = Decimal(0)


@dataclass(frozen=True)
class ModelReport:
    """Errors count against every metric. A metric is None while no case is scored."""

    model: str
    results: list[Result]
    """The scored cases."""
    pending: int
    """Cases that have not run, or that the budget stopped."""
    cost: Decimal
    """Without the judge's."""
    has_labels: bool

    @property
    def scored(self) -> int:
        return len(self.results)

    @cached_property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.outcome != "correct"]

    @property
    def correct(self) -> int:
        return self.scored - len(self.failures)

    @property
    def errors(self) -> int:
        return sum(result.outcome == "error" for result in self.failures)

    @property
    def accuracy(self) -> float | None:
        return self.correct / self.scored if self.results else None

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% confidence interval of the accuracy."""
        return metrics.wilson_interval(self.correct, self.scored) if self.results else None

    @cached_property
    def labels(self) -> list[LabelScore]:
        return metrics.label_scores(self._pairs)

    @property
    def macro_f1(self) -> float | None:
        return fmean(label.f1 for label in self.labels) if self.labels else None

    @cached_property
    def confusion(self) -> Confusion | None:
        return metrics.confusion(self._pairs)

    @property
    def direct_rate(self) -> float | None:
        """The share of scored cases that the orchestrator answered without delegating."""
        delegated = [result.delegated for result in self.results]
        return delegated.count(False) / self.scored if set(delegated) - {None} else None

    @property
    def cost_per_case(self) -> Decimal | None:
        total = sum((result.cost - result.lost_cost for result in self.results), Decimal(0))
        return round(total / self.scored, 9) if self.results else None

    @property
    def median_seconds(self) -> float | None:
        return median(result.seconds for result in self.results) if self.results else None

    @property
    def p95_seconds(self) -> float | None:
        seconds = [result.seconds for result in self.results]
        return metrics.percentile(seconds, 95) if seconds else None

    @cached_property
    def _pairs(self) -> metrics.Pairs:
        return [
            (result.expected or "", ERROR if result.predicted is None else result.predicted)
            for result in self.results
            if self.has_labels
        ]


_METRICS = (
    *("model", "accuracy", "interval", "correct", "scored", "errors", "pending", "macro_f1"),
    *("direct_rate", "cost", "cost_per_case", "median_seconds", "p95_seconds"),
    *("labels", "confusion", "failures"),
)
_COLUMNS = (
    *("model", "number", "input", "expected", "predicted", "outcome", "detail"),
    *("cost", "seconds", "run_id"),
)


@dataclass(frozen=True)
class EvalReport:
    id: str
    name: str
    """The agent's or workflow's."""
    scoring: str
    source: str
    """The name of the case file, if there was one."""
    cases: int
    updated_at: datetime
    margin: float
    notes: list[str]
    models: list[ModelReport]
    judge_cost: Decimal

    @property
    def is_complete(self) -> bool:
        return not any(model.pending for model in self.models)

    @property
    def cost(self) -> Decimal:
        """Of all the runs behind it, whenever they were paid for."""
        return sum((model.cost for model in self.models), self.judge_cost)

    @property
    def best(self) -> ModelReport | None:
        """The most accurate, and of equals the cheapest. None until every case is scored."""
        if not self.is_complete:
            return None
        return min(self.models, key=lambda model: (-model.correct, model.cost_per_case))

    @property
    def cheapest(self) -> ModelReport | None:
        """The cheapest whose accuracy is within `margin` of the best."""
        if (best := self.best) is None or not best.correct:
            return None
        least = max(best.correct - Fraction(str(self.margin)) * self.cases, Fraction(1))
        good = (model for model in self.models if model.correct >= least)
        return min(good, key=lambda model: (model.cost_per_case, -model.correct))

    def reaches(self, accuracy: float) -> bool:
        """Whether every case is scored, and every model is at least this accurate."""
        return self.is_complete and all((m.accuracy or 0) >= accuracy for m in self.models)

    def to_dict(self) -> dict[str, Any]:
        """As JSON data, with the metrics, and with the failures but not the other cases."""
        best, cheapest = self.best, self.cheapest
        data: dict[str, Any] = jsonable(
            {
                **vars(self),
                "is_complete": self.is_complete,
                "cost": self.cost,
                "best": best and best.model,
                "cheapest": cheapest and cheapest.model,
                "models": [{name: getattr(m, name) for name in _METRICS} for m in self.models],
            }
        )
        return data

    def to_csv(self) -> str:
        """A row for each scored case on each model."""
        text = io.StringIO()
        writer = csv.writer(text, quoting=csv.QUOTE_ALL)
        writer.writerow(_COLUMNS)
        for model in self.models:
            writer.writerows([_cell(getattr(r, name)) for name in _COLUMNS] for r in model.results)
        return text.getvalue()


_FORMULA_SIGNS = ("=", "+", "-", "@")


def _cell(value: Any) -> str:
    """An apostrophe keeps a spreadsheet from reading a formula.

    One set to another delimiter ignores our quotes, and begins a cell after each `;`, tab or
    line break.
    """
    if isinstance(value, Decimal):
        return f"{value:f}"
    safe, at_start = [], True
    for character in "" if value is None else as_text(value):
        if at_start and unicodedata.normalize("NFKC", character) in _FORMULA_SIGNS:
            safe.append("'")
        safe.append(character)
        is_filler = character in ' "' or character.isspace() or not character.isprintable()
        at_start = character in ";\t\r\n" or (at_start and is_filler)
    return "".join(safe)
