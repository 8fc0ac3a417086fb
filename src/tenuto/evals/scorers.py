"""The ways to score a run: by its output, by its route, or by a function's or a judge's verdict."""

import inspect
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import BaseModel, PydanticUserError

from tenuto.errors import ConfigError, InputError
from tenuto.evals.attempts import Attempts, obstacle_of
from tenuto.evals.cases import Example
from tenuto.evals.fingerprint import fingerprint
from tenuto.evals.labels import Labels, as_number, as_truth
from tenuto.evals.routes import Decider, Orchestrator, decider_in, orchestrator_in
from tenuto.execution.concurrency.blocking import call_either
from tenuto.execution.functions import name_of
from tenuto.execution.halts import safe_text
from tenuto.execution.runnable import prepare_all
from tenuto.runs.definition import Definition
from tenuto.runs.run import Run
from tenuto.values import as_text, jsonable
from tenuto.workflows.workflow import Workflow

_OFFERED = ("output", "expected", "input", "row", "run")
Schema = dict[str, Any]


@dataclass(frozen=True)
class Score:
    is_correct: bool
    predicted: str
    detail: str = ""


class Unscored(Exception):
    """The run ended, and has nothing that this scorer can read."""


class Scoring(ABC):
    """A scorer, fitted to one definition and its cases."""

    description: str
    labels: Labels | None = None
    """None where a verdict takes the place of labels."""
    stop_at: Decider | None = None
    """The decision at which runs end."""

    def __init__(self, definition: Definition[Any]) -> None:
        self.orchestrator = orchestrator_in(definition)

    def expected(self, example: Example) -> str | None:
        return None if example.expected is None else as_text(example.expected)

    async def prepare(self) -> None:  # noqa: B027
        """Raise `ConfigError` now for anything that would fail after money is spent."""

    def can_score(self, run: Run[Any]) -> bool:
        return run.status == "completed"

    @abstractmethod
    async def score(self, example: Example, run: Run[Any], attempts: Attempts) -> Score: ...


class Scorer(ABC):
    needs_expected: ClassVar[bool] = True

    @abstractmethod
    def fit(self, definition: Definition[Any], examples: Sequence[Example]) -> Scoring: ...


@dataclass(frozen=True)
class Match(Scorer):
    """The output, or one field of it such as "category" or "order.id", is the expected label."""

    field: str | None = None

    def fit(self, definition: Definition[Any], examples: Sequence[Example]) -> Scoring:
        return _Matching(definition, self.field, examples)


class _Matching(Scoring):
    labels: Labels

    def __init__(
        self, definition: Definition[Any], field: str | None, examples: Sequence[Example]
    ) -> None:
        super().__init__(definition)
        self._root = _output_schema(definition)
        self._path = field.split(".") if field else []
        schema = self._resolved(self._root)
        for name in self._path:
            schema = self._field(schema, name, definition.name)
        expects_objects = any(as_text(e.expected).lstrip().startswith("{") for e in examples)
        if (fields := schema.get("properties")) and not expects_objects:
            if len(fields) > 1:
                raise ConfigError(
                    f"The output of {definition.name!r} has the fields {', '.join(fields)}. "
                    "Name the one to score, with --field or Match(field)."
                )
            self._path += fields
            schema = self._field(schema, self._path[-1], definition.name)
        self._type = schema.get("type")
        choices = [True, False] if self._type == "boolean" else schema.get("enum", ())
        self.labels = Labels(map(self._as_label, choices))
        self.description = f"output field {'.'.join(self._path)}" if self._path else "output"

    def expected(self, example: Example) -> str:
        return self.labels.spell(self._as_label(example.expected))

    async def score(self, example: Example, run: Run[Any], attempts: Attempts) -> Score:
        value = jsonable(run.output)
        for name in self._path:
            if not isinstance(value, dict) or name not in value:
                raise Unscored(f"The output has no field {'.'.join(self._path)!r}.")
            value = value[name]
        expected = self.expected(example)
        # An output with no declared type shows only now whether it is a number or a truth.
        kind = self._type or _JSON_TYPES.get(type(value))
        if kind != "string" and _as_label(value, kind) == _as_label(example.expected, kind):
            return Score(True, expected)
        predicted = self.labels.spell(self._as_label(value))
        return Score(predicted == expected, predicted)

    def _as_label(self, value: Any) -> str:
        return _as_label(value, self._type)

    def _field(self, schema: Schema, name: str, owner: str) -> Schema:
        fields = schema.get("properties")
        if fields is None and schema.get("type") in (None, "object"):
            return {}
        if name not in (fields or ()):
            has = f"It has: {', '.join(fields)}." if fields else f"It is a {schema['type']}."
            raise ConfigError(f"The output of {owner!r} has no field {name!r}. {has}")
        return self._resolved(schema["properties"][name])

    def _resolved(self, schema: Schema) -> Schema:
        if "$ref" in schema:
            return self._resolved(self._root["$defs"][schema["$ref"].rpartition("/")[2]])
        options = [each for each in schema.get("anyOf", ()) if each.get("type") != "null"]
        if len(options) == 1:
            only = self._resolved(options[0])
            return {**only, "enum": [*only["enum"], None]} if "enum" in only else only
        is_decimal = [each.get("type") for each in options] == ["number", "string"]
        return {"type": "number"} if is_decimal else schema


_JSON_TYPES = {bool: "boolean", int: "number", float: "number", dict: "object", list: "array"}


def _as_label(value: Any, kind: str | None) -> str:
    if kind == "boolean" and (truth := as_truth(value)) is not None:
        return as_text(truth)
    if kind in ("integer", "number") and (number := as_number(value)):
        return number
    if kind in ("object", "array"):
        try:
            data = json.loads(value) if isinstance(value, str) else jsonable(value)
        except (ValueError, RecursionError):
            return as_text(value)
        return json.dumps(data, ensure_ascii=False, sort_keys=True)
    return as_text(value)


def _output_schema(definition: Any) -> Schema:
    """Empty where the type does not say."""
    while isinstance(definition, Workflow) and definition.steps:
        definition = list(definition.parts().values())[-1]
    try:
        schema: Schema = definition.output_codec.schema
    except PydanticUserError:
        return {}
    return schema


def check_labels(scoring: Scoring, examples: Sequence[Example], name: str) -> list[str]:
    """Warnings for expected labels that can never be given. If none can, raises."""
    expected = [scoring.expected(example) for example in examples]
    if not (scoring.labels and (choices := scoring.labels.choices)):
        return []
    stray = [
        (e, label) for e, label in zip(examples, expected, strict=True) if label not in choices
    ]
    if not stray:
        return []
    first, label = stray[0]
    problem = (
        f"{first.place} expects {label!r:.80}, and {name!r} can give only: "
        f"{', '.join(choices):.500}."
    )
    if len(stray) == len(examples):
        raise InputError(f"No case could be correct. {problem}")
    return [f"{len(stray):,} of {len(examples):,} cases cannot be correct. {problem}"]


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
            verdict = Verdict(passed=False, reason=safe_text(str(error)))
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
