"""A run's tree with its totals, the rows of it that one page shows, and their timeline bars."""

from __future__ import annotations

import time
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter, itemgetter
from typing import Any

from tenuto.journal.runs import RunRecord
from tenuto.nodes import Kind, kinds, paths

_LONGEST_PAUSE = 0.08
"""The longest that a pause is drawn, as a share of the time that the run worked."""
_THINNEST_BAR = 0.8
_ROWS_OPEN_AT_FIRST = 60
_SIBLINGS_PER_PAGE = 50


@dataclass(slots=True, eq=False)
class Entry:
    """A node's latest attempt. Its figures include earlier attempts, and every node below it."""

    path: str
    attempt: int
    position: int
    kind: Kind
    name: str
    """The node's name, or for a model call, the model's."""
    status: str
    started_at: float
    ended_at: float
    output: str | None
    """The hash of the node's output."""
    cost: int
    calls: int
    input_tokens: int
    output_tokens: int
    cached_tokens: int
    children: list[Entry]

    @property
    def title(self) -> str:
        label = paths.label_of(self.path)
        if label and self.kind in (kinds.MODEL, kinds.TURN):
            return f"{label.capitalize()} {paths.key_of(self.path)}"
        if self.kind in (kinds.MODEL, kinds.CHARGE, kinds.WAIT):
            return (label or paths.segment_of(self.path)).capitalize()
        if self.kind == kinds.COMPACTION:
            return "Compaction"
        if self.kind == kinds.HANDOFF:
            return f"Handoff to {self.name}"
        return self.name.removeprefix("is.")

    @property
    def place(self) -> str:
        """What tells the node from siblings of the same name, such as "draft 2"."""
        label = paths.label_of(self.path)
        if not label or self.kind in (*kinds.INTERNAL, kinds.TOOL_CALL):
            return ""
        return f"{'round' if label == self.name else label} {paths.key_of(self.path)}"

    def add_totals(self, other: Entry) -> None:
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
    """One line of the tree on a run's page."""

    entry: Entry
    depth: int
    is_open: bool = False
    skipped: int = 0
    """On a link to another page of siblings, how many lie that way. Negative for earlier ones."""


class Outline:
    """A run's nodes as a tree of `Entry`, built from one database row for each attempt."""

    def __init__(self, record: RunRecord, lines: Sequence[Any]) -> None:
        self.entries: dict[str, Entry] = {}
        now = record.ended_at or time.time()
        for line in sorted(lines, key=itemgetter(0, 1)):  # A parent sorts before its children.
            entry = Entry(*line, [])  # type: ignore[call-arg]
            if not entry.ended_at:
                is_going = entry.status in ("running", "waiting")
                entry.ended_at = max(now, entry.started_at) if is_going else entry.started_at
                if record.is_finished and entry.status != "completed":
                    entry.status = "stopped"
            if earlier := self.entries.get(entry.path):
                entry.add_totals(earlier)
            self.entries[entry.path] = entry
        if "" not in self.entries:
            self.entries = {"": _not_begun(record), **self.entries}
        self.root = self.entries[""]
        self.root.status = record.status
        for entry in reversed(self.entries.values()):
            if len(entry.children) > 1:
                entry.children.sort(key=attrgetter("position", "started_at"))
            if entry is not self.root:
                parent = self.nearest(paths.parent_of(entry.path))
                parent.children.append(entry)
                parent.add_totals(entry)

    def nearest(self, path: str) -> Entry:
        """The node at this path, or else the closest above it."""
        while path not in self.entries:
            path = paths.parent_of(path)
        return self.entries[path]

    def rows(self, selected: Entry) -> list[Row]:
        """The rows to show: as much of the tree's top as fits, and the way to the selected node."""
        return list(self._rows(self.root, 0, self._open_at_first(), selected))

    def _open_at_first(self) -> set[Entry]:
        opened, room, queue = set(), _ROWS_OPEN_AT_FIRST, deque([self.root])
        while queue:
            entry = queue.popleft()
            if entry is self.root or len(entry.children) <= room:
                opened.add(entry)
                room -= len(entry.children)
                queue += entry.children[:_SIBLINGS_PER_PAGE]
        return opened

    def _rows(self, entry: Entry, depth: int, opened: set[Entry], selected: Entry) -> Iterator[Row]:
        is_on_the_way = paths.is_under(selected.path, entry.path)
        is_open = is_on_the_way or entry in opened
        yield Row(entry, depth, is_open)
        children = entry.children if is_open else []
        on_the_way = (
            n for n, child in enumerate(children) if paths.is_under(selected.path, child.path)
        )
        start = next(on_the_way, 0) // _SIBLINGS_PER_PAGE * _SIBLINGS_PER_PAGE
        end = start + _SIBLINGS_PER_PAGE
        if start:
            yield Row(children[start - 1], depth + 1, skipped=-start)
        for child in children[start:end]:
            yield from self._rows(child, depth + 1, opened, selected)
        if end < len(children):
            yield Row(children[end], depth + 1, skipped=len(children) - end)
            if end + _SIBLINGS_PER_PAGE < len(children):
                yield Row(children[-1], depth + 1)


def _not_begun(run: RunRecord) -> Entry:
    began = run.created_at
    return Entry("", 1, 0, run.kind, run.name, run.status, began, began, None, 0, 0, 0, 0, 0, [])


class Timeline:
    """Places a run's nodes on one axis, on which a week's wait does not crush a minute's work."""

    def __init__(self, outline: Outline) -> None:
        root = outline.root
        work = sorted(filter(None, map(_work_of, outline.entries.values())))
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

    def bar(self, entry: Entry) -> tuple[float, float]:
        """The offset and length of a node's bar, in percent."""
        start = min(self._percent(entry.started_at), 100 - _THINNEST_BAR)
        return round(start, 2), round(max(self._percent(entry.ended_at) - start, _THINNEST_BAR), 2)

    def _percent(self, moment: float) -> float:
        after = bisect_right(self._times, moment)
        if after == len(self._times):
            return 100
        (t0, t1), (p0, p1) = self._times[after - 1 : after + 1], self._places[after - 1 : after + 1]
        return 100 * (p0 + (p1 - p0) * (moment - t0) / (t1 - t0)) / self._places[-1]


def _work_of(entry: Entry) -> tuple[float, float] | None:
    """When a node itself was working. None for a wait, or a node whose children did the work."""
    if entry.kind == kinds.WAIT:
        return None
    # The tools that a model call asks for hang under it, but begin once it has ended.
    if entry.kind == kinds.MODEL and entry.children:
        return entry.started_at, min(child.started_at for child in entry.children)
    return None if entry.children else (entry.started_at, entry.ended_at)
