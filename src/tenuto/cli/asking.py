"""Asking the person at the terminal to answer a wait."""

import sys
from typing import Any

from tenuto.cli.arguments import json_of, value_of
from tenuto.cli.console import note
from tenuto.cli.waiting import describe
from tenuto.errors import InputError
from tenuto.redaction import redact
from tenuto.runs.edits import unmasked
from tenuto.runs.run import Run
from tenuto.runs.views import Wait

ASKABLE = ("approval", "outcome", "human")


def read_line(prompt: str) -> str:
    """Raises `EOFError` at the end of input."""
    try:
        return input(prompt if sys.stdin.isatty() and sys.stdout.isatty() else "").strip()
    except UnicodeDecodeError:
        raise InputError("The input is not UTF-8 text.") from None


def answer_for(wait: Wait | None, text: str) -> Any:
    """To a question that takes text, `42` and `true` are text."""
    takes_text = wait and wait.schema and wait.schema.get("type") == "string"
    return text if takes_text and not text.startswith('"') else value_of(text, "The answer")


def ask(run: Run[Any], wait: Wait, by: str | None) -> Run[Any]:
    """Saves an answer, without continuing the run. One that is refused is asked for again."""
    note(describe(wait), "yellow")
    while wait.id in (each.id for each in run.waits):
        try:
            return _ask_once(run, wait, by)
        except InputError as error:
            note(redact(str(error)), "red")
            run = run.refresh_sync()
    return run


def _ask_once(run: Run[Any], wait: Wait, by: str | None) -> Run[Any]:
    if wait.kind == "human":
        answer = answer_for(wait, read_line("answer> "))
        return run.resume_sync(answer, wait=wait, by=by, proceed=False)
    is_approval = wait.kind == "approval"
    note("yes · no [REASON] · edit JSON" if is_approval else "rerun · supply RESULT")
    word, _, rest = read_line("approve? " if is_approval else "what now? ").partition(" ")
    match is_approval, word.lower(), rest.strip():
        case True, "y" | "yes", "":
            return run.approve_sync(wait, by=by, proceed=False)
        case True, "n" | "no" | "no,", reason:
            return run.deny_sync(wait, reason=reason, by=by, proceed=False)
        case True, "e" | "edit", arguments:
            return approved(run, wait.id, edited(arguments), by, proceed=False)
        case False, "r" | "rerun", "":
            return run.rerun_sync(wait, by=by, proceed=False)
        case False, "s" | "supply", result if result:
            return run.supply_sync(
                wait, result=value_of(result, "The result"), by=by, proceed=False
            )
    raise InputError("That is not one of the choices.")


def approved(
    run: Run[Any], wait: str | None, edit: dict[str, Any] | None, by: str | None, *, proceed: bool
) -> Run[Any]:
    """The edit may have been copied from arguments that were printed with their keys masked."""
    approvals = (each for each in run.waits if each.kind == "approval")
    meant = [each for each in approvals if wait in (None, each.id, each.name, each.path)]
    arguments = unmasked(edit, meant[0].arguments if len(meant) == 1 else None)
    return run.approve_sync(wait, arguments=arguments, by=by, proceed=proceed)


def edited(text: str) -> dict[str, Any]:
    """A tool's arguments. `null` must not pass for "no edit", which approves the model's own."""
    if not isinstance(arguments := json_of(text, "The edit"), dict):
        raise InputError("A tool's arguments must be a JSON object.")
    return arguments
