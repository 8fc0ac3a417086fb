"""What agents and workflows share: the ways to begin a run and to get one back."""

import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import Any, Generic, TypeVar, Unpack

from pydantic import ValidationError

from tenuto.checks import check_count, check_name
from tenuto.errors import ConfigError, InputError
from tenuto.estimates.estimate import Estimate, estimate_of
from tenuto.estimates.worst_case import Estimator
from tenuto.events import Event
from tenuto.execution import failures, queueing, signatures
from tenuto.execution.concurrency import processes
from tenuto.execution.concurrency.blocking import sync_version
from tenuto.execution.concurrency.threads import current_scope
from tenuto.execution.context import Context
from tenuto.execution.halts import NodeFailed
from tenuto.execution.hooks import Hook, HookDispatcher, check_hooks
from tenuto.execution.host import Host, Listener
from tenuto.execution.lease import lease_of
from tenuto.execution.nested import callers, nesting
from tenuto.execution.runnable import Runnable, prepare_all
from tenuto.execution.scope import Scope
from tenuto.journal.database import Database, database
from tenuto.journal.runs import creation, lifecycle, records
from tenuto.journal.runs.records import RunRecord, Snapshot
from tenuto.models.model import Model
from tenuto.nodes import Blob
from tenuto.pricing.limits import DEFAULT_CAPS, Budgets, Caps
from tenuto.runs import conversations, detaching, driver
from tenuto.runs.following import read_current
from tenuto.runs.launch import Launch, RunOptions
from tenuto.runs.run import Run
from tenuto.runs.streaming import stream_of
from tenuto.values import Codec, Saved, drained, explain

T = TypeVar("T", covariant=True)

_ANY = Codec[Any]()


