"""Decides whether a failed attempt may have been billed, and whether to try again."""

from pydantic_ai.exceptions import ModelAPIError, ModelQuotaExceededError

from tenuto.models.backend import CallFailed
from tenuto.models.hosted.http import Attempt
from tenuto.redaction import redact
from tenuto.values import clean_text

_PASSING = {408, 409, 425, 429}
_GATEWAY_TIMEOUTS = {504, 524}  # The gateway gave up, but the model behind it may have finished.
_LONGEST_DETAIL = 1000


def classify(error: Exception, attempt: Attempt, model: str, timeout: float) -> CallFailed:
    """Goes by what happened on the wire, whatever exception an SDK made of it."""
    if attempt.connect_error is not None:
        message = f"Could not connect to {model}: {_detail(attempt.connect_error)}"
        return CallFailed(message, "unsent", retryable=True)
    timed_out = isinstance(error, TimeoutError)
    detail = f"no full answer within {timeout:g} seconds" if timed_out else _detail(error)
    if not attempt.may_have_arrived:
        return CallFailed(f"Could not send to {model}: {detail}", "unsent", retryable=timed_out)

    worth_retrying = not isinstance(error, ModelQuotaExceededError)
    retry_after = error.retry_after if isinstance(error, ModelAPIError) else None
    status = 200 if attempt.response is None else attempt.response.status_code
    if status < 300:
        message = f"The call to {model} broke off: {detail}"
        return CallFailed(message, "unknown", retryable=worth_retrying, retry_after=retry_after)
    return CallFailed(
        f"{model} answered HTTP {status}: {detail}",
        "unknown" if status in _GATEWAY_TIMEOUTS else "rejected",
        retryable=worth_retrying and (status in _PASSING or status >= 500),
        retry_after=retry_after,
    )


def _detail(error: Exception) -> str:
    body = error.body if isinstance(error, ModelAPIError) else None
    while isinstance(body, dict) and (inner := body.get("error") or body.get("message")):
        body = inner
    text = body if isinstance(body, str) and body else str(error) or type(error).__name__
    # Shortening first could leave half a key unrecognised.
    return clean_text(redact(text)[:_LONGEST_DETAIL])
