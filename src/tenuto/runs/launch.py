"""The options with which a run begins, checked and turned into its first row."""

import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, Generic, TypedDict

from typing_extensions import TypeVar

from tenuto.checks import check_label
from tenuto.errors import InputError
from tenuto.execution import Host, Runnable, reachable, tracing
from tenuto.execution.concurrency.processes import Parent
from tenuto.execution.nested import identity
from tenuto.execution.runnable import UNTYPED
from tenuto.journal.database import Database
from tenuto.journal.runs import RunRecord, creation, records
from tenuto.journal.runs.records import Options
from tenuto.messages import is_message_list
from tenuto.models.model import Model
from tenuto.nodes import Blob
from tenuto.pricing import Budgets, Caps
from tenuto.runs import callers, conversations
from tenuto.values import Codec, Saved, as_text, traits

MAX_METADATA_BYTES = 64_000
_FURTHEST = timedelta(days=36_500)


DepsT = TypeVar("DepsT", default=Any)


class RunOptions(TypedDict, Generic[DepsT], total=False):
    """The keyword arguments of `run`, which documents them, and of `stream` and `start`."""

    id: str | None
    budget: Budgets
    deps: DepsT | None
    metadata: Mapping[str, Any] | None
    model: str | Model | None
    conversation: str | None
    key: str | None
    group: str | None
    step: str | None
    detach: bool


@dataclass(frozen=True)
class Launch:
    """One call to `run`, `stream` or `start`."""

    host: Host
    options: RunOptions
    queue: str | None = None
    after: str | None = None
    at: float | None = None
    """When the run is due, in seconds since the epoch."""

    def __post_init__(self) -> None:
        if unknown := self.options.keys() - RunOptions.__annotations__.keys():
            known = ", ".join(RunOptions.__annotations__)
            raise InputError(f"A run has no option {min(unknown)!r}. It takes: {known}.")
        labels = {**self.options, "queue": self.queue, "after": self.after}
        for name in ("id", "conversation", "key", "group", "queue", "after"):
            if labels.get(name) is not None:
                check_label(labels[name], f"{name}=")
        if self.after and self.options.get("conversation"):
            raise InputError("A message in a conversation cannot also wait for a group.")
        if self.after and self.after == self.options.get("group"):
            raise InputError(f"A run in the group {self.after!r} cannot wait for it to end.")

    def check_nested(self) -> None:
        """Refuse the options that make no sense for a call inside another run."""
        for name in ("id", "metadata", "model", "conversation", "key", "group"):
            if self.options.get(name) is not None:
                raise InputError(
                    f"This call joins the run around it, so it takes no {name}=. "
                    "Pass detach=True to make it a run of its own."
                )

    async def first_row(
        self, db: Database, input: Any, parent: Parent | None = None, default_id: str | None = None
    ) -> tuple[RunRecord, Blob, Caps]:
        """What to create the run with. Given an `id` and no input, that may be a saved run.

        Args:
            parent: The run inside which a detached one is begun.
            default_id: In the place of a random one.
        """
        definition, run_id = self.host.definition, self.options.get("id")
        caps = caps_for(definition, self.options.get("budget"))
        if input is None and run_id and (saved := await db.read(records.find, run_id)):
            creation.check_definition(saved, definition.kind, definition.name)
            creation.check_caller(saved, self.record(Blob.of(None), parent, None))
            return saved, Blob.of(None), caps
        accepted = input if isinstance(input, Saved) else definition.accept(input)
        is_untyped_message = self.options.get("conversation") and not definition.input_codec
        if is_untyped_message and is_message_list(accepted.data):
            raise InputError(
                "A conversation has its history already, so pass only the new message. "
                "conversations.add imports earlier ones."
            )
        if self.queue is not None:
            _check_readable_by_worker(definition, accepted)
        given = Blob.of(accepted, "The input")
        return self.record(given, parent, default_id), given, caps

    def record(
        self, input: Blob, parent: Parent | None = None, default_id: str | None = None
    ) -> RunRecord:
        """The new run's row. The arguments are as for `first_row`."""
        options, host, definition = self.options, self.host, self.host.definition
        began = Options(
            needs_deps=host.deps is not None, has_hooks=bool(host.hooks), has_feed=bool(self.queue)
        )
        if isinstance(host.model, str):
            began["model"] = host.model
        elif host.model:
            began["needs_model"] = True
        if host.deps is not None and (caller := traits.of_caller(host.deps)):
            began["caller"] = caller
        if tools := callers.own_tools(definition):
            if self.queue:
                raise InputError(
                    "A tools= function depends on this caller's context variables, which a worker "
                    "does not have. Use run(), or have the tools look at ctx.metadata."
                )
            began["tools"] = tools
        if options.get("conversation"):
            digests = identity.traits_of(definition).digests
            began["definition"] = [conversations.token_of(definition), digests[identity.DEFINITION]]
        if parent:
            began["detached_from"], began["accounts"] = parent.run_id, list(parent.shared_accounts)
            began["when_spent"] = dict(parent.shared_accounts)
        if self.at is not None:
            began["due_at"] = self.at
        if trace := tracing.traceparent():
            began["trace"] = trace
        run_id = options.get("id") or default_id or secrets.token_hex(8)
        return RunRecord(
            id=run_id,
            root_id=run_id,
            name=definition.name,
            kind=definition.kind,
            input=input.hash,
            options=began,
            metadata=(parent.metadata if parent else {})
            | checked_metadata(options.get("metadata") or {}),
            queue=self.queue,
            key=options.get("key"),
            group_name=options.get("group"),
            after_group=self.after,
            conversation=options.get("conversation"),
        )


def due_time(at: datetime | timedelta | None, options: RunOptions) -> float | None:
    """The `at=` of `start`, as seconds since the epoch."""
    if at is None:
        return None
    if not isinstance(at, datetime | timedelta):
        raise InputError(f"at= takes a datetime or a timedelta, not {at!r:.80}.")
    if isinstance(at, datetime) and at.utcoffset() is None:
        raise InputError(
            f"at={at.isoformat()} has no time zone. Give it a tzinfo, or pass a timedelta from now."
        )
    if options.get("conversation"):
        raise InputError("A message that is sent with at= would hold up its conversation.")
    due = at.timestamp() if isinstance(at, datetime) else time.time() + at.total_seconds()
    if abs(due - time.time()) > _FURTHEST.total_seconds():
        raise InputError(f"at= must be within 100 years of now, not {at}.")
    return due


def caps_for(definition: Runnable, budget: Budgets) -> Caps:
    """A run's caps: those given, else its definition's, else the defaults."""
    return Caps.of(budget).filled_from(definition.caps).with_defaults()


def _check_readable_by_worker(definition: Runnable, input: Saved) -> None:
    """Raise `InputError` if it holds a class that a worker need not have loaded."""
    if (input.exact or {}).get("classes"):
        codec = definition.input_codec or UNTYPED
        modules = sorted(filter(None, {part.__module__ for part in reachable(definition)}))
        codec.store(codec.restore(input), f"The input of {definition.name!r}", modules)


def checked_metadata(metadata: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(metadata, Mapping):
        raise InputError(f"metadata= must be a dict, not {type(metadata).__name__}.")
    named = {check_label(key, "A metadata key"): value for key, value in metadata.items()}
    data: dict[str, Any] = Codec[Any]().show(named, "The metadata").data if named else {}
    if len(as_text(data).encode()) > MAX_METADATA_BYTES:
        raise InputError(f"A run's metadata is limited to {MAX_METADATA_BYTES:,} bytes of JSON.")
    return data
