"""Helpers for steps that read values, and build prompts, of their own."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from tenuto.errors import ConfigError
from tenuto.execution import Runnable
from tenuto.messages import Attachment
from tenuto.values import Codec, Saved, as_text, jsonable


def check_functions(step: str, **options: Any) -> None:
    for name, value in options.items():
        if not (value is None or callable(value)):
            raise ConfigError(f"{name}= of {step!r} must be a function, not {value!r:.80}.")


def as_saved(saved: Saved, fresh: Any) -> Any:
    """The value that the journal holds, given the one that was just computed in its place."""
    return Codec.around(fresh).restore(saved) if saved.exact else typed_like(saved.data, fresh)


def typed_like(data: Any, fresh: Any) -> Any:
    """Plain JSON data as the type of `fresh`, for a value that was stored without its types."""
    if jsonable(fresh) == data:
        return fresh
    codec: Codec[Any] = Codec(type(fresh))
    try:
        typed = codec.load(data) if codec.is_usable else data
    except ValidationError:
        return data
    return typed if jsonable(typed) == data else data


def field_of(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)


def has_field(runnable: Runnable, name: str) -> bool:
    """Whether its output has this field. True also where the output's type does not say."""
    schema = runnable.output_codec.schema
    if "properties" in schema:
        return name in schema["properties"] or hasattr(runnable.output_codec.annotation, name)
    return bool(schema.get("type", "object") == "object")


def with_text(prompt: Any, text: str) -> Any:
    """A prompt with more text after it. Its attachments stay attachments."""
    if isinstance(prompt, list | tuple) and any(isinstance(item, Attachment) for item in prompt):
        return [*prompt, text]
    return [prompt, text] if isinstance(prompt, Attachment) else f"{as_text(prompt)}\n\n{text}"
