"""The dashboard on its own, for the person at this machine."""

import secrets
import socket
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import uvicorn
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from tenuto.errors import ConfigError
from tenuto.runs.definition import Definition
from tenuto.web.dashboard.app import dashboard_app

_LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class LocalAccess:
    """The `authenticate` of `tenuto ui`. It trades the token in the first address for a cookie."""

    user: str
    port: int
    token: str | None = field(repr=False)
    _session: str = field(default_factory=secrets.token_urlsafe, repr=False)

    @property
    def address(self) -> str:
        return f"http://{_LOOPBACK}:{self.port}/" + (f"?token={self.token}" if self.token else "")

    def __call__(self, request: Request) -> str | Response:
        # Any other name is a site that has pointed its own DNS here. A tunnel may change the port.
        if request.headers.get("host", "").partition(":")[0] not in (_LOOPBACK, "localhost"):
            raise HTTPException(400, f"This dashboard answers only as {_LOOPBACK} or localhost.")
        if self.token is None:
            return self.user
        cookie = f"tenuto_{self.port}"
        if _matches(request.query_params.get("token"), self.token):
            response = RedirectResponse(str(request.url.remove_query_params("token")), 303)
            response.set_cookie(cookie, self._session, httponly=True, samesite="lax")
            return response
        if not _matches(request.cookies.get(cookie), self._session):
            raise HTTPException(403, "Open the address that tenuto ui printed. It holds the token.")
        return self.user


def listen(port: int) -> socket.socket:
    """A listening socket on the loopback address. Raises `ConfigError` if the port is taken."""
    try:
        listener = socket.create_server((_LOOPBACK, port))
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on port {port}: {error.strerror}. Choose another with --port."
        ) from None
    # Connections inherit this. Without it, a small page waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def server(access: LocalAccess, definitions: Iterable[Definition[Any]]) -> uvicorn.Server:
    app = dashboard_app(authenticate=access, definitions=definitions)
    # An access log would hold the token.
    config = uvicorn.Config(
        app, access_log=False, log_level="warning", proxy_headers=False, ws="none"
    )
    return uvicorn.Server(config)


def _matches(given: str | None, secret: str) -> bool:
    return secrets.compare_digest((given or "").encode(), secret.encode())
