"""From what was typed to a definition, or to a saved run and its definition."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

from tenuto import discovery, runs
from tenuto.errors import ConfigError, RunNotFound
from tenuto.journal.runs.records import RunRecord
from tenuto.runs.definition import Definition
from tenuto.runs.run import Run


def find_definition(target: str) -> Definition[Any]:
    """`MODULE:NAME`. What the module prints on import stays out of the command's result."""
    with redirect_stdout(sys.stderr):
        return discovery.find(target)


def saved_record(run_id: str) -> RunRecord | None:
    try:
        return runs.load_sync(run_id).snapshot.record
    except RunNotFound:
        return None


def load_run(run_id: str, app: Sequence[str] | None) -> Run[Any]:
    """With its definition, if the application's modules hold it. Those of `--app` must."""
    run = runs.load_sync(run_id)
    record, modules = run.snapshot.record, discovery.app_modules(app or ())
    with redirect_stdout(sys.stderr):
        definition = discovery.catalog(modules).get((record.kind, record.name))
    if definition:
        return definition.load_sync(run_id)
    if app:
        raise ConfigError(
            f"Run {run_id} belongs to the {record.kind} {record.name!r}, "
            f"which is not in {', '.join(modules)}."
        )
    return run
