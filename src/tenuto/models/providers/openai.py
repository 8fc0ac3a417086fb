"""`openai:` and `openai-chat:` models, and the use of OpenAI's SDK that other providers share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tenuto.models.providers.base import STANDARD_TIER, ChatClient, Endpoint, Provider

if TYPE_CHECKING:
    from pydantic_ai.embeddings import EmbeddingModel
    from pydantic_ai.models import Model
    from pydantic_ai.profiles.openai import OpenAIModelProfile
    from pydantic_ai.providers import Provider as Connection


def connect(endpoint: Endpoint, headers: Mapping[str, Any] | None = None) -> Connection[Any]:
    """Pydantic AI's provider object, around an SDK client that never retries."""
    from openai import AsyncOpenAI
    from pydantic_ai.providers.openai import OpenAIProvider

    sdk = AsyncOpenAI(
        base_url=endpoint.url,
        api_key=endpoint.key or "none",  # Given no key, the SDK takes OPENAI_API_KEY.
        default_headers=headers,
        http_client=endpoint.http,
        max_retries=0,
    )
    return OpenAIProvider(openai_client=sdk)


def chat_model(name: str, connection: Connection[Any], profile: OpenAIModelProfile) -> Model[Any]:
    """A model that speaks Chat Completions. `profile` overrides Pydantic AI's view of it."""
    from pydantic_ai.models.openai import OpenAIChatModel

    _send_messages_as_they_are(connection.client.chat.completions)
    # Otherwise a stream that was cut reads as one that finished.
    profile = {**profile, "openai_chat_streaming_requires_finish_reason": True}
    return OpenAIChatModel(name, provider=connection, profile=profile)


def _send_messages_as_they_are(completions: Any) -> None:
    """Patch `create` to pass the messages in `extra_body`, which the SDK sends untouched.

    It otherwise walks the whole history against its types on every call. Skipping that saves 9% of
    all CPU in a run of 20 turns, and 16% in one of 100.
    """
    create = completions.create

    def create_directly(*, messages: Any, extra_body: Any = None, **arguments: Any) -> Any:
        body = {**(extra_body or {}), "messages": messages}
        return create(messages=[], extra_body=body, **arguments)

    completions.create = create_directly


def embedding_model(name: str, connection: Connection[Any]) -> EmbeddingModel:
    """A model that speaks OpenAI's embeddings API."""
    from pydantic_ai.embeddings.openai import OpenAIEmbeddingModel

    _ = connection.client.embeddings  # Imported on first use, which would stall the event loop.
    return OpenAIEmbeddingModel(name, provider=connection)


def _open_responses(endpoint: Endpoint, options: Mapping[str, Any]) -> ChatClient:
    from pydantic_ai.models.openai import OpenAIResponsesModel

    connection = connect(endpoint)
    _ = connection.client.responses  # Imported on first use, which would stall the event loop.
    model = OpenAIResponsesModel(endpoint.model, provider=connection)
    return ChatClient(model, STANDARD_TIER, counts="request")


def _open_chat(endpoint: Endpoint, options: Mapping[str, Any]) -> ChatClient:
    return ChatClient(chat_model(endpoint.model, connect(endpoint), {}), STANDARD_TIER)


OPENAI = Provider(
    "openai",
    vendor="openai",
    default_url="https://api.openai.com/v1",
    url_variable="OPENAI_BASE_URL",
    key_variables=("OPENAI_API_KEY",),
    open_chat=_open_responses,
    open_embedder=lambda endpoint: embedding_model(endpoint.model, connect(endpoint)),
)
OPENAI_CHAT = replace(OPENAI, prefix="openai-chat", open_chat=_open_chat)
