"""A handle on a run: answer it, retry it, cancel it, follow it."""

from __future__ import annotations

import asyncio
import uuid
import warnings
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextvars import Context
from functools import partial
from typing import Any, TypeVar

from tenuto.checks import check_label
from tenuto.errors import AnswerRefused, InputError, RunFailed
from tenuto.events import Event, WaitKind
from tenuto.execution import queueing
from tenuto.execution.concurrency.blocking import sync_version
from tenuto.execution.hooks import HookDispatcher
from tenuto.execution.host import Host
from tenuto.execution.nested import callers
from tenuto.execution.runnable import prepare_all
from tenuto.journal.database import Database
from tenuto.journal.queries import history
from tenuto.journal.runs import lifecycle, records, waits
from tenuto.journal.runs.records import RunRecord, Snapshot
from tenuto.messages import Request
from tenuto.nodes import Blob
from tenuto.pricing.limits import Budgets, Caps
from tenuto.runs import answers, conversations, driver, following
from tenuto.runs.following import read_current
from tenuto.runs.report import Report
from tenuto.runs.views import Wait
from tenuto.values import Codec

__all__ = ["NotContinued", "Run", "read_current"]

T = TypeVar("T", covariant=True)

_REQUESTS = Codec[Request](Request)


class NotContinued(UserWarning):
    """A change to a run was saved, but this process cannot take the run further."""


