"""Sorting a failed call: it never ran, it was answered with an error, or nobody knows."""

import re

import httpx2
from mcp import MCPError, types
from mcp.client.auth import OAuthFlowError
from mcp.client.oauth import OAuthError
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from pydantic import ValidationError

from tenuto.errors import TenutoError, ToolError
from tenuto.mcp.requests import Request
from tenuto.redaction import redact
from tenuto.values import explain

_UNSENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout)
_LONGEST_PAUSE = 10
# The SDK makes up these errors where it has no answer, and gives them no class of their own.
_ONLY_A_STATUS = ("Server returned an error response", "Not Found", "Session terminated")
_NO_ANSWER = re.compile(
    "Connection closed|SSE stream|Failed to parse (SSE message|JSON response)"
    "|Unexpected content type|server answered a request with 202"
)


class NeverRan(TenutoError):
    """The request did not reach its tool, so it is safe to send again."""

    def __init__(self, cause: str, *, pause: float | None = 0, renew: bool = False) -> None:
        super().__init__(cause)
        self.pause = pause
        """The seconds to let pass before another try. None if that would be of no use."""
        self.renew = renew
        """Whether another try needs a new session."""


class InDoubt(TenutoError):
    """The tool may have acted, and has left no result."""


def sort(error: BaseException, request: Request) -> NeverRan | ToolError | InDoubt:
    """What the SDK's error says of the call. A `ToolError` is the server's own answer."""
    error, response = innermost(error), request.response
    cause, status = cause_of(error, request), response.status_code if response else 0
    if status in (401, 403, 407) or (isinstance(error, OAuthError | OAuthFlowError) and not status):
        return NeverRan(cause, pause=None)
    if isinstance(error, ValidationError):
        return ToolError(f"The tool ran, but its result cannot be read: {explain(error, 3)}.")
    if not isinstance(error, MCPError):
        return InDoubt(cause)
    if isinstance(error.__cause__, _UNSENT) and not 200 <= status < 300:
        return NeverRan(cause, pause=0.5, renew=True)
    if isinstance(error, SessionNotFoundError) or _is_session_refused(error, response):
        return NeverRan(cause, renew=True)
    if response and status == 429:
        after = response.headers.get("Retry-After", "")
        seconds = int(after) if after.isdecimal() else 1
        return NeverRan(cause, pause=seconds if seconds <= _LONGEST_PAUSE else None)
    if error.code == types.HEADER_MISMATCH:
        return NeverRan(cause)
    if status >= 400 and error.message in _ONLY_A_STATUS:
        # A gateway may give up on a call that the server goes on with.
        is_unknown = status >= 500 or status in (408, 499)
        return InDoubt(cause) if is_unknown else NeverRan(cause, pause=None)
    is_lost = isinstance(error, ConnectionClosedError) or error.code == types.REQUEST_TIMEOUT
    if is_lost or _NO_ANSWER.match(error.message):
        return InDoubt(cause)
    return ToolError(redact(error.message))


def _is_session_refused(error: MCPError, response: httpx2.Response | None) -> bool:
    """Many servers answer a forgotten session with 400, where the protocol has 404."""
    if not response or response.status_code != 400:
        return False
    is_named = "session" in error.message.lower() or error.message in _ONLY_A_STATUS
    return is_named and "mcp-session-id" in response.request.headers


def cause_of(error: BaseException, request: Request) -> str:
    """Why a request failed, with the HTTP status that the SDK's message leaves out."""
    error, response = innermost(error), request.response
    text = str(error) or type(error).__name__
    if response is None or not response.is_error:
        return redact(text)
    parts = [f"HTTP {response.status_code} {response.reason_phrase}"]
    if challenge := response.headers.get("WWW-Authenticate"):
        said = re.findall(r'\b(?:error|error_description|scope)="([^"]*)"', challenge)
        parts += [f"({', '.join(said)})"] if said else []
    if text not in _ONLY_A_STATUS:
        parts.append(f"({text})")
    is_denied = response.status_code in (401, 403)
    advice = ". Check the credentials in headers= or auth=" if is_denied else ""
    return redact(" ".join(parts)) + advice


def innermost(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
