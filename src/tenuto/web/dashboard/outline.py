"""A run's tree with its totals, the rows of it that one page shows, and their timeline bars."""

from __future__ import annotations

import time
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter, itemgetter
from typing import Any

from tenuto.journal.runs.records import RunRecord
from tenuto.nodes import Kind, kinds, paths

_LONGEST_PAUSE = 0.08
"""As a share of the time that the run worked."""
_THINNEST_BAR = 0.8
_ROWS_OPEN_AT_FIRST = 60
_SIBLINGS_PER_PAGE = 50


@dataclass(slots=True, eq=False)
class Branch:
    """A node's latest attempt. Its figures include earlier attempts, and everything below."""

    path: str
    attempt: int
    position: int
    kind: Kind
    name: str
    """For a model call, the model's."""
    status: str
    started_at: float
    ended_at: float
    output: str | None
    cost: int
    calls: int
    input_tokens: int
    output_tokens: int
    cached_tokens: int
    children: list[Branch]

    @property
    def title(self) -> str:
        label = paths.label_of(self.path)
        if label and self.kind in (kinds.MODEL, kinds.TURN):
            return f"{label.capitalize()} {paths.key_of(self.path)}"
        if self.kind in (kinds.MODEL, kinds.WAIT):
            return (label or paths.segment_of(self.path)).capitalize()
        return self.name.removeprefix("is.")

    @property
    def place(self) -> str:
        """What tells it from siblings of the same name, such as "draft 2"."""
        label = paths.label_of(self.path)
        if not label or self.kind in (*kinds.INTERNAL, kinds.TOOL_CALL):
            return ""
        return f"{'round' if label == self.name else label} {paths.key_of(self.path)}"

    def absorb(self, other: Branch) -> None:
        self.cost += other.cost
        self.calls += other.calls
        self.input_tokens += other.input_tokens
        self.output_tokens += other.output_tokens
        self.cached_tokens += other.cached_tokens
        if other.started_at < self.started_at:
            self.started_at = other.started_at
        if other.ended_at > self.ended_at:
            self.ended_at = other.ended_at


@dataclass(frozen=True)
class Row:
    branch: Branch
    depth: int
    is_open: bool = False
    stands_for: int = 0
    """If it links to another page of siblings, how many lie that way. Earlier ones are negative."""


class Outline:
    def __init__(self, record: RunRecord, lines: Sequence[Any]) -> None:
        self.branches: dict[str, Branch] = {}
        now = record.ended_at or time.time()
        for line in sorted(lines, key=itemgetter(0, 1)):  # A parent sorts before its children.
            branch = Branch(*line, [])  # type: ignore[call-arg]
            if not branch.ended_at:
                is_going = branch.status in ("running", "waiting")
                branch.ended_at = max(now, branch.started_at) if is_going else branch.started_at
                if record.is_finished and branch.status != "completed":
                    branch.status = "stopped"
            if earlier := self.branches.get(branch.path):
                branch.absorb(earlier)
            self.branches[branch.path] = branch
        if "" not in self.branches:
            self.branches = {"": _not_begun(record), **self.branches}
        self.root = self.branches[""]
        self.root.status = record.status
        for branch in reversed(self.branches.values()):
            if len(branch.children) > 1:
                branch.children.sort(key=attrgetter("position", "started_at"))
            if branch is not self.root:
                parent = self.nearest(paths.parent_of(branch.path))
                parent.children.append(branch)
                parent.absorb(branch)

    def nearest(self, path: str) -> Branch:
        """The node at this path, or else the closest above it."""
        while path not in self.branches:
            path = paths.parent_of(path)
        return self.branches[path]

    def rows(self, selected: Branch) -> list[Row]:
        """As much of the top as fits, and the way down to the selected node."""
        return list(self._rows(self.root, 0, self._open_at_first(), selected))

    def _open_at_first(self) -> set[Branch]:
        opened, room, line = set(), _ROWS_OPEN_AT_FIRST, deque([self.root])
        while line:
            branch = line.popleft()
            if branch is self.root or len(branch.children) <= room:
                opened.add(branch)
                room -= len(branch.children)
                line += branch.children[:_SIBLINGS_PER_PAGE]
        return opened

    def _rows(
        self, branch: Branch, depth: int, opened: set[Branch], selected: Branch
    ) -> Iterator[Row]:
        is_on_the_way = paths.is_under(selected.path, branch.path)
        is_open = is_on_the_way or branch in opened
        yield Row(branch, depth, is_open)
        children = branch.children if is_open else []
        on_the_way = (
            n for n, child in enumerate(children) if paths.is_under(selected.path, child.path)
        )
        start = next(on_the_way, 0) // _SIBLINGS_PER_PAGE * _SIBLINGS_PER_PAGE
        end = start + _SIBLINGS_PER_PAGE
        if start:
            yield Row(children[start - 1], depth + 1, stands_for=-start)
        for child in children[start:end]:
            yield from self._rows(child, depth + 1, opened, selected)
        if end < len(children):
            yield Row(children[end], depth + 1, stands_for=len(children) - end)
            if end + _SIBLINGS_PER_PAGE < len(children):
                yield Row(children[-1], depth + 1)


def _not_begun(run: RunRecord) -> Branch:
    began = run.created_at
    return Branch("", 1, 0, run.kind, run.name, run.status, began, began, None, 0, 0, 0, 0, 0, [])


class Timeline:
    def __init__(self, outline: Outline) -> None:
        root = outline.root
        work = sorted(
            span for branch in outline.branches.values() if (span := _work_of(branch)) is not None
        )
        busy = [(root.started_at, root.started_at)]
        for start, end in [*work, (root.ended_at, root.ended_at)]:
            if start > busy[-1][1]:
                busy.append((start, end))
            elif end > busy[-1][1]:
                busy[-1] = busy[-1][0], end
        longest = max(sum(end - start for start, end in busy) * _LONGEST_PAUSE, 0.05)
        self._times, self._places = [root.started_at], [0.0]
        for start, end in busy:
            place = self._places[-1] + min(start - self._times[-1], longest)
            self._times += start, end
            self._places += place, place + end - start

    def bar(self, branch: Branch) -> tuple[float, float]:
        """Its offset and length, in percent."""
        start = min(self._percent(branch.started_at), 100 - _THINNEST_BAR)
        return round(start, 2), round(max(self._percent(branch.ended_at) - start, _THINNEST_BAR), 2)

    def _percent(self, moment: float) -> float:
        after = bisect_right(self._times, moment)
        if after == len(self._times):
            return 100
        (t0, t1), (p0, p1) = self._times[after - 1 : after + 1], self._places[after - 1 : after + 1]
        return 100 * (p0 + (p1 - p0) * (moment - t0) / (t1 - t0)) / self._places[-1]


def _work_of(branch: Branch) -> tuple[float, float] | None:
    if branch.kind == kinds.WAIT:
        return None
    # The tools that a model call asks for hang under it, but begin once it has ended.
    if branch.kind == kinds.MODEL and branch.children:
        return branch.started_at, min(child.started_at for child in branch.children)
    return None if branch.children else (branch.started_at, branch.ended_at)
