"""`tenuto check`: design faults that cost money."""

import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from tenuto.cli.options import App, AsJson, ModelName


def register(app: typer.Typer) -> None:
    app.command()(check)


def check(
    targets: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MODULE[:NAME]]...", help="What to check. Default: the app."),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="CODE", help="Leave out findings of this kind. May be repeated."),
    ] = None,
    app: App = None,
    model: ModelName = None,
    as_json: AsJson = False,
) -> None:
    """Report design faults in agents. Exits with 1 if there are any."""
    from tenuto import discovery, inspection
    from tenuto.cli.render.console import note, print_json
    from tenuto.cli.render.text import counted, plain
    from tenuto.errors import ConfigError

    names = [*(targets or ()), *(discovery.app_modules(app or ()) if app or not targets else ())]
    with redirect_stdout(sys.stderr):
        definitions = [discovery.find(name) for name in names if ":" in name]
        for module in (name for name in names if ":" not in name):
            definitions += discovery.catalog([module]).values()
    if not definitions:
        where = f"{', '.join(names)} has no agent or workflow" if names else "Nothing to check"
        raise ConfigError(f"{where}. Name a module that has some, as in `tenuto check app`.")
    found = inspection.check(*definitions, model=model)
    findings = [finding for finding in found if finding.code not in (ignore or ())]
    if as_json:
        print_json(findings)
    else:
        for finding in findings:
            print(plain(str(finding)))
        note(f"{counted(len(findings), 'finding')}.")
    raise typer.Exit(1 if findings else 0)