class Run(Report[T]):
    """A run as it stood when it was read. Each method returns a newer `Run`.

    An answer continues a run begun with `run()` on the spot, unless `proceed` is false.
    """

    def __init__(self, db: Database, snapshot: Snapshot, host: Host | None, path: str = "") -> None:
        super().__init__(snapshot, host.definition if host else None, path)
        self._db = db
        self._host = host

    async def refresh(self) -> Run[T]:
        return self._at(await self._read())

    async def resume(
        self,
        answer: Any = None,
        *,
        wait: str | Wait | None = None,
        by: str | None = None,
        proceed: bool = True,
    ) -> Run[T]:
        """Answer a wait with a value that fits its schema."""
        return await self._answer(wait, ("human", "approval", "outcome"), answer, by, proceed)

    async def approve(
        self,
        wait: str | Wait | None = None,
        *,
        arguments: Mapping[str, Any] | None = None,
        by: str | None = None,
        proceed: bool = True,
    ) -> Run[T]:
        """Let one tool call go ahead. `arguments` replaces all of the model's."""
        edited = {} if arguments is None else {"arguments": dict(arguments)}
        return await self._answer(wait, ("approval",), {"approved": True, **edited}, by, proceed)

    async def deny(
        self,
        wait: str | Wait | None = None,
        *,
        reason: str = "",
        by: str | None = None,
        proceed: bool = True,
    ) -> Run[T]:
        """Refuse one tool call. The model is told the reason."""
        denial = {"approved": False, "reason": reason}
        return await self._answer(wait, ("approval",), denial, by, proceed)

    async def rerun(
        self, wait: str | Wait | None = None, *, by: str | None = None, proceed: bool = True
    ) -> Run[T]:
        """Run a tool again whose outcome a crash left unknown."""
        return await self._answer(wait, ("outcome",), {"rerun": True}, by, proceed)

    async def supply(
        self,
        wait: str | Wait | None = None,
        *,
        result: Any,
        by: str | None = None,
        proceed: bool = True,
    ) -> Run[T]:
        """Give the result of a tool whose outcome a crash left unknown."""
        return await self._answer(wait, ("outcome",), {"result": result}, by, proceed)

    async def send(
        self,
        event: str,
        payload: Any = None,
        *,
        event_id: str | None = None,
        by: str | None = None,
        proceed: bool = True,
    ) -> Run[T]:
        """Deliver an event to `await_event`, now or when the run gets there. An id counts once."""
        event_id = uuid.uuid4().hex if event_id is None else check_label(event_id, "An event's id")
        data = answers.as_answer(payload, "The event")
        answers.check_event(self.definition, check_label(event, "An event"), data)
        snapshot = await self._read_to_change()
        await self._db.write(
            waits.send,
            self.id,
            event_id,
            event,
            Blob.of(data, "The event"),
            _checked_name(by),
            check=partial(self._checker(snapshot), value=data),
        )
        record = await self._db.read(records.get, self.id)
        return await self._go_on(proceed and record.status == "queued")

    async def retry(self, *, budget: Budgets = None, proceed: bool = True) -> Run[T]:
        """Go on from a failure or a crash. `budget` is the run's new total."""
        caps = Caps.of(budget)
        await self._read_to_change()
        await self._db.write(lifecycle.retry, self.id, caps)
        return await self._go_on(proceed)

    async def cancel(self) -> Run[T]:
        """Start nothing more. Calls under way finish and are saved."""
        await self._db.write(lifecycle.cancel, self._root_id())
        return await self._go_on(False)

    async def join(self, *, timeout: float | None = None, through_waits: bool = False) -> Run[T]:
        """Return when the run ends or needs an answer. Raises `RunFailed` or `TimeoutError`."""
        run_id = self._root_id()
        try:
            async with asyncio.timeout(timeout):
                rest = await following.until_at_rest(self._db, run_id, through_waits=through_waits)
        except TimeoutError:
            raise TimeoutError(f"Run {self.id} was still going after {timeout} s.") from None
        return self._at(rest).checked()

    def follow(self, *, after: int = 0) -> AsyncIterator[Event]:
        """The events of a run begun with `start()`, from any process, until it ends or waits."""
        return following.events_of(self._db, self._root_id(), after, self._at)

    async def request(self, path: str, attempt: int | None = None) -> Request:
        """Exactly what the model call at this path sent."""
        calls = [c for c in self.snapshot.tree.attempts(path) if attempt in (None, c.attempt)]
        if not calls or calls[-1].kind != "model" or not calls[-1].refs:
            raise InputError(f"Run {self.id} has no model call at {path!r}.")
        return _REQUESTS.load(await self._db.read(history.request_of, calls[-1]))

    refresh_sync = sync_version(refresh)
    resume_sync = sync_version(resume)
    approve_sync = sync_version(approve)
    deny_sync = sync_version(deny)
    rerun_sync = sync_version(rerun)
    supply_sync = sync_version(supply)
    send_sync = sync_version(send)
    retry_sync = sync_version(retry)
    cancel_sync = sync_version(cancel)
    join_sync = sync_version(join)
    request_sync = sync_version(request)

    def checked(self) -> Run[T]:
        """Itself, unless it has failed."""
        if self.status == "failed":
            raise self.as_error() from (self._host.failure if self._host else None)
        return self

    def _at(self, snapshot: Snapshot, host: Host | None = None) -> Run[T]:
        return Run(self._db, snapshot, host or self._host)

    def _root_id(self) -> str:
        if self.path:
            raise InputError(f"{self.path!r} is a nested call. Load run {self.id} to act on it.")
        return self.id

    async def _read(self) -> Snapshot:
        return await read_current(self._db, self._root_id())

    async def _read_to_change(self) -> Snapshot:
        """Refuse now, while the run is untouched, whatever would stop it from going on."""
        snapshot = await self._read()
        record = snapshot.record
        context = self._context_for(record)
        if self._host and context is not None and record.status not in ("completed", "cancelled"):
            context.run(driver.check_definition, self._host, snapshot)
            if record.queue is None:
                model = self._host.model or record.options.get("model")
                preparing = prepare_all(self._host.definition, model)
                await asyncio.create_task(preparing, context=context)
        if record.queue or snapshot.parts:
            await queueing.attach(self._db)
        return snapshot

    def _context_for(self, record: RunRecord) -> Context | None:
        return callers.context_for(self._host.definition, record) if self._host else None

    def _checker(self, snapshot: Snapshot) -> Callable[..., None]:
        """Checks an answer to a wait. Without its sender's tools, the saved schema has to do."""
        if (context := self._context_for(snapshot.record)) is None:
            return partial(answers.check_answer, snapshot, None)
        check: Callable[..., None] = partial(answers.check_answer, snapshot, self.definition)
        return partial(context.run, check)

    async def _answer(
        self,
        wanted: str | Wait | None,
        kinds: Sequence[WaitKind],
        value: Any,
        by: str | None,
        proceed: bool,
    ) -> Run[T]:
        saved = answers.as_answer(value, "The answer")
        answer = waits.answer_with(Blob.of(saved, "The answer"), _checked_name(by)) | {
            "ticket": uuid.uuid4().hex
        }
        snapshot = await self._read_to_change()
        wait = answers.find_wait(self.snapshot, snapshot, wanted, kinds)
        if wait.status == "waiting":
            self._checker(snapshot)(wait, saved)
        if refusal := await self._db.write(waits.answer, wait, answer):
            await self._apply_deadline(proceed)
            raise AnswerRefused(refusal)
        run = await self._go_on(proceed, stacklevel=4)
        reopened = run.snapshot.tree.attempts(wait.path)[wait.attempt :]
        if reopened and (problem := reopened[0].detail.refusal):
            raise answers.misfit(wait.name, problem)
        return run

    async def _apply_deadline(self, proceed: bool) -> None:
        """An answer that comes late still sets the run going, as its timeout would have."""
        run = await self.refresh()
        if self._host and run.status == "queued" and any(wait.timed_out for wait in run.answers):
            try:
                await self._go_on(proceed)
            except RunFailed as failed:
                raise AnswerRefused(f"The answer came too late. {failed}") from None

    async def _go_on(self, proceed: bool, stacklevel: int = 3) -> Run[T]:
        record = await self._db.read(records.get, self.id)
        host = self._host and self._host.again()
        if proceed and record.queue is None and not record.is_finished:
            if host and not host.lacks_objects_of(record):
                behind = await conversations.left_behind(self._db, record)
                snapshot = await driver.hosted(
                    host, driver.drive(self._db, record, host), self._context_for(record)
                )
                await conversations.serve(self._db, behind, host)
                return self._at(snapshot, host).checked()
            if record.status == "queued":
                missing, who = "its definition", "A worker, or the next run(id=...),"
                if host and host.lacks_arguments_of(record):
                    missing = "its deps (pass deps= to load) or model"
                elif host:
                    missing, who = "the tools that its sender was given", "Their next run(id=...)"
                message = (
                    f"Saved, but run {self.id} cannot go on here without {missing}. "
                    f"{who} continues it."
                )
                warnings.warn(message, NotContinued, stacklevel=stacklevel)
        await HookDispatcher(self._db, self.id, host.hooks if host else ()).finish()
        return await self.refresh()


def _checked_name(by: str | None) -> str | None:
    return None if by is None else check_label(by, "by=")
