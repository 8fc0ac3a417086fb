"""`mistral:` models, through Chat Completions. Mistral is not known to bill any error."""

from collections.abc import Iterator, Mapping
from hashlib import sha256
from typing import Any

from tenuto.models.providers import compatible
from tenuto.models.providers.base import ChatClient, Endpoint, Provider


def _open_chat(endpoint: Endpoint, options: Mapping[str, Any]) -> ChatClient:
    from pydantic_ai.profiles.mistral import mistral_model_profile

    profile: dict[str, Any] = dict(mistral_model_profile(endpoint.model))
    efforts = () if profile.get("thinking_always_enabled") else ("none", "high")
    profile.update(supports_thinking=True, openai_reasoning_efforts=frozenset(efforts))
    return compatible.chat_client(endpoint, profile, _adapt)


def _adapt(arguments: dict[str, Any]) -> None:
    """Mistral rejects any field that it does not know."""
    del arguments["stream_options"]  # A stream reports its usage unasked.
    if isinstance(seed := arguments.pop("seed"), int):
        arguments["extra_body"]["random_seed"] = seed
    arguments["messages"] = list(_messages(arguments["messages"]))


def _messages(messages: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    previous = None
    for message in map(dict, messages):
        if (previous, message["role"]) == ("tool", "user"):  # An order that Mistral rejects.
            yield {"role": "assistant", "content": "OK"}
        if thought := message.pop("reasoning_content", None):
            said = [{"type": "text", "text": message["content"]}] if message["content"] else []
            thinking = {"type": "thinking", "thinking": [{"type": "text", "text": thought}]}
            message["content"] = [thinking, *said]
        elif isinstance(message.get("content"), list):
            message["content"] = [_part(part) for part in message["content"]]
        if "tool_call_id" in message:
            message["tool_call_id"] = _call_id(message["tool_call_id"])
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [{**call, "id": _call_id(call["id"])} for call in calls]
        previous = message["role"]
        yield message


def _call_id(given: str) -> str:
    """Mistral takes only nine letters and digits, which another model's ids are not."""
    return given if len(given) == 9 and given.isalnum() else sha256(given.encode()).hexdigest()[:9]


def _part(part: dict[str, Any]) -> dict[str, Any]:
    if part["type"] == "file":
        return {"type": "document_url", "document_url": part["file"]["file_data"]}
    return part


MISTRAL = Provider(
    "mistral",
    vendor="mistral",
    default_url="https://api.mistral.ai/v1",
    url_variable="MISTRAL_BASE_URL",
    key_variables=("MISTRAL_API_KEY",),
    open_chat=_open_chat,
)
