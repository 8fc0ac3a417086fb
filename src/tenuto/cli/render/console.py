"""Results go to standard output, and everything else to standard error."""

import re
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from tenuto.cli.render.text import plain, plain_json
from tenuto.values import jsonable

_UNWRAPPED = 10_000
STATUS_STYLES = {
    "completed": "green",
    "running": "cyan",
    "queued": "cyan",
    "waiting": "yellow",
    "suspended": "yellow",
    "failed": "red",
    "lost": "red",
    "cancelled": "dim",
    "withdrawn": "dim",
}


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Rich would exit, which on the event loop's thread ends only that thread."""
        raise BrokenPipeError


def console(*, stderr: bool = False) -> Console:
    """It reads no markup. Into a pipe it neither colours nor wraps."""
    file = sys.stderr if stderr else sys.stdout
    return _Console(
        file=file,
        force_terminal=file.isatty(),
        width=None if file.isatty() else _UNWRAPPED,
        markup=False,
        emoji=False,
        highlight=False,
    )


def styled(text: str, style: str = "") -> Text:
    """Any text, made safe."""
    return Text(plain(text), style)


def note(text: str, style: str = "dim") -> None:
    """A line for the person, kept out of the result."""
    console(stderr=True).print(styled(text, style), soft_wrap=True)


def show(*renderables: RenderableType) -> None:
    out = console()
    for renderable in renderables:
        if out.is_terminal:
            out.print(renderable)
        elif isinstance(renderable, Text):
            print(renderable.plain)
        else:
            with out.capture() as captured:
                out.print(renderable)
            print(re.sub(r" +$", "", captured.get(), flags=re.MULTILINE), end="")
    sys.stdout.flush()


def print_json(value: Any) -> None:
    """Dollars come out as strings, and times in ISO 8601."""
    print(plain_json(jsonable(value), indent=2))


def table(
    headers: Sequence[str],
    rows: Iterable[Sequence[RenderableType]],
    *,
    right: Collection[str] = (),
    whole: Collection[str] = (),
) -> Table:
    """A cell that is a `str` is made safe. `right` names columns of figures, `whole` of ids."""
    grid = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        grid.add_column(
            header,
            justify="right" if header in right else "left",
            overflow="fold",
            no_wrap=header in right or header in whole,
        )
    for row in rows:
        grid.add_row(*(styled(cell) if isinstance(cell, str) else cell for cell in row))
    return grid
