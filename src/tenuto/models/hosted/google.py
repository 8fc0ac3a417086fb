"""Google's Gemini API."""

from collections.abc import Callable
from typing import Any

from pydantic_ai.models.google import GoogleModel
from pydantic_ai.providers.google import GoogleProvider

from tenuto.models.hosted.dialect import Dialect
from tenuto.models.hosted.http import OneSendClient

_ONE_HOP = {"automatic_continuation": False, "automatic_function_calling": {"disable": True}}


def google_dialect(name: str, url: str, key: str | None) -> Dialect:
    provider = GoogleProvider(api_key=key, base_url=url, http_client=OneSendClient())
    # The SDK continues a long reply by itself and bills each hop. The layer has no setting for it.
    models = provider.client.aio.models
    for method in ("generate_content", "generate_content_stream"):
        setattr(models, method, _in_one_hop(getattr(models, method)))
    model = GoogleModel(name, provider=provider)
    return Dialect(model, {"service_tier": "default"}, counts="messages")


def _in_one_hop(generate: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *, config, **arguments: generate(config={**config, **_ONE_HOP}, **arguments)
