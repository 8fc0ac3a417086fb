"""The small interface between a `Model` and whatever answers for it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

from tenuto.errors import TenutoError
from tenuto.messages import Reply, Request

OnDelta = Callable[[Literal["text", "reasoning"], str], None]
"""Called on the event loop with each piece of a streamed reply."""


class CallFailed(TenutoError):
    """One attempt gave no reply. `outcome` decides what happens to its hold."""

    def __init__(
        self,
        message: str,
        outcome: Literal["unsent", "rejected", "unknown"],
        *,
        retryable: bool,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.outcome = outcome
        self.retryable = retryable
        self.retry_after = retry_after


@dataclass(frozen=True)
class Answer:
    reply: Reply
    cost: int | None
    """Nano-dollars, or None where the provider reported no usage."""


class Backend(Protocol):
    async def send(self, request: Request, on_delta: OnDelta | None) -> Reply:
        """Make exactly one attempt, streamed if `on_delta` is given. Raises `CallFailed`."""
        ...