class Definition(Runnable, Generic[T]):
    def __init__(
        self,
        name: str,
        *,
        description: str,
        input: Any,
        budget: Budgets,
        deps: Callable[..., Any] | None,
        hooks: Sequence[Hook],
    ) -> None:
        self.name = check_name(name, f"The {self.kind}")
        if deps is not None and not callable(deps):
            raise ConfigError(
                f"deps= on {name!r} is a function that builds them. Pass the object to run()."
            )
        self.description = description
        self.input_codec: Codec[Any] | None = None if input is None else Codec(input)
        self.caps = Caps.of(budget)
        self.make_deps = deps
        self._deps_context = deps and signatures.factory_context(deps, name)
        self.rebuilds_deps = self._deps_context is not None
        self.hooks = check_hooks(hooks)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    def accept(self, input: Any) -> Saved:
        try:
            return self.save_input(self._codec.validate(input))
        except ValidationError as error:
            raise InputError(f"The input does not fit {self.name!r}: {explain(error)}.") from None

    async def build_deps(self, scope: Scope) -> Any:
        assert self.make_deps is not None
        if (parameter := self._deps_context) is None:
            return await scope.call(self.make_deps)
        if parameter.kind is parameter.POSITIONAL_ONLY:
            return await scope.call(self.make_deps, Context(scope))
        return await scope.call(self.make_deps, **{parameter.name: Context(scope)})

    def save_input(self, valid: Any) -> Saved:
        """`accept`, for an input that has already been validated."""
        return self._codec.store(valid, f"The input of {self.name!r}")

    def check_for_worker(self, input: Saved) -> None:
        """Raise `InputError` if a process that loads only this definition could not read it."""

    @property
    def _codec(self) -> Codec[Any]:
        return self.input_codec or _ANY

    async def run(self, input: Any = None, **options: Unpack[RunOptions]) -> Run[T]:
        """Run here, until the run completes or waits. Raises `RunFailed` if it fails."""
        return await self.run_on(self.host(options), input, options)

    run_sync = sync_version(run)

    def stream(
        self, input: Any = None, **options: Unpack[RunOptions]
    ) -> AbstractAsyncContextManager[AsyncIterator[Event]]:
        """Like `run`, as events. Leaving the block early cancels the run."""
        host = self.host(options)

        async def execute(listener: Listener) -> Run[T]:
            host.listeners = (listener,)
            return await self.run_on(host, input, options)

        async def cancel() -> None:
            if host.run_id:
                with contextlib.suppress(InputError):  # It got to its end first.
                    await database().write(lifecycle.cancel, host.run_id)
                await HookDispatcher(database(), host.run_id, self.hooks).finish()

        return stream_of(execute, cancel)

    async def start(
        self,
        input: Any = None,
        *,
        queue: str = queueing.DEFAULT_QUEUE,
        after: str | None = None,
        **options: Unpack[RunOptions],
    ) -> Run[T]:
        """Save the run for a worker. With `after`, it begins once that group has ended."""
        launch, host, db = Launch(options, queue, after), self.host(options), database()
        if host.deps is not None or not isinstance(host.model, str | None):
            raise InputError(
                "A worker cannot be handed objects. Give the definition a deps= function, "
                "and name the model with a string."
            )
        if not options.get("detach") and (current_scope.get() or processes.parent_process_run()):
            raise InputError(
                "start() begins a separate run, outside this run's budget. Pass detach=True if "
                "you mean that, or call run()."
            )
        await queueing.attach(db)
        if (run_id := await self._detach(db, launch, host, input)) is None:
            record, given, caps = await self._first_row(db, launch, host, input)
            run_id = (await db.write(creation.create, record, given, caps, input is None)).id
        return Run(db, await read_current(db, run_id), host)

    start_sync = sync_version(start)

    async def load(self, id: str, *, deps: Any = None) -> Run[T]:
        """A saved run. Nothing is run until you answer or retry it."""
        db = database()
        snapshot = await read_current(db, id)
        creation.check_definition(snapshot.record, self.kind, self.name)
        return Run(db, snapshot, Host(self, self.hooks, deps))

    load_sync = sync_version(load)

    def estimate(
        self,
        input_tokens: int = 2000,
        *,
        result_tokens: int = 2000,
        retries: bool = False,
        model: str | Model | None = None,
        budget: Budgets = None,
    ) -> Estimate:
        """The most that one run can cost. Sends nothing, and needs no key or database.

        Args:
            input_tokens: The size of the input, with any files and earlier turns.
            result_tokens: The most that a tool, function or person returns.
            retries: Count every retry and failover as made and billed.
            model: As for `run`: replaces the model of every agent.
            budget: As for `run`. It bounds what cannot be seen, and clips nothing else.
        """
        check_count(input_tokens, "input_tokens", least=0)
        estimator = Estimator(check_count(result_tokens, "result_tokens", least=0), retries, model)
        caps = Caps.of(budget).filled_from(self.caps).filled_from(DEFAULT_CAPS)
        return estimate_of(self, input_tokens, estimator, caps)

    def host(self, options: RunOptions) -> Host:
        return Host(self, self.hooks, options.get("deps"), options.get("model"))

    async def run_on(self, host: Host, input: Any, options: RunOptions) -> Run[T]:
        """`run`, for a caller that steers the walk through its `Host`."""
        launch, scope = Launch(options), current_scope.get()
        if not options.get("detach"):
            if scope:
                return await self._run_nested(scope, launch, host, input)
            processes.refuse_in_child(self.name, "pass detach=True to make it a run of its own")
        db = database()
        if (run_id := await self._detach(db, launch, host, input)) is None:
            return (await self._run_here(db, launch, host, input)).checked()
        await db.read(records.get, run_id)  # One that has been deleted must not begin again.
        run = await self._run_here(db, Launch({"id": run_id}), host, None)
        await detaching.record_return(run_id)
        return run.checked()

    async def _run_here(self, db: Database, launch: Launch, host: Host, input: Any) -> Run[T]:
        record, given, caps = await self._first_row(db, launch, host, input)
        await prepare_all(self, host.model or record.options.get("model"))
        behind = await conversations.left_behind(db, record)
        work = _begin(db, record, given, caps, host, input is None)
        context = callers.context_for(self, record) if input is None else None
        snapshot = await driver.hosted(host, work, context)
        await conversations.serve(db, behind, host)
        return Run[T](db, snapshot, host)

    async def _detach(self, db: Database, launch: Launch, host: Host, input: Any) -> str | None:
        """Inside another run, save this one as its detached child and return its id."""

        async def first_row(
            accepted: Saved, parent: processes.Parent, default_id: str
        ) -> tuple[RunRecord, Blob, Caps]:
            if launch.queue is None:
                await prepare_all(self, host.model)
            given = None if input is None else accepted
            return await self._first_row(db, launch, host, given, parent, default_id)

        if not launch.options.get("detach"):
            return None
        return await detaching.begin(db, host, launch, drained(input), first_row)

    async def _first_row(
        self,
        db: Database,
        launch: Launch,
        host: Host,
        input: Any,
        parent: processes.Parent | None = None,
        default_id: str | None = None,
    ) -> tuple[RunRecord, Blob, Caps]:
        caps, run_id = launch.caps(host), launch.options.get("id")
        if input is None and run_id and (saved := await db.read(records.find, run_id)):
            creation.check_definition(saved, self.kind, self.name)
            creation.check_caller(saved, launch.record(host, Blob.of(None), parent))
            return saved, Blob.of(None), caps
        accepted = input if isinstance(input, Saved) else self.accept(input)
        if launch.queue is not None:
            self.check_for_worker(accepted)
        given = Blob.of(accepted, "The input")
        return launch.record(host, given, parent, default_id), given, caps

    async def _run_nested(self, scope: Scope, launch: Launch, host: Host, input: Any) -> Run[T]:
        launch.check_nested()
        caps = self.caps.under(Caps.of(launch.options.get("budget")))
        try:
            node = await nesting.call_nested(
                scope,
                self,
                input,
                launch.options.get("step"),
                host.deps,
                caps=caps,
                listeners=scope.listeners + host.listeners,
            )
        except NodeFailed as failed:
            error = nesting.nested_run(scope, host, failed.node.path).as_error()
            raise error from failures.origin(failed)
        return nesting.nested_run(scope, host, node.path)


async def _begin(
    db: Database, record: RunRecord, given: Blob, caps: Caps, host: Host, any_input: bool
) -> Snapshot:
    async with lease_of(db).held() as owner:
        mine = replace(record, owner=owner, ticket=host.ticket)
        run = await db.retry_forever(creation.create, mine, given, caps, any_input)
        is_new = run.ticket == host.ticket
        if run.created_at == record.created_at and not run.epoch and run.queue is None:
            host.run_id = run.id  # It waits its turn in a conversation.
        if run.queue is None and not run.is_finished and host.lacks_arguments_of(run):
            raise InputError(
                f"Run {run.id} was begun with deps or a model object, which are not stored. "
                "Pass deps= or model= again, or give it a deps= function that takes the Context."
            )
        return await driver.drive(db, run, host, given if is_new else None)
