"""How the clouds, and OpenAI's flex tier, differ from the plain formats in shape and in price."""

import base64
import json
import re
from decimal import Decimal
from types import SimpleNamespace
from typing import Any

from . import anthropic, converse
from .billing import Outcome
from .rules import Event, require
from .script import Seen

DEPLOYMENTS = {
    "prod-chat": "gpt-5.4-mini",
    "prod-claude": "claude-haiku-4-5",
    "prod-phi": "phi-4",
    "claude-haiku-4-5@20251001": "claude-haiku-4-5",
    "global.anthropic.claude-haiku-4-5-20251001-v1:0": "claude-haiku-4-5",
    "us.anthropic.claude-haiku-4-5-20251001-v1:0": "claude-haiku-4-5",
    "us.amazon.nova-pro-v1:0": "amazon.nova-pro-v1:0",
}
"""The model that answers to each name. Those on Azure are in a data zone."""
TOKEN_ROUTE = "/entra/token"
ENTRA_TOKEN = {"access_token": "dummy-entra-token", "expires_on": "9999999999"}

_DEARER = re.compile(r"^/azure/|^/model/us\.anthropic|/locations/(?!global)")


def wire_for(path: str) -> Any:
    """The format of a route that only a cloud has."""
    if path.startswith("/model/"):
        return converse if "/converse" in path else _BEDROCK_CLAUDE
    return _VERTEX_CLAUDE if "/publishers/anthropic/" in path else None


def surcharge(path: str) -> Decimal:
    return Decimal("1.1" if _DEARER.search(path) else 1)


def in_flex_tier(wire: Any) -> Any:
    """One of OpenAI's formats, with replies that say that the flex tier served them."""

    def stream(outcome: Outcome):
        for event in wire.stream(outcome):
            if isinstance(event.data, dict):
                event.data.get("response", event.data)["service_tier"] = "flex"
            yield event

    def write(outcome: Outcome) -> dict:
        return {**wire.write(outcome), "service_tier": "flex"}

    return SimpleNamespace(write=write, stream=stream)


def _read_claude(model: str, path: str, body: dict, **implied: Any) -> Seen:
    require("anthropic_version" in body, "anthropic_version: Field required")
    for name in "model", "service_tier", "inference_geo":
        require(name not in body, f"{name}: Extra inputs are not permitted")
    return anthropic.read(path, {**body, "model": model, **implied})


def _read_bedrock(path: str, body: dict) -> Seen:
    return _read_claude(converse.model_in(path), path, body, stream=path.endswith("-stream"))


def _frame_claude(event: Event) -> bytes:
    data = base64.b64encode(json.dumps(event.data).encode()).decode()
    return converse.frame(Event({"bytes": data}, "chunk"))


_BEDROCK_CLAUDE = SimpleNamespace(
    read=_read_bedrock,
    write=anthropic.write,
    stream=anthropic.stream,
    frame=_frame_claude,
    error=converse.error,
)
_VERTEX_CLAUDE = SimpleNamespace(
    read=lambda path, body: _read_claude(re.split("[/:]", path)[-2], path, body),
    write=anthropic.write,
    stream=anthropic.stream,
    error=anthropic.error,
)
