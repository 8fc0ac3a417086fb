"""`tenuto demo`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from tenuto.cli.options import usd_option


def register(app: Typer) -> None:
    app.command()(demo)


def demo(
    ticket: Annotated[
        str | None, Argument(metavar="[TICKET]", help="Your own, in place of the sample.")
    ] = None,
    tickets: Annotated[
        Path | None,
        Option(metavar="FILE", help="Answer each ticket in a CSV or JSON Lines file."),
    ] = None,
    column: Annotated[str, Option(metavar="NAME", help="The column that holds them.")] = "text",
    limit: Annotated[int | None, Option(metavar="N", min=1, help="Only the first N.")] = None,
    model: Annotated[
        str | None,
        Option(
            metavar="NAME", help="Such as anthropic:claude-haiku-4-5. Default: a tiny local one."
        ),
    ] = None,
    budget: Annotated[
        str, usd_option("--budget", "The most that all the tickets may cost together.")
    ] = "1.00",
) -> None:
    """Watch a support pipeline run. Needs no API key."""
    from tenuto.cli.demo import answer_file, answer_one
    from tenuto.demo import SAMPLE_TICKET, TINY_MODEL
    from tenuto.errors import InputError

    if tickets is None and limit is not None:
        raise InputError("--limit counts the tickets of a file. Name one with --tickets.")
    if tickets is not None and ticket is not None:
        raise InputError("Give a ticket or --tickets, not both.")
    if tickets is None:
        answer_one(SAMPLE_TICKET if ticket is None else ticket, model or TINY_MODEL, budget)
    else:
        answer_file(tickets, column, limit, model or TINY_MODEL, budget)
