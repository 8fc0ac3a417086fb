"""`tenuto prune`."""

from datetime import UTC, datetime, timedelta
from typing import Annotated

import typer


def register(app: typer.Typer) -> None:
    app.command()(prune)


def prune(
    older_than: Annotated[
        str, typer.Option(metavar="AGE", help="How long ago a run must have ended, as in 30d.")
    ],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count them.")] = False,
) -> None:
    """Delete old finished runs. What they spent stays spent."""
    from tenuto.cli.input import moment_of
    from tenuto.cli.render.text import counted
    from tenuto.runs import cleanup

    cutoff = moment_of(older_than, "--older-than")
    count = cleanup.prune_sync(max(datetime.now(UTC) - cutoff, timedelta()), dry_run=dry_run)
    print(f"{'Would delete' if dry_run else 'Deleted'} {counted(count, 'run')}.")
