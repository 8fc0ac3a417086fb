"""The options with which a run begins, checked and turned into its first row."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypedDict

from tenuto.checks import check_label
from tenuto.errors import InputError
from tenuto.execution import tracing
from tenuto.execution.concurrency.processes import Parent
from tenuto.execution.host import Host
from tenuto.execution.nested import callers, identity
from tenuto.journal.runs.records import Options, RunRecord
from tenuto.nodes import Blob, kinds
from tenuto.pricing.limits import DEFAULT_CAPS, Budgets, Caps
from tenuto.values import Codec, as_text, traits

if TYPE_CHECKING:
    from tenuto.models.model import Model

MAX_METADATA_BYTES = 64_000


class RunOptions(TypedDict, total=False):
    id: str | None
    """The same id again continues, follows or returns that run."""
    budget: Budgets
    deps: Any
    metadata: Mapping[str, Any] | None
    model: "str | Model | None"
    """Stands in for the model of every agent in the run."""
    conversation: str | None
    key: str | None
    """While a run with this key is unfinished, that run is used instead of a new one."""
    group: str | None
    step: str | None
    """The name by which a replay finds a nested call."""
    detach: bool
    """Inside another run, be a separate one that keeps only its shared budgets and metadata."""


@dataclass(frozen=True)
class Launch:
    options: RunOptions
    queue: str | None = None
    after: str | None = None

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
        for name in ("id", "metadata", "model", "conversation", "key", "group"):
            if self.options.get(name) is not None:
                raise InputError(
                    f"This call joins the run around it, so it takes no {name}=. "
                    "Pass detach=True to make it a run of its own."
                )

    def caps(self, host: Host) -> Caps:
        given = Caps.of(self.options.get("budget"))
        return given.filled_from(host.definition.caps).filled_from(DEFAULT_CAPS)

    def record(
        self, host: Host, input: Blob, parent: Parent | None = None, default_id: str | None = None
    ) -> RunRecord:
        options, definition = self.options, host.definition
        if options.get("conversation") and definition.kind != kinds.AGENT:
            raise InputError("Only an agent can hold a conversation.")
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
            began["definition"] = [definition.token, digests[identity.DEFINITION]]
        if parent:
            began["detached_from"], began["accounts"] = parent.run_id, list(parent.shared_accounts)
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
            | _checked_metadata(options.get("metadata") or {}),
            queue=self.queue,
            key=options.get("key"),
            group_name=options.get("group"),
            after_group=self.after,
            conversation=options.get("conversation"),
        )


def _checked_metadata(metadata: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(metadata, Mapping):
        raise InputError(f"metadata= must be a dict, not {type(metadata).__name__}.")
    named = {check_label(key, "A metadata key"): value for key, value in metadata.items()}
    data: dict[str, Any] = Codec[Any]().show(named, "The metadata").data if named else {}
    if len(as_text(data).encode()) > MAX_METADATA_BYTES:
        raise InputError(f"A run's metadata is limited to {MAX_METADATA_BYTES:,} bytes of JSON.")
    return data
