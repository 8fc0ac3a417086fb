"""`tenuto ui`."""

import getpass
import secrets
import sys
from contextlib import redirect_stdout
from typing import Annotated

from typer import Option, Typer

from tenuto.cli.options import App


def register(app: Typer) -> None:
    app.command()(ui)


def ui(
    port: Annotated[
        int, Option(metavar="N", min=0, max=65535, help="0 takes any free port.")
    ] = 8484,
    app: App = None,
    by: Annotated[
        str | None, Option(metavar="NAME", help="Who answers. Default: your login name.")
    ] = None,
    token: Annotated[
        bool, Option(help="Without a token, every user of this machine can read and answer.")
    ] = True,
) -> None:
    """Serve the dashboard: runs, inbox, spend and evals."""
    import asyncio

    from tenuto import discovery, runs
    from tenuto.checks import check_label
    from tenuto.cli.render.console import note
    from tenuto.web.dashboard import local

    user = check_label(getpass.getuser() if by is None else by, "--by")
    with redirect_stdout(sys.stderr):
        definitions = discovery.catalog(discovery.app_modules(app or ())).values()

    async def serve() -> None:
        await runs.list(limit=1)  # A database that cannot be opened is reported now.
        with local.listen(port) as listener:
            secret = secrets.token_urlsafe() if token else None
            access = local.LocalAccess(user, listener.getsockname()[1], secret)
            note("Open this address. Ctrl-C stops the dashboard.")
            print(access.address, flush=True)
            if not definitions:
                note("Without --app, answers are saved for a worker and no run goes on here.")
            await local.server(access, definitions).serve([listener])

    asyncio.run(serve())
