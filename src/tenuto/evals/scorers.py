"""What every way of scoring a run has in common, and the one that compares outputs."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import PydanticUserError

from tenuto.errors import ConfigError, InputError
from tenuto.evals.attempts import Attempts
from tenuto.evals.examples import Example
from tenuto.evals.labels import Labels, as_number, as_truth
from tenuto.evals.routes import Decider, orchestrator_in
from tenuto.runs.definition import Definition
from tenuto.runs.run import Run
from tenuto.values import as_text, jsonable
from tenuto.workflows.sequence import StepSequence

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
    while isinstance(definition, StepSequence) and definition.steps:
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
