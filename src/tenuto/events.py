"""What streams and hooks report as a run goes on."""

from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field

from tenuto.usage import Usage
from tenuto.values import Codec

RunStatus = Literal["queued", "running", "waiting", "completed", "failed", "cancelled"]
WaitKind = Literal["approval", "outcome", "human", "event", "sleep"]


@dataclass(frozen=True, kw_only=True)
class BaseEvent:
    path: str = ""
    """The node that this is about. The root's path is empty."""
    cursor: int = field(default=0, compare=False)
    """Where a followed run had got to. Pass it to `run.follow(after=...)` to go on from here."""


@dataclass(frozen=True, kw_only=True)
class RunStarted(BaseEvent):
    type: Literal["started"] = "started"


@dataclass(frozen=True, kw_only=True)
class RunResumed(BaseEvent):
    type: Literal["resumed"] = "resumed"


@dataclass(frozen=True, kw_only=True)
class StepStarted(BaseEvent):
    name: str
    kind: str
    type: Literal["step_started"] = "step_started"


@dataclass(frozen=True, kw_only=True)
class StepFinished(BaseEvent):
    name: str
    kind: str
    error: str | None = None
    type: Literal["step_finished"] = "step_finished"


@dataclass(frozen=True, kw_only=True)
class TextDelta(BaseEvent):
    agent: str
    text: str
    type: Literal["text"] = "text"


@dataclass(frozen=True, kw_only=True)
class ReasoningDelta(BaseEvent):
    agent: str
    text: str
    type: Literal["reasoning"] = "reasoning"


@dataclass(frozen=True, kw_only=True)
class Retracted(BaseEvent):
    """The attempt at this path broke off. Drop the text and reasoning that it streamed."""

    type: Literal["retracted"] = "retracted"


@dataclass(frozen=True, kw_only=True)
class ToolCalled(BaseEvent):
    name: str
    arguments: Any
    type: Literal["tool_call"] = "tool_call"


@dataclass(frozen=True, kw_only=True)
class ToolReturned(BaseEvent):
    """Has the path of its call. A preliminary one holds a sub-agent's text so far."""

    name: str
    content: Any
    is_error: bool = False
    preliminary: bool = False
    type: Literal["tool_result"] = "tool_result"


@dataclass(frozen=True, kw_only=True)
class WaitOpened(BaseEvent):
    wait_id: str
    kind: WaitKind
    name: str
    reason: str
    arguments: dict[str, Any] | None = None
    deadline: datetime | None = None
    type: Literal["waiting"] = "waiting"


@dataclass(frozen=True, kw_only=True)
class CostBooked(BaseEvent):
    model: str
    usd: Decimal
    usage: Usage
    estimated: bool = False
    type: Literal["cost"] = "cost"


@dataclass(frozen=True, kw_only=True)
class ThresholdCrossed(BaseEvent):
    """`budget` is a shared budget's name, or None for the run's own."""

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
    run: Annotated[Any, Field(exclude=True)] = field(default=None, repr=False, compare=False)
    """The `Run`. Hooks do not get it."""
    type: Literal["end"] = "end"


Event = (
    RunStarted
    | RunResumed
    | StepStarted
    | StepFinished
    | TextDelta
    | ReasoningDelta
    | Retracted
    | ToolCalled
    | ToolReturned
    | WaitOpened
    | CostBooked
    | ThresholdCrossed
    | RunEnded
)

EVENTS: Codec[Event] = Codec(Annotated[Event, Discriminator("type")])
