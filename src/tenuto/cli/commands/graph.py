"""`tenuto graph`: a diagram of a definition."""

import typer

from tenuto.cli.options import Target


def register(app: typer.Typer) -> None:
    app.command()(graph)


def graph(target: Target) -> None:
    """Print a Mermaid diagram of an agent or workflow."""
    from tenuto.cli.lookup import find_definition
    from tenuto.cli.text import plain
    from tenuto.inspection import mermaid

    print(plain(mermaid(find_definition(target))))
