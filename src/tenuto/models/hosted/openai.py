"""OpenAI's two formats, Ollama and other compatible servers."""

import os
from typing import Any
from urllib.parse import urlsplit

from openai import AsyncOpenAI, omit
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.profiles.openai import OpenAIModelProfile
from pydantic_ai.providers.ollama import OllamaProvider
from pydantic_ai.providers.openai import OpenAIProvider

from tenuto.models.hosted.dialect import Dialect
from tenuto.models.hosted.http import OneSendClient
from tenuto.models.providers import OLLAMA, OPENAI, OPENAI_CHAT, Provider

# Left to itself, an account may default to a dearer tier.
_STANDARD_TIER = {"service_tier": "default"}


def openai_dialect(provider: Provider, name: str, url: str, key: str | None) -> Dialect:
    if provider is OLLAMA and not urlsplit(url).path.strip("/"):
        url = f"{url.rstrip('/')}/v1"
    key = key or "none"  # Given no key, the SDK would take OpenAI's from the environment.
    client = AsyncOpenAI(
        base_url=url,
        api_key=key,
        default_headers=None if provider.vendor else _without_openai_credentials(key),
        http_client=OneSendClient(),
        max_retries=0,
    )
    if provider is OPENAI:
        _ = client.responses  # Imported on first use, which would stall the event loop.
        model = OpenAIResponsesModel(name, provider=OpenAIProvider(openai_client=client))
        return Dialect(model, _STANDARD_TIER, counts="request")

    _send_messages_as_they_are(client.chat.completions)
    # Otherwise a stream that was cut reads as one that finished.
    profile = OpenAIModelProfile(openai_chat_streaming_requires_finish_reason=True)
    if provider is OPENAI_CHAT:
        chat = OpenAIChatModel(name, provider=OpenAIProvider(openai_client=client), profile=profile)
        return Dialect(chat, _STANDARD_TIER)

    # Many servers silently ignore `max_completion_tokens`. One that dislikes `max_tokens` says so.
    profile["openai_chat_supports_max_completion_tokens"] = False
    if provider is OLLAMA:
        chat = OpenAIChatModel(name, provider=OllamaProvider(openai_client=client), profile=profile)
        return Dialect(chat, obeys_tool_choice=False)
    profile["openai_chat_supports_allowed_tools"] = False
    profile["openai_supports_strict_tool_definition"] = False
    return Dialect(
        OpenAIChatModel(name, provider=OpenAIProvider(openai_client=client), profile=profile)
    )


def _without_openai_credentials(key: str) -> dict[str, Any]:
    """Cancels the headers that the SDK takes from the environment, which are meant for OpenAI."""
    custom = os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()
    names = [
        "OpenAI-Organization",
        "OpenAI-Project",
        *(h.partition(":")[0].strip() for h in custom),
    ]
    omitted = {name: omit for name in names if name and name.lower() != "authorization"}
    return {**omitted, "Authorization": f"Bearer {key}"}


def _send_messages_as_they_are(completions: Any) -> None:
    """The SDK walks the whole history against its types on every call, but not `extra_body`."""
    create = completions.create

    def create_directly(*, messages: Any, extra_body: Any = None, **arguments: Any) -> Any:
        body = {**(extra_body or {}), "messages": messages}
        return create(messages=[], extra_body=body, **arguments)

    completions.create = create_directly
