"""Every error that Tenuto raises on purpose."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tenuto.runs.run import Run


class TenutoError(Exception):
    """Its message names the cause and, where there is one, the fix."""


class ConfigError(TenutoError, ValueError):
    """A definition or setting cannot work as written."""


class InputError(TenutoError, ValueError):
    """A value given to a run is refused."""


class AnswerRefused(InputError):
    """An answer does not fit its wait, or comes too late."""


class RunNotFound(TenutoError, LookupError):
    """No run has this id."""


class DefinitionChanged(TenutoError):
    """The code no longer matches what a run has already done. The run is left as it was."""


class DatabaseError(TenutoError):
    """The database cannot be opened or reached."""


class ToolError(TenutoError):
    """Raise this in a tool to tell the model what went wrong, without failing the run."""


class LimitReached(TenutoError):
    """An agent used up one of its own limits without giving an answer."""


class WaitTimedOut(TenutoError):
    """A wait with no default answer reached its deadline."""


class ModelError(TenutoError):
    """No model answered, after every retry and failover."""


class RunError(TenutoError):
    """A run is not in the state that the caller needs.

    Args:
        message: What is wrong.
        run: The run in question, kept as `run`.
    """

    def __init__(self, message: str, run: Run[Any]) -> None:
        super().__init__(message)
        self.run = run


class RunFailed(RunError):
    """The run failed. What it finished is saved, and `run.retry()` goes on from there."""


class BudgetExceeded(RunFailed):
    """The next call could have passed a cap, so it was not sent."""
