"""`tenuto worker`."""

from typing import Annotated

import typer

from tenuto.cli.options import App


def register(app: typer.Typer) -> None:
    app.command()(worker)


def worker(
    app: App = None,
    queue: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="A queue to serve. Repeat it for more.  [default: default]"
        ),
    ] = None,
    concurrency: Annotated[
        int, typer.Option(min=1, metavar="N", help="Runs at once, from each queue.")
    ] = 32,
    grace: Annotated[
        float,
        typer.Option(min=0, metavar="SECONDS", help="How long calls in flight get on SIGTERM."),
    ] = 300,
) -> None:
    """Serve queued runs until stopped."""
    from tenuto import discovery
    from tenuto.cli.worker import serve
    from tenuto.errors import ConfigError
    from tenuto.execution.queueing import DEFAULT_QUEUE
    from tenuto.workers.worker import Worker

    if not (modules := discovery.app_modules(app or ())):
        raise ConfigError("Name the module with your agents and workflows: --app MODULE.")
    if not (catalog := discovery.catalog(modules)):
        raise ConfigError(f"There is no agent or workflow in {', '.join(modules)}.")
    queues = queue or DEFAULT_QUEUE
    serve(Worker(catalog.values(), queues=queues, concurrency=concurrency, grace=grace))
