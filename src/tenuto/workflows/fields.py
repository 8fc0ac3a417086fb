"""Helpers for steps that read verdicts and build prompts of their own."""

from collections.abc import Mapping
from typing import Any

from tenuto.messages import Attachment
from tenuto.runtime.runnable import Runnable
from tenuto.values import as_text


def field_of(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)


def has_field(runnable: Runnable, name: str) -> bool:
    """True also where the output's type does not say."""
    schema = runnable.output_codec.schema
    if "properties" in schema:
        return name in schema["properties"] or hasattr(runnable.output_codec.annotation, name)
    return bool(schema.get("type", "object") == "object")


def with_text(prompt: Any, text: str) -> Any:
    """A prompt with more text after it. Its attachments stay attachments."""
    if isinstance(prompt, list | tuple) and any(isinstance(item, Attachment) for item in prompt):
        return [*prompt, text]
    return [prompt, text] if isinstance(prompt, Attachment) else f"{as_text(prompt)}\n\n{text}"
