"""OpenAI's two formats, Ollama and other compatible servers."""

from urllib.parse import urlsplit

from openai import AsyncOpenAI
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
    # Given no key, the SDK would take OpenAI's from the environment.
    client = AsyncOpenAI(
        base_url=url, api_key=key or "none", http_client=OneSendClient(), max_retries=0
    )
    if provider is OPENAI:
        _ = client.responses  # Imported on first use, which would stall the event loop.
        model = OpenAIResponsesModel(name, provider=OpenAIProvider(openai_client=client))
        return Dialect(model, _STANDARD_TIER, counts="request")

    _ = client.chat.completions
    # Otherwise a stream that was cut reads as one that finished.
    profile = OpenAIModelProfile(openai_chat_streaming_requires_finish_reason=True)
    if provider is OPENAI_CHAT:
        chat = OpenAIChatModel(name, provider=OpenAIProvider(openai_client=client), profile=profile)
        return Dialect(chat, _STANDARD_TIER)

    client.organization = client.project = None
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
