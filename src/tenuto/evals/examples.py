"""Cases from a file or from Python, as checked inputs for one definition."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tenuto.errors import InputError
from tenuto.evals.cases import read_cases
from tenuto.nodes import Blob
from tenuto.runs.definition import Definition
from tenuto.values import Saved
from tenuto.workflows.sequence import StepSequence

Cases = str | Path | Iterable[tuple[Any, Any] | Mapping[str, Any]]

MAX_CASES = 100_000
EXPECTED = "expected"


@dataclass(frozen=True)
class Example:
    place: str
    """How a message names it."""
    input: Any
    """As JSON data."""
    expected: Any
    row: Mapping[str, Any]
    saved: Saved
    """The input as its run gets it."""


def examples_of(
    cases: Cases,
    definition: Definition[Any],
    input: str | Sequence[str],
    expected: str | None,
    *,
    needs_expected: bool,
) -> list[Example]:
    """Every case is checked here, before the first is paid for."""
    inputs = [input] if isinstance(input, str) else list(input)
    if not inputs:
        raise InputError("Name at least one input column.")
    needed = [*inputs, expected or EXPECTED] if expected or needs_expected else inputs
    rows = _rows(cases, needed)
    if not 0 < len(rows) <= MAX_CASES:
        raise InputError(f"An eval takes 1 to {MAX_CASES:,} cases, not {len(rows):,}.")
    examples = []
    for place, row, is_pair in rows:
        try:
            given = row["input"] if is_pair else _input(definition, row, inputs)
            wanted = row.get(EXPECTED if is_pair else expected or EXPECTED)
            if needs_expected and _is_blank(wanted):
                raise InputError("It has no expected value.")
            saved = Blob.of(definition.accept(given), "The input").saved
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        examples.append(
            Example(place, saved.data, None if _is_blank(wanted) else wanted, row, saved)
        )
    return examples


def _rows(cases: Cases, needed: list[str]) -> list[tuple[str, Mapping[str, Any], bool]]:
    if isinstance(cases, str | Path):
        return [
            (f"Line {case.line} of {cases}", {**case.values, **{n: case[n] for n in needed}}, False)
            for case in read_cases(cases, needed)
        ]
    rows: list[tuple[str, Mapping[str, Any], bool]] = []
    for number, case in enumerate(cases, 1):
        if isinstance(case, tuple | list) and len(case) == 2:
            rows.append((f"Case {number}", {"input": case[0], EXPECTED: case[1]}, True))
        elif isinstance(case, Mapping) and all(name in case for name in needed):
            rows.append((f"Case {number}", case, False))
        else:
            raise InputError(
                f"Case {number} must be a pair (input, expected), or a dict with the keys "
                f"{', '.join(needed)}."
            )
    return rows


def _input(definition: Definition[Any], row: Mapping[str, Any], columns: list[str]) -> Any:
    """One column is the input itself, unless the definition takes named fields."""
    values = {column: row[column] for column in columns}
    if all(map(_is_blank, values.values())):
        raise InputError("It has no input.")
    only = row[columns[0]]
    if len(columns) == 1 and (isinstance(only, Mapping) or not _takes_fields(definition)):
        return only
    return values


def _takes_fields(definition: Definition[Any]) -> bool:
    if definition.input_codec:
        return "properties" in definition.input_codec.schema
    return isinstance(definition, StepSequence) and bool(definition.needed)


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())
