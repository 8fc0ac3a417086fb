"""`tenuto graph`: a diagram of a definition."""

import typer

from tenuto.cli.options import Target


def register(app: typer.Typer) -> None:
    app.command()(graph)


def graph(target: Target) -> None:
    """Print a Mermaid diagram of an agent or workflow."""
    from tenuto.cli.render.text import plain
    from tenuto.cli.runner import find_definition
    from tenuto.inspection import mermaid

    print(plain(mermaid(find_definition(target))))
