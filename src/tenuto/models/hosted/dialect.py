"""What differs between providers. Only the SDK in use is imported."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic_ai.models import Model as LayerModel

from tenuto.models.providers import ANTHROPIC, GOOGLE, split_name


@dataclass(frozen=True)
class Dialect:
    model: LayerModel[Any]
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Sent with every request, over the user's options."""
    counts: Literal["request", "messages"] | None = None
    """How much of a request the provider's token counter covers."""
    obeys_tool_choice: bool = True
    is_regional: Callable[[bytes], bool] = lambda body: False
    """Whether a response's body says that it was billed at the regional rate."""


def open_dialect(name: str, url: str, key: str | None, options: Mapping[str, Any]) -> Dialect:
    provider, model = split_name(name)
    if provider is ANTHROPIC:
        from tenuto.models.hosted.anthropic import anthropic_dialect

        return anthropic_dialect(model, url, key, options)
    if provider is GOOGLE:
        from tenuto.models.hosted.google import google_dialect

        return google_dialect(model, url, key)

    from tenuto.models.hosted.openai import openai_dialect

    return openai_dialect(provider, model, url, key)
