"""The metered call: hold its worst-case price, send it once, and settle what it cost."""

from tenuto.execution.metering.requests import LastCall, MeteredResult, ModelRequest
from tenuto.execution.metering.sending import send_metered

__all__ = ["LastCall", "MeteredResult", "ModelRequest", "send_metered"]
