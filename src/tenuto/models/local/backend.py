"""Answers a request with a model that is loaded in this process."""

import asyncio
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import aclosing, contextmanager
from importlib.util import find_spec
from typing import Any

from tenuto.errors import ConfigError
from tenuto.messages import Reply, Request
from tenuto.models.backend import CallFailed, OnDelta
from tenuto.models.local.chat import chat_for
from tenuto.models.local.grammar import grammar_for
from tenuto.models.local.options import check_options
from tenuto.models.local.reader import ReplyReader

_importing = threading.Lock()


class LocalBackend:
    """`spec` is a hub repo or a folder. Constructing it blocks while that downloads and loads."""

    def __init__(self, spec: str, options: Mapping[str, Any] | None = None) -> None:
        self._name = f"local:{spec}"
        self._options = check_options(self._name, options or {})
        if not (find_spec("mistralrs") and find_spec("huggingface_hub")):
            raise ConfigError(f"{self._name} needs its extra: pip install 'tenuto[local]'.")
        with _importing, _no_rust_logs():
            from tenuto.models.local.loading import load

        self._engine = load(spec)

    async def send(self, request: Request, on_delta: OnDelta | None) -> Reply:
        pieces = self._engine.generate(
            chat_for(request), grammar_for(request), request.max_tokens, self._options
        )
        reader = ReplyReader(request, on_delta)
        try:
            async with asyncio.timeout(request.timeout), aclosing(pieces):
                async for piece in pieces:
                    reader.add(piece.text, piece.reasoning)
                    if piece.finish is not None:
                        return reader.reply(piece.finish, piece.usage)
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
    """mistralrs reads this once, on import. The user's subprocesses should not inherit it."""
    if "RUST_LOG" in os.environ:
        yield
        return
    os.environ["RUST_LOG"] = "off"
    try:
        yield
    finally:
        del os.environ["RUST_LOG"]
