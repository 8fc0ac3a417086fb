"""The ways in which a node ends without a result."""

from collections.abc import Iterable

from tenuto.errors import TenutoError
from tenuto.nodes import Failure, Node


class Halt(BaseException):
    """Unwinds the walk and leaves its nodes to be continued. `except Exception` lets it pass."""


class Waiting(Halt):
    """A wait has no answer yet."""


class Delegated(Waiting):
    """A worker has, or will take, a queued branch."""


class OverBudget(Halt):
    def __init__(self, message: str, account: str, path: str) -> None:
        super().__init__(message)
        self.error = Failure(type="BudgetExceeded", message=message, path=path, account=account)


class Changed(Halt):
    """The code does not match what the run has done."""


class Stopped(Halt):
    """This process is to go no further: it is shutting down, or the run is no longer its own."""


class Aborted(Stopped):
    """Work under way was broken off, so its outcome is unknown."""


class HaltedInThread(TenutoError):
    """Stands for a `Halt` in a plain thread, whose code must survive it to report back."""

    def __str__(self) -> str:
        return "The run that this thread works for is stopping or has to wait."


class NodeFailed(Exception):
    """A child's failure, on its way up. A replay raises the same one."""

    def __init__(self, node: Node) -> None:
        assert node.error is not None
        super().__init__(node.error["message"])
        self.node = node
        self.error: Failure = node.error


# A run must outlast its queued branches, so `Delegated` outranks a failure.
_URGENCY = (Stopped, Changed, Delegated, Exception, OverBudget, Waiting)


def most_urgent(errors: Iterable[BaseException]) -> BaseException:
    """Which of several concurrent endings the parent takes on."""

    def rank(error: BaseException) -> int:
        return next((i for i, kind in enumerate(_URGENCY) if isinstance(error, kind)), -1)

    return min(errors, key=rank)
