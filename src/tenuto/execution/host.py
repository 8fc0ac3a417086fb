"""What the process that walks a run brings to it, and how it asks the walk to stop."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tenuto.events import Event
from tenuto.execution.compatibility import Catalog
from tenuto.execution.halts import Aborted, Stopped
from tenuto.execution.hooks import Hook
from tenuto.execution.nested import callers
from tenuto.execution.runnable import Runnable
from tenuto.journal.runs.records import RunRecord
from tenuto.nodes import Node

if TYPE_CHECKING:
    from tenuto.models.model import Model

Listener = Callable[[Event], None]

must_finish = ContextVar("tenuto_must_finish", default=False)
"""Set inside a tool that cannot run twice. A stopping worker lets its nested calls go on."""


@dataclass(eq=False)
class Host:
    definition: Runnable
    hooks: Sequence[Hook] = ()
    deps: Any = None
    model: "str | Model | None" = None
    """Stands in for every agent's own."""
    listeners: tuple[Listener, ...] = ()
    catalog: Catalog = field(default_factory=dict)
    is_worker: bool = False
    stop_before: Callable[[Node], bool] | None = None
    """Ends the walk ahead of the first node that it picks."""
    ticket: str = field(default_factory=lambda: uuid.uuid4().hex)
    run_id: str | None = None
    """Set once the run is this host's own, and not one that it merely follows."""
    failure: BaseException | None = None
    """The exception that failed the run, if it was raised here."""
    is_stopping: bool = False
    _is_aborted: bool = False
    _work: set[asyncio.Timeout] = field(default_factory=set)
    _pauses: set[asyncio.Timeout] = field(default_factory=set)

    def again(self) -> "Host":
        """The same definition and deps, for a further walk."""
        return Host(self.definition, self.hooks, self.deps, self.model)

    def standing_in(self) -> "Host":
        """For another caller's run, which must get nothing that this one's caller passed."""
        return Host(self.definition, self.hooks)

    def lacks_objects_of(self, run: RunRecord) -> bool:
        """Whether the run was begun with deps, a `Model` or tools that this host cannot supply."""
        if "tools" in run.options and callers.context_for(self.definition, run) is None:
            return True
        return self.lacks_arguments_of(run)

    def lacks_arguments_of(self, run: RunRecord) -> bool:
        if run.options.get("needs_model") and self.model is None:
            return True
        given = self.deps is not None or self.definition.rebuilds_deps
        return run.options.get("needs_deps", False) and not given

    def drain(self) -> None:
        """Start nothing new, and let what is under way finish."""
        self.is_stopping = True
        _expire(self._pauses)

    def abort(self) -> None:
        """Also break off requests and async code. A thread cannot be, and runs to its end."""
        self._is_aborted = True
        self.drain()
        _expire(self._work)

    def check(self) -> None:
        has_grace = self.is_worker and must_finish.get() and not self._is_aborted
        if self.is_stopping and not has_grace:
            raise Stopped

    async def pause(self, seconds: float) -> None:
        self.check()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds) as pause:
                self._pauses.add(pause)
                try:
                    await asyncio.Future()
                finally:
                    self._pauses.discard(pause)
        self.check()

    @contextlib.asynccontextmanager
    async def abortable(self) -> AsyncIterator[None]:
        if self._is_aborted:
            raise Stopped
        work = asyncio.timeout(None)
        try:
            async with work:
                self._work.add(work)
                yield
        except TimeoutError:
            if not work.expired():
                raise
            raise Aborted from None
        finally:
            self._work.discard(work)


def _expire(timeouts: set[asyncio.Timeout]) -> None:
    for timeout in timeouts:
        if not timeout.expired():
            timeout.reschedule(0)
