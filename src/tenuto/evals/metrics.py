"""Classification metrics, as pure arithmetic over pairs of expected and predicted labels."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, sqrt
from statistics import NormalDist

Pairs = Sequence[tuple[str, str]]

MAX_MATRIX_LABELS = 100
OTHER = "(other)"
_MOST_UNEXPECTED = 10
_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class LabelScore:
    """How well one label was predicted."""

    label: str
    precision: float
    """The share of the cases that got this label that expected it."""
    recall: float
    """The share of the cases that expect this label that got it."""
    f1: float
    """The harmonic mean of precision and recall."""
    support: int
    """How many cases expect this label."""


@dataclass(frozen=True)
class Confusion:
    """A confusion matrix."""

    expected: list[str]
    """The labels of the rows."""
    predicted: list[str]
    """The columns: the rows' labels in the same order, then any that no case expects."""
    counts: list[list[int]]
    """By row and column, how many cases expected the one label and got the other."""


def wilson_interval(correct: int, total: int) -> tuple[float, float]:
    """The 95% interval. Unlike the normal approximation, it holds for few cases and near 0 or 1."""
    centre = correct + _Z**2 / 2
    spread = _Z * sqrt(correct * (total - correct) / total + _Z**2 / 4)
    low, high = ((centre + sign * spread) / (total + _Z**2) for sign in (-1, 1))
    return 0.0 if correct == 0 else low, 1.0 if correct == total else high


def label_scores(pairs: Pairs) -> list[LabelScore]:
    """Precision, recall and F1 for each label that a case expects."""
    support = Counter(expected for expected, _ in pairs)
    given = Counter(predicted for _, predicted in pairs)
    hits = Counter(expected for expected, predicted in pairs if expected == predicted)
    return [
        LabelScore(
            label,
            precision=hits[label] / given[label] if given[label] else 0.0,
            recall=hits[label] / count,
            f1=2 * hits[label] / (count + given[label]),
            support=count,
        )
        for label, count in sorted(support.items())
    ]


def confusion(pairs: Pairs) -> Confusion | None:
    """The matrix, or None for too many labels. The rarest unexpected answers share a column."""
    expected = {label for label, _ in pairs}
    if not 0 < len(expected) <= MAX_MATRIX_LABELS:
        return None
    unexpected = Counter(label for _, label in pairs if label not in expected)
    rare = {label for label, _ in unexpected.most_common()[_MOST_UNEXPECTED:]}
    cells = Counter((wanted, OTHER if got in rare else got) for wanted, got in pairs)
    rows = sorted(expected)
    columns = rows + sorted({got for _, got in cells} - expected)
    return Confusion(rows, columns, [[cells[row, column] for column in columns] for row in rows])


def percentile(values: Sequence[float], percent: int) -> float:
    """A percentile by nearest rank, so that it is always a value that occurred."""
    return sorted(values)[ceil(len(values) * percent / 100) - 1]
