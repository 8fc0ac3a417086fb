"""What the buttons do. Each saves its change, and leaves any further work to the background."""

from typing import Any

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from tenuto.errors import AnswerRefused, InputError
from tenuto.pricing import Budget
from tenuto.runs.answers import unmasked
from tenuto.runs.funding import when_spent_of
from tenuto.runs.run import Run
from tenuto.runs.views import Wait
from tenuto.web.dashboard import forms
from tenuto.web.dashboard.background import BackgroundRunner
from tenuto.web.dashboard.rendering import text_parameter, url

_MOST_FORM_BYTES = 1_000_000


async def answer(request: Request) -> Response:
    form, run = await _form(request), await _run(request)
    wanted = text_parameter(request, "wait")
    wait = next((wait for wait in (*run.waits, *run.answers) if wait.id == wanted), None)
    if wait is None:
        raise AnswerRefused(f"Run {run.id} is {run.status}, and no longer has this wait.")
    return _continue_run(request, await _save_answer(run, wait, form, request.state.tenuto_user))


async def retry(request: Request) -> Response:
    form, run = await _form(request), await _run(request)
    usd, calls = _dollars(form, "budget"), _calls(form)
    chosen = when_spent_of(run.snapshot.record)
    budget = Budget(usd, calls=calls, when_spent=chosen) if usd or calls is not None else None
    return _continue_run(request, await run.retry(budget=budget, proceed=False))


async def top_up(request: Request) -> Response:
    """For a run that has failed for lack of money. One that waits for it is answered."""
    form, run = await _form(request), await _run(request)
    record = run.snapshot.record
    # The time keeps a form that is sent twice, or from an old page, from adding twice.
    if record.status != "failed" or text_parameter(request, "failed") != str(record.ended_at):
        raise AnswerRefused(f"Run {run.id} has gone on since, so nothing was added.")
    return _continue_run(request, await _top_up(run, None, form, request.state.tenuto_user))


async def cancel(request: Request) -> Response:
    run = await (await _run(request)).cancel()
    return _redirect(request, run, "cancelled")


async def _save_answer(run: Run[Any], wait: Wait, form: dict[str, str], user: str) -> Run[Any]:
    how: dict[str, Any] = {"by": user, "proceed": False}
    match wait.kind, form.get("do"):
        case "approval", "approve":
            return await run.approve(wait, **how)
        case "approval", "edit":
            arguments = forms.read_json(form.get("arguments", ""), "The arguments")
            if not isinstance(arguments, dict):
                raise InputError("The arguments must be a JSON object.")
            return await run.approve(wait, arguments=unmasked(arguments, wait.arguments), **how)
        case "approval", "deny":
            return await run.deny(wait, reason=form.get("reason", "").strip(), **how)
        case "outcome", "rerun":
            return await run.rerun(wait, **how)
        case "outcome", "supply":
            return await run.supply(wait, result=forms.read_answer(None, form), **how)
        case "human", "submit":
            return await run.resume(forms.read_answer(wait.schema, form), wait=wait, **how)
        case "human", "decline" if wait.arguments is not None:  # A tool's question.
            return await run.resume(None, wait=wait, **how)
        case "event", "submit" if wait.answered_at is None:
            payload = forms.read_answer(wait.schema, form)
            # The id keeps a double click from also answering the next wait for this event.
            return await run.send(wait.event or "", payload, event_id=wait.id, **how)
        case "budget", "top_up":
            return await _top_up(run, wait, form, user)
    raise AnswerRefused(f"The wait {wait.name!r} does not take that answer now.")


async def _top_up(run: Run[Any], wait: Wait | None, form: dict[str, str], user: str) -> Run[Any]:
    usd, calls = _dollars(form, "usd") or 0, _calls(form) or 0
    return await run.top_up(usd, calls=calls, wait=wait, by=user, proceed=False)


def _dollars(form: dict[str, str], field: str) -> str | None:
    return form.get(field, "").strip().removeprefix("$") or None


def _calls(form: dict[str, str]) -> int | None:
    calls = form.get("calls", "").strip()
    if calls and not (calls.isdecimal() and len(calls) < 10):
        raise InputError(f"The number of calls must be a whole number, not {calls!r:.40}.")
    return int(calls) if calls else None


async def _form(request: Request) -> dict[str, str]:
    length = request.headers.get("content-length", "")
    if not length.isdecimal() or int(length) > _MOST_FORM_BYTES:
        raise InputError(
            f"A form must state its size, and is limited to {_MOST_FORM_BYTES:,} bytes."
        )
    async with request.form(max_files=0) as form:
        return {name: str(text).replace("\r\n", "\n") for name, text in form.items()}


async def _run(request: Request) -> Run[Any]:
    return await _runner(request).load(text_parameter(request, "id") or "")


def _runner(request: Request) -> BackgroundRunner:
    runner: BackgroundRunner = request.app.state.runner
    return runner


def _continue_run(request: Request, run: Run[Any]) -> Response:
    return _redirect(request, run, _runner(request).start(run.snapshot.record))


def _redirect(request: Request, run: Run[Any], notice: str) -> Response:
    if text_parameter(request, "back") == "inbox":
        return RedirectResponse(url(request, "inbox", notice=notice), 303)
    return RedirectResponse(url(request, "run", id=run.id, notice=notice), 303)
