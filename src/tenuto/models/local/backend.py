"""Checks a local model's options, and answers requests with it."""

import asyncio
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import aclosing, contextmanager
from importlib.util import find_spec
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tenuto.errors import ConfigError
from tenuto.messages import Reply, Request
from tenuto.models.backend import CallFailed, OnDelta, Window
from tenuto.models.local.chat import ReplyReader, chat_for, grammar_for
from tenuto.values import explain

_importing = threading.Lock()


class Options(BaseModel):
    """Sampling options, under mistralrs's names. None leaves the choice to the model's files."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    # Tiny models loop without a penalty, and ramble at a higher temperature.
    temperature: float = Field(default=0.3, ge=0)
    top_p: float = Field(default=0.9, gt=0, le=1)
    repetition_penalty: float = Field(default=1.1, gt=0)
    top_k: int | None = Field(default=None, ge=1, lt=2**31)
    min_p: float | None = Field(default=None, ge=0, le=1)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    enable_thinking: bool | None = None


def _check_options(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    for key in options:
        if key not in Options.model_fields:
            known = ", ".join(Options.model_fields)
            raise ConfigError(f"{name} has no option {key!r}. Its options are: {known}.")
    try:
        return Options.model_validate(dict(options)).model_dump(exclude_none=True)
    except ValidationError as error:
        raise ConfigError(f"{name} has a bad option. {explain(error)}.") from None


class LocalBackend:
    """The `Backend` for a local model. Constructing it blocks while the model downloads and loads.

    Args:
        spec: A repo on the Hugging Face Hub, or a folder.
        options: Values for the fields of `Options`.
    """

    def __init__(self, spec: str, options: Mapping[str, Any] | None = None) -> None:
        self._name = f"local:{spec}"
        self._options = _check_options(self._name, options or {})
        if not (find_spec("mistralrs") and find_spec("huggingface_hub")):
            raise ConfigError(f"{self._name} needs its extra: pip install 'tenuto[local]'.")
        with _importing, _no_rust_logs():
            from tenuto.models.local.engine import load

        self._engine = load(spec)

    async def window(self, given: int | None) -> Window:
        """The length in the model's configuration, or the user's figure if that is smaller."""
        tokens = self._engine.window
        return Window(min(tokens, given or tokens), includes_output=True)

    async def send(self, request: Request, on_delta: OnDelta | None) -> Reply:
        chunks = self._engine.generate(
            chat_for(request), grammar_for(request), request.max_tokens, self._options
        )
        reader = ReplyReader(request, on_delta)
        try:
            async with asyncio.timeout(request.timeout), aclosing(chunks):
                async for chunk in chunks:
                    reader.add(chunk.text, chunk.reasoning)
                    if chunk.finish is not None:
                        return reader.reply(chunk.finish, chunk.usage)
        except TimeoutError:
            raise CallFailed(
                f"{self._name} did not finish within {request.timeout:g} seconds. "
                "Raise the agent's timeout, or lower its max_tokens.",
                "unknown",
                retryable=True,
            ) from None
        raise CallFailed(f"{self._name} stopped in mid-reply.", "unknown", retryable=True)


@contextmanager
def _no_rust_logs() -> Iterator[None]:
    """Set `RUST_LOG` only while mistralrs is imported, so that no subprocess inherits it."""
    if "RUST_LOG" in os.environ:
        yield
        return
    os.environ["RUST_LOG"] = "off"
    try:
        yield
    finally:
        del os.environ["RUST_LOG"]
