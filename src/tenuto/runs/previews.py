"""Turns a sub-agent's text into preliminary results of the tool call that it is behind."""

from collections.abc import Iterator
from itertools import pairwise

from tenuto.events import Event, Retracted, TextDelta, ToolCalled, ToolReturned
from tenuto.nodes import paths


class Previews:
    """Works on the reading side, because storing each text-so-far would take quadratic space."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._texts: dict[str, dict[str, str]] = {}

    def expand(self, event: Event) -> Iterator[Event]:
        yield event
        if isinstance(event, ToolCalled):
            self._names[event.path] = event.name
        elif isinstance(event, ToolReturned):
            self._texts.pop(event.path, None)
        elif isinstance(event, TextDelta | Retracted):
            for path, child in _calls_above(event.path):
                texts = self._texts.setdefault(path, {})
                if isinstance(event, TextDelta):
                    texts[event.path] = texts.get(event.path, "") + event.text
                elif texts.pop(event.path, None) is None:
                    continue
                name, text = self._names.get(path, child), "\n\n".join(texts.values())
                yield ToolReturned(path=path, name=name, content=text, preliminary=True)


def _calls_above(path: str) -> Iterator[tuple[str, str]]:
    """The path of each tool call that `path` is inside, with the name of what it called."""
    for above, below in pairwise(paths.lineage(path)):
        if paths.label_of(above) == paths.TOOL:
            yield above, paths.name_of(below)
