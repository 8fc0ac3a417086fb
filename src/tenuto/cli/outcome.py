"""Taking a run forward for a command, and saying how it came out."""

import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from rich.text import Text

from tenuto.cli.console import STATUS_STYLES, console, note, print_json, show
from tenuto.cli.lookup import load_run
from tenuto.cli.progress import Display
from tenuto.cli.records import run_record
from tenuto.cli.text import counted, readable
from tenuto.cli.waiting import in_full
from tenuto.cli.watching import prepare_models, watch
from tenuto.errors import BudgetExceeded, RunError, RunFailed
from tenuto.pricing.money import format_usd
from tenuto.runs.definition import Definition
from tenuto.runs.run import Run
from tenuto.values import for_prompt, jsonable


def address_of(run_id: str, app: Sequence[str] | None) -> str:
    """What to put after a command's name to reach this run."""
    return shlex.join([run_id, *(word for module in app or () for word in ("--app", module))])


def note_interruption(address: str) -> None:
    note(f"Stopped. Finished calls are saved. Go on with: tenuto retry {address}", "yellow")


def change(
    run_id: str,
    app: Sequence[str] | None,
    act: Callable[[Run[Any], bool], Run[Any]],
    *,
    as_json: bool,
) -> None:
    """Save a change with `act(run, proceed)`. Then continue the run here, or say what will."""
    run, address = load_run(run_id, app), address_of(run_id, app)
    record, definition = run.snapshot.record, run.definition
    if (obstacle := _obstacle(run, address)) or not isinstance(definition, Definition):
        run = act(run, False)
        note("Saved." if run.status == "waiting" else f"Saved. {obstacle}", "")
        conclude(run, address, as_json=as_json)
        return
    if run.status not in ("completed", "cancelled"):
        prepare_models(definition, record.options.get("model"))
    display = Display(run.name)
    try:
        with display.showing():
            # Only a run that proceeds by itself also serves the messages in line behind it.
            with suppress(RunFailed):
                act(run, record.conversation is not None)
            run = watch(definition, None, {"id": run_id}, display.add)
    except KeyboardInterrupt:
        note_interruption(address)
        raise
    conclude(run, address, as_json=as_json)


def _obstacle(run: Run[Any], address: str) -> str | None:
    if run.snapshot.record.queue:
        return f"Run {run.id} goes on when a worker takes it."
    if not isinstance(run.definition, Definition):
        return (
            f"Run {run.id} cannot go on without its code. A worker or the next run(id=...) "
            f"continues it, and so does: tenuto retry {address} --app MODULE"
        )
    if run.definition.host({}).lacks_objects_of(run.snapshot.record):
        return (
            f"Run {run.id} cannot go on without its deps or model object. Continue it with "
            f"run(id=..., deps=..., model=...), or give {run.name!r} a deps= function that takes "
            "the Context."
        )
    return None


def conclude(run: Run[Any], address: str, *, as_json: bool = False) -> None:
    """Prints the answer or the open waits, and raises if the run has failed or was cancelled."""
    if as_json:
        print_json(run_record(run))
    elif run.status == "completed":
        show(Text(answer_of(run)))
    for wait in run.waits if run.status == "waiting" else ():
        console(stderr=True).print(*in_full(wait, address), sep="\n", soft_wrap=True)
    for path, limit in run.limits_reached.items():
        note(f"{path or run.name} reached its {limit}, so its answer may be incomplete.", "yellow")
    if run.status not in ("queued", "running"):
        note(summary(run), f"dim {STATUS_STYLES[run.status]}")
    check(run, address)


def check(run: Run[Any], address: str) -> None:
    if run.status == "cancelled":
        raise RunError(f"Run {run.id} was cancelled.", run)
    if run.status == "failed":
        error = run.as_error()
        more = " --budget USD" if isinstance(error, BudgetExceeded) else ""
        more = " --max-calls N" if more and "model calls" in str(error) else more
        raise RunError(f"{error}\nGo on from there with: tenuto retry {address}{more}", run)


def answer_of(run: Run[Any]) -> str:
    return readable(jsonable(for_prompt(run.output)))


def summary(run: Run[Any]) -> str:
    cost = format_usd(run.cost)
    if run.estimated_cost:
        cost += f" ({format_usd(run.estimated_cost)} of it estimated)"
    calls, tokens = counted(run.usage.calls, "call"), counted(run.usage.total_tokens, "token")
    return f"Run {run.id} {run.status} · {calls} · {tokens} · {cost}"
