"""Assembles the commands, and turns expected errors into one line."""

import pkgutil
import sys
from importlib import import_module
from typing import Annotated

import typer

import tenuto
from tenuto.cli import commands
from tenuto.cli.text import plain
from tenuto.errors import TenutoError


def build() -> typer.Typer:
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )
    app.callback()(_options)
    for module in pkgutil.iter_modules(commands.__path__):
        import_module(f"{commands.__name__}.{module.name}").register(app)
    return app


def main() -> None:
    try:
        build()(prog_name="tenuto")
    except TenutoError as error:
        sys.exit(f"Error: {plain(str(error))}")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tenuto {tenuto.__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True),
    ] = False,
) -> None:
    """Multi-agent LLM systems under a hard budget, saved call by call."""
