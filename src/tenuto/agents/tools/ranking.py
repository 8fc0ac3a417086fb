"""Ranking tools by the words that they share with a query, with BM25."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches
from math import log
from typing import Any

from tenuto.messages import ToolSpec

_HUMP = re.compile(r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W_\u3040-\u9fff]+")
_ENDINGS = re.compile(r"(?<=\w{3})(ing|ed|es|(?<![su])s)$")
_FILLER = frozenset(
    re.findall(r"\w+", "a an and by for from i in is it its me my of on or that the to tool with")
)

_NAME_WEIGHT, _DESCRIPTION_WEIGHT, _PARAMETER_WEIGHT = 4, 1, 0.5
_SATURATION, _LENGTH_PENALTY = 2, 0.5
"""BM25's k1 and b."""
_WORTH_RETURNING = 0.35
"""The share of the best score below which a match is taken for an accident."""
_SHORTEST_PREFIX = 4


def words_of(text: str) -> list[str]:
    """In lower case, with snake_case and camelCase taken apart, and without filler."""
    return [w for w in _WORD.findall(_HUMP.sub(" ", text).casefold()) if w not in _FILLER]


def _stems_of(text: str) -> list[str]:
    """Words in a form that their plurals and participles share."""
    stems = (_ENDINGS.sub("", word) for word in words_of(text))
    return [re.sub(r"(?<=\w{3})[eiy]$|(?<=(\w))\1$", "", stem) for stem in stems]


def _texts_in(schema: Any) -> Iterator[str]:
    """The names, descriptions and allowed values of a JSON Schema's fields, at any depth."""
    stack = [schema]
    while stack:
        match stack.pop():
            case dict() as part:
                for key in "properties", "enum":
                    if isinstance(named := part.get(key), dict | list):
                        yield from map(str, named)
                if isinstance(description := part.get("description"), str):
                    yield description
                stack += part.values()
            case list() as parts:
                stack += parts


def _weights_of(tool: ToolSpec) -> dict[str, float]:
    weights: dict[str, float] = {}
    for text, weight in (
        (tool.name, _NAME_WEIGHT),
        (tool.description, _DESCRIPTION_WEIGHT),
        (" ".join(_texts_in(tool.parameters)), _PARAMETER_WEIGHT),
    ):
        for stem, count in Counter(_stems_of(text)).items():
            weights[stem] = weights.get(stem, 0) + weight * (1 + log(count))
    return weights


class ToolIndex:
    """The words in some tools' names, descriptions and parameters."""

    def __init__(self, tools: Sequence[ToolSpec]) -> None:
        weights = {tool.name: _weights_of(tool) for tool in tools}
        average = sum(map(len, weights.values())) / (len(tools) or 1)
        self._count = len(tools)
        self._scores: dict[str, dict[str, float]] = {}
        for name, stems in weights.items():
            length = 1 - _LENGTH_PENALTY + _LENGTH_PENALTY * len(stems) / (average or 1)
            for stem, weight in stems.items():
                self._scores.setdefault(stem, {})[name] = weight / (weight + _SATURATION * length)

    def search(self, query: str) -> list[str]:
        """The names of the tools that match, the best first."""
        totals: dict[str, float] = {}
        for stem in dict.fromkeys(self._known(_stems_of(query))):
            scores = self._scores[stem]
            rarity = log(1 + (self._count - len(scores) + 0.5) / (len(scores) + 0.5))
            for name, score in scores.items():
                totals[name] = totals.get(name, 0) + rarity * score
        least = max(totals.values(), default=0) * _WORTH_RETURNING
        return sorted((n for n in totals if totals[n] >= least), key=lambda n: (-totals[n], n))

    def _known(self, stems: Iterable[str]) -> Iterator[str]:
        """A word that no tool has stands for those that it begins, or for a near spelling."""
        for stem in stems:
            if stem in self._scores:
                yield stem
            elif len(stem) >= _SHORTEST_PREFIX:
                longer = [each for each in self._scores if each.startswith(stem)]
                yield from longer or get_close_matches(stem, self._scores, 1, 0.82)
