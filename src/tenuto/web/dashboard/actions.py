"""What the buttons do. Each saves its change, and leaves any further work to the background."""

from typing import Any

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from tenuto.errors import AnswerRefused, InputError
from tenuto.pricing import Budget
from tenuto.runs.answers import unmasked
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
    usd = form.get("budget", "").strip().removeprefix("$") or None
    calls = form.get("calls", "").strip()
    if calls and not (calls.isdecimal() and len(calls) < 10):
        raise InputError(f"The number of calls must be a whole number, not {calls!r:.40}.")
    budget = Budget(usd, calls=int(calls) if calls else None) if usd or calls else None
    return _continue_run(request, await run.retry(budget=budget, proceed=False))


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
    raise AnswerRefused(f"The wait {wait.name!r} does not take that answer now.")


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
