"""Anthropic's Messages API."""

import re
from collections.abc import Mapping
from typing import Any

from anthropic import AsyncAnthropic
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider

from tenuto.models.hosted.dialect import Dialect
from tenuto.models.hosted.http import OneSendClient

_REGION = re.compile(rb'"inference_geo":\s*"(\w+)"')


def anthropic_dialect(name: str, url: str, key: str | None, options: Mapping[str, Any]) -> Dialect:
    http = OneSendClient(keep_body=True)
    client = AsyncAnthropic(base_url=url, api_key=key, http_client=http, max_retries=0)
    _ = client.beta.messages  # Imported on first use, which would stall the event loop.
    model = AnthropicModel(name, provider=AnthropicProvider(anthropic_client=client))
    settings: dict[str, Any] = {"service_tier": "default"}
    thinking = _thinking(model.profile, options)
    if model.profile.get("anthropic_binds_thinking_blocks") and thinking.get("type") == "adaptive":
        # After a prompt edit the API would reject older thinking, and the layer would send again.
        binding = {"prefix_mismatch_behavior": "drop_block"}
        settings["anthropic_thinking"] = {**thinking, "block_binding": binding}
    return Dialect(model, settings, counts="request", is_regional=_ran_in_the_us)


def _thinking(profile: Mapping[str, Any], options: Mapping[str, Any]) -> Mapping[str, Any]:
    """What the options come to on a model with adaptive thinking."""
    if options.get("anthropic_thinking"):
        return dict(options["anthropic_thinking"])
    wanted = options.get("thinking", profile.get("thinking_enabled_by_default"))
    if not (wanted or profile.get("thinking_always_enabled")):
        return {}
    summarized = options.get("thinking_summary", options.get("thinking"))
    display = options.get("anthropic_thinking_display", "summarized" if summarized else None)
    return {"type": "adaptive", "display": display} if display else {"type": "adaptive"}


def _ran_in_the_us(body: bytes) -> bool:
    """A workspace can default to this dearer region, which the layer then does not report."""
    return _REGION.findall(body)[-1:] == [b"us"]
