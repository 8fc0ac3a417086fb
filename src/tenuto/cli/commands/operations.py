"""The commands for operations: `ui`, `worker`, `schedules`, `migrate`, `prune` and `delete`."""

import getpass
import secrets
import sys
from contextlib import redirect_stdout
from datetime import UTC, datetime, timedelta
from typing import Annotated

from typer import Argument, Option, Typer, confirm

from tenuto.cli.options import App, AsJson, Meta
from tenuto.cli.render.text import counted, database_address, escape_text
from tenuto.errors import ConfigError, RunNotFound


def register(app: Typer) -> None:
    for command in ui, worker, schedules, migrate, prune, delete:
        app.command()(command)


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


def worker(
    app: App = None,
    queue: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A queue to serve. Repeat it for more.  [default: default]"),
    ] = None,
    concurrency: Annotated[
        int, Option(min=1, metavar="N", help="Runs at once, from each queue.")
    ] = 32,
    grace: Annotated[
        float,
        Option(min=0, metavar="SECONDS", help="How long calls in flight get on SIGTERM."),
    ] = 300,
) -> None:
    """Serve queued runs and fire schedules, until stopped."""
    from tenuto import discovery
    from tenuto.cli.worker import serve
    from tenuto.execution.queueing import DEFAULT_QUEUE
    from tenuto.workers.worker import Worker

    if not (modules := discovery.app_modules(app or ())):
        raise ConfigError("Name the module with your agents and workflows: --app MODULE.")
    if not (catalog := discovery.catalog(modules)):
        raise ConfigError(f"There is no agent or workflow in {', '.join(modules)}.")
    queues = queue or DEFAULT_QUEUE
    found = discovery.schedules(modules)
    serve(Worker([*catalog.values(), *found], queues=queues, concurrency=concurrency, grace=grace))


def schedules(as_json: AsJson = False) -> None:
    """List the workers' schedules, with their next ticks."""
    from tenuto.cli.render.console import STATUS_STYLES, note, print_json, show, styled, table
    from tenuto.schedules import list_sync

    found = list_sync()
    if as_json:
        print_json(found)
    elif found:
        rows = (
            (
                *(each.name, each.definition, each.cron, each.timezone, each.queue),
                f"{each.next_tick:%Y-%m-%d %H:%M}" if each.next_tick else "no worker",
                styled(f"{each.last_run} {each.last_status}", STATUS_STYLES[each.last_status])
                if each.last_status
                else "",
            )
            for each in found
        )
        headers = ("Schedule", "Runs", "Cron", "Zone", "Queue", "Next", "Last run")
        show(table(headers, rows))
        show(*(styled(f"{each.name}: {each.problem}", "yellow") for each in found if each.problem))
    else:
        note("No schedules. One is listed once a worker has started with it.")


def migrate() -> None:
    """Create or upgrade Tenuto's tables."""
    from tenuto.engine.client import connect
    from tenuto.journal.database import database
    from tenuto.journal.migrations import known_versions

    connect(database())
    print(escape_text(f"{database_address()} is at schema version {known_versions()[-1]}."))


def prune(
    older_than: Annotated[
        str, Option(metavar="AGE", help="How long ago a run must have ended, as in 30d.")
    ],
    dry_run: Annotated[bool, Option("--dry-run", help="Only count them.")] = False,
) -> None:
    """Delete old finished runs. What they spent stays spent."""
    from tenuto.cli.input import parse_time
    from tenuto.runs import cleanup

    cutoff = parse_time(older_than, "--older-than")
    count = cleanup.prune_sync(max(datetime.now(UTC) - cutoff, timedelta()), dry_run=dry_run)
    print(f"{'Would delete' if dry_run else 'Deleted'} {counted(count, 'run')}.")


def delete(
    id: Annotated[str | None, Argument(metavar="[ID]", help="One run's id.")] = None,
    meta: Meta = None,
    conversation: Annotated[str | None, Option(metavar="ID", help="In this conversation.")] = None,
    cascade: Annotated[
        bool, Option("--cascade", help="Also the later messages and other runs with their text.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only count them.")] = False,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask first.")] = False,
) -> None:
    """Erase runs, ended or not, and all their text. What they spent stays spent."""
    from tenuto import runs
    from tenuto.cli.input import metadata_filters

    def delete_matching(*, dry_run: bool) -> int:
        return sum(
            runs.delete_sync(
                id, metadata=metadata, conversation=conversation, cascade=cascade, dry_run=dry_run
            )
            for metadata in metadata_filters(meta)
        )

    count = delete_matching(dry_run=True)
    if not dry_run:
        if count and not yes and sys.stdin.isatty():
            confirm(f"Erase {counted(count, 'run')} for good?", abort=True, err=True)
        count = delete_matching(dry_run=False)
    if id and not count:
        raise RunNotFound(f"There is no such run with the id {id!r}.")
    print(f"{'Would delete' if dry_run else 'Deleted'} {counted(count, 'run')}.")
