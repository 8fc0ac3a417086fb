"""Exceptions as the records that the journal keeps of them."""

import traceback
from collections.abc import Iterator

from tenuto.errors import RunFailed, TenutoError
from tenuto.execution.halts import NodeFailed, OverBudget
from tenuto.nodes import Failure
from tenuto.redaction import redact, redact_certain
from tenuto.values import clean_text

_LONGEST_TEXT = 8000


def describe(error: BaseException, path: str) -> Failure:
    """A child's failure keeps its type, message and origin all the way up."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    if isinstance(error, RunFailed) and isinstance(error.__context__, NodeFailed):
        error = error.__context__
    if isinstance(error, NodeFailed | OverBudget):
        child = error.error
        return Failure(type=child["type"], message=child["message"], path=child["path"])
    name = type(error).__name__
    if isinstance(error, TenutoError):
        return Failure(type=name, message=safe(str(error)), path=path)
    message = f"{name}: {error}".removesuffix(": ")
    trace = redact("".join(traceback.format_exception(error)))[-_LONGEST_TEXT:]
    return Failure(type=name, message=safe(message), path=path, traceback=safe(trace))


def safe(text: str) -> str:
    return _storable(redact(text))


def for_model(text: str) -> str:
    """A `ToolError`'s message. The model acts on it, so ids that only look secret must stay."""
    return _storable(redact_certain(text))


def chain(error: BaseException) -> Iterator[BaseException]:
    """This exception and every one that led to it."""
    stack: list[BaseException | None] = [error]
    seen: set[int] = set()
    while stack:
        if (link := stack.pop()) is not None and id(link) not in seen:
            seen.add(id(link))
            yield link
            stack += [link.__context__, link.__cause__, *_members(link)]


def origin(error: BaseException) -> BaseException | None:
    """The user's own exception, without the wrappers that carried it up."""
    found: BaseException | None = error
    while isinstance(found, NodeFailed | RunFailed):
        found = found.__cause__
    return found if isinstance(found, Exception) else None


def _storable(text: str) -> str:
    return clean_text(text[:_LONGEST_TEXT]).replace("\0", "\ufffd")


def _members(error: BaseException) -> tuple[BaseException, ...]:
    return error.exceptions if isinstance(error, BaseExceptionGroup) else ()
