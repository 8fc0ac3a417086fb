"""Scores a run by the verdict of a function or of another agent."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from tenuto.errors import ConfigError
from tenuto.evals.attempts import Attempts, obstacle_of
from tenuto.evals.examples import Example
from tenuto.evals.fingerprint import fingerprint
from tenuto.evals.scorers import Score, Scorer, Scoring, Unscored
from tenuto.execution import failures
from tenuto.execution.concurrency.blocking import call_either
from tenuto.execution.runnable import prepare_all
from tenuto.execution.signatures import name_of
from tenuto.runs.definition import Definition
from tenuto.runs.run import Run
from tenuto.values import as_text, jsonable

_OFFERED = ("output", "expected", "input", "row", "run")


class Verdict(BaseModel):
    """Whether an answer is acceptable."""

    reason: str = ""
    passed: bool


@dataclass(frozen=True)
class Check(Scorer):
    """A function says whether a run is right, with a bool, a `Verdict` or a failed `assert`.

    It names the parameters that it wants: `output`, `expected`, `input`, `row` and `run`.
    """

    function: Callable[..., Any]
    needs_expected = False

    def fit(self, definition: Definition[Any], examples: Sequence[Example]) -> Scoring:
        return _Checking(definition, self.function, examples)


@dataclass(frozen=True)
class Judge(Scorer):
    """An agent or workflow, on its own model, is given `input`, `output` and any `expected`.

    Its output is a bool, a `Verdict`, or another type with a `passed` field.
    """

    judge: Definition[Any]
    needs_expected = False

    def fit(self, definition: Definition[Any], examples: Sequence[Example]) -> Scoring:
        return _Judging(definition, self.judge)


class _Checking(Scoring):
    def __init__(
        self, definition: Definition[Any], function: Callable[..., Any], examples: Sequence[Example]
    ) -> None:
        super().__init__(definition)
        if not callable(function):
            raise ConfigError(f"A check is a function, not {function!r:.80}.")
        name, parameters = name_of(function), inspect.signature(function).parameters
        required = [each.name for each in parameters.values() if each.default is each.empty]
        if unknown := [each for each in required if each not in _OFFERED]:
            raise ConfigError(
                f"The check {name!r} takes {unknown[0]!r}. It may take: {', '.join(_OFFERED)}."
            )
        if "expected" in required and all(example.expected is None for example in examples):
            raise ConfigError(
                f"The check {name!r} takes 'expected', and no case has that. Name its column."
            )
        self._function = function
        self._wanted = [each for each in parameters if each in _OFFERED]
        self.description = f"check {name}"

    async def score(self, example: Example, run: Run[Any], attempts: Attempts) -> Score:
        offered = {**vars(example), "output": run.output, "run": run}
        try:
            verdict = await call_either(self._function, **{n: offered[n] for n in self._wanted})
        except AssertionError as error:
            verdict = Verdict(passed=False, reason=failures.safe(str(error)))
        except Exception as error:
            raise Unscored(f"The check raised {type(error).__name__}: {error}") from error
        return _score(verdict, run, "check")


class _Judging(Scoring):
    def __init__(self, definition: Definition[Any], judge: Definition[Any]) -> None:
        super().__init__(definition)
        if not isinstance(judge, Definition):
            raise ConfigError(f"A judge is an agent or a workflow, not {judge!r:.80}.")
        schema = judge.output_codec.schema
        if schema.get("type") not in (None, "boolean") and "passed" not in schema.get(
            "properties", ()
        ):
            raise ConfigError(
                f"The judge {judge.name!r} needs output=Verdict, output=bool, or another type "
                "with a `passed` field."
            )
        self._judge = judge
        self._version = fingerprint(judge)
        self.description = f"judge {judge.name}"

    async def prepare(self) -> None:
        await prepare_all(self._judge, None)

    async def score(self, example: Example, run: Run[Any], attempts: Attempts) -> Score:
        expected = {} if example.expected is None else {"expected": example.expected}
        question = jsonable({"input": example.input, **expected, "output": run.output})
        ruling = await attempts.run(self._judge, question, (self._version, run.id, question))
        if ruling.status != "completed":
            raise Unscored(f"The judge gave no verdict. {obstacle_of(ruling)}")
        return _score(ruling.output, run, "judge")


def _score(verdict: Any, run: Run[Any], who: str) -> Score:
    data = jsonable(verdict)
    fields = data if isinstance(data, dict) else {"passed": data}
    if not isinstance(fields.get("passed"), bool):
        raise Unscored(f"The {who} gave {verdict!r:.80}, which is neither a bool nor a Verdict.")
    return Score(fields["passed"], as_text(run.output), as_text(fields.get("reason") or ""))
