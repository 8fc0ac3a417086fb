"""Agents over HTTP, for Starlette and FastAPI."""

from importlib.util import find_spec

from tenuto.errors import ConfigError

if find_spec("starlette") is None:
    raise ConfigError("tenuto.web needs its extra: pip install 'tenuto[web]'.")

from tenuto.web.dashboard import dashboard_app
from tenuto.web.following import follow_over_sse, follow_over_websocket
from tenuto.web.vercel.chat import vercel_chat
from tenuto.web.vercel.history import vercel_messages

__all__ = [
    "dashboard_app",
    "follow_over_sse",
    "follow_over_websocket",
    "vercel_chat",
    "vercel_messages",
]
