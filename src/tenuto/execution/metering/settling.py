"""Booking an attempt that has ended, whether at a model or at a priced tool."""

from collections.abc import Callable

from sqlalchemy import Connection

from tenuto.events import ThresholdCrossed
from tenuto.execution.halts import Stopped
from tenuto.execution.scope import Scope
from tenuto.journal.runs import calls
from tenuto.nodes import Node


async def book(
    scope: Scope, call: Node, report: Callable[[Connection], None] | None = None
) -> None:
    """Save the call's cost in place of its hold, and announce the events that follow from it."""
    events = await scope.walk.write(calls.close_call, call, report)
    if events is None:
        raise Stopped
    scope.publish(*events)
    if any(isinstance(event, ThresholdCrossed) for event in events):
        scope.walk.dispatcher.wake()
