"""What streams and hooks report as a run goes on."""

from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Any, Literal, cast

from pydantic import Discriminator, Field

from tenuto.usage import Usage
from tenuto.values import Codec

if TYPE_CHECKING:
    from tenuto.runs.run import Run

    _Run = Run[Any]
else:
    _Run = Any

RunStatus = Literal["queued", "running", "waiting", "completed", "failed", "cancelled"]
WaitKind = Literal["approval", "outcome", "human", "event", "sleep", "budget"]


@dataclass(frozen=True, kw_only=True)
class BaseEvent:
    """What every event has. Each also has a `type`, which names it in JSON."""

    path: str = ""
    """The node that this is about. The root's path is empty."""
    cursor: int = field(default=0, compare=False)
    """Where a followed run had got to. Pass it to `run.follow(after=...)` to go on from here."""


@dataclass(frozen=True, kw_only=True)
class RunStarted(BaseEvent):
    """The run has begun."""

    type: Literal["started"] = "started"


@dataclass(frozen=True, kw_only=True)
class RunResumed(BaseEvent):
    """The run goes on, after a wait, a retry or a crash."""

    type: Literal["resumed"] = "resumed"


@dataclass(frozen=True, kw_only=True)
class StepStarted(BaseEvent):
    """A workflow's step, a sub-agent or a nested call has begun. `kind` is its node's."""

    name: str
    kind: str
    type: Literal["step_started"] = "step_started"


@dataclass(frozen=True, kw_only=True)
class StepFinished(BaseEvent):
    """What `StepStarted` announced has ended. `error` says why, if it failed."""

    name: str
    kind: str
    error: str | None = None
    type: Literal["step_finished"] = "step_finished"


@dataclass(frozen=True, kw_only=True)
class TextDelta(BaseEvent):
    """More of the text that this agent's model is writing."""

    agent: str
    text: str
    type: Literal["text"] = "text"


@dataclass(frozen=True, kw_only=True)
class ReasoningDelta(BaseEvent):
    """More of the reasoning that this agent's model shows."""

    agent: str
    text: str
    type: Literal["reasoning"] = "reasoning"


@dataclass(frozen=True, kw_only=True)
class PartialOutput(BaseEvent):
    """The structured answer so far of the agent at this path. It replaces the one before."""

    agent: str
    value: Any = None
    """JSON data that is not yet validated, and may lack any field. None withdraws the last."""
    edit: Annotated[tuple[int, str] | None, Field(exclude_if=lambda edit: edit is None)] = field(
        default=None, repr=False
    )
    """None for a reader. Stored in place of `value`: how much of its JSON stays, and the rest."""
    type: Literal["partial_output"] = "partial_output"


@dataclass(frozen=True, kw_only=True)
class Retracted(BaseEvent):
    """The attempt at this path broke off. Drop the text and reasoning that it streamed."""

    type: Literal["retracted"] = "retracted"


@dataclass(frozen=True, kw_only=True)
class ToolCalled(BaseEvent):
    """A model has called the tool with this name."""

    name: str
    arguments: Any
    type: Literal["tool_call"] = "tool_call"


@dataclass(frozen=True, kw_only=True)
class ToolProgress(BaseEvent):
    """The tool or step with this name has said how far it has got, by `ctx.report`."""

    name: str
    text: str
    done: float | None = None
    total: float | None = None
    type: Literal["tool_progress"] = "tool_progress"


@dataclass(frozen=True, kw_only=True)
class ToolReturned(BaseEvent):
    """A tool's result, at the path of its call. A preliminary one is a sub-agent's text so far."""

    name: str
    content: Any
    is_error: bool = False
    preliminary: bool = False
    type: Literal["tool_result"] = "tool_result"


@dataclass(frozen=True, kw_only=True)
class Steered(BaseEvent):
    """This agent has taken a message from `run.steer`, which its next request carries."""

    agent: str
    text: str
    by: str | None = None
    type: Literal["steered"] = "steered"


@dataclass(frozen=True, kw_only=True)
class HandedOff(BaseEvent):
    """This agent has handed the conversation to the one named `to`, which speaks from here on."""

    agent: str
    to: str
    type: Literal["handoff"] = "handoff"


@dataclass(frozen=True, kw_only=True)
class WaitOpened(BaseEvent):
    """The run needs an answer, or sleeps. The fields are those of `Wait`."""

    wait_id: str
    kind: WaitKind
    name: str
    reason: str
    arguments: dict[str, Any] | None = None
    deadline: datetime | None = None
    type: Literal["waiting"] = "waiting"


@dataclass(frozen=True, kw_only=True)
class CostBooked(BaseEvent):
    """A model call or a tool has been paid for. If `estimated`, its hold stands for its price."""

    model: str
    """For a priced tool, `tool:` and its name."""
    usd: Decimal
    usage: Usage
    estimated: bool = False
    type: Literal["cost"] = "cost"


@dataclass(frozen=True, kw_only=True)
class ThresholdCrossed(BaseEvent):
    """Spending has passed this share of a cap. `budget` names a shared one, or is None."""

    budget: str | None
    percent: int
    spent: Decimal
    cap: Decimal
    type: Literal["budget_threshold"] = "budget_threshold"


@dataclass(frozen=True, kw_only=True)
class RunEnded(BaseEvent):
    """The last event of a stream: the run is over, or can go no further until it is answered."""

    status: RunStatus
    error: str | None = None
    run: Annotated[_Run, Field(exclude=True)] = field(
        default=cast(_Run, None), repr=False, compare=False
    )
    """The run as it then stood. Only streams have it: a hook gets None."""
    type: Literal["end"] = "end"


Event = (
    RunStarted
    | RunResumed
    | StepStarted
    | StepFinished
    | TextDelta
    | ReasoningDelta
    | PartialOutput
    | Retracted
    | ToolCalled
    | ToolProgress
    | ToolReturned
    | Steered
    | HandedOff
    | WaitOpened
    | CostBooked
    | ThresholdCrossed
    | RunEnded
)

EVENTS: Codec[Event] = Codec(Annotated[Event, Discriminator("type")])
