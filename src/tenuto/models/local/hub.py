"""Fetches a model from the Hugging Face Hub, or from its cache."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
)
from huggingface_hub.utils.tqdm import tqdm

from tenuto.errors import ConfigError

# Repos often hold the same weights again in other formats.
_NEEDED = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "model*.safetensors",
    "model.safetensors.index.json",
]


def fetch(repo: str) -> Path:
    """The folder that holds `repo`. The hub is contacted only if the cache lacks a file."""
    # The client reads the variable at import, and its native downloader reads it later.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        with suppress(LocalEntryNotFoundError):
            cached = Path(snapshot_download(repo, allow_patterns=_NEEDED, local_files_only=True))
            # Another program may have cached only the tokenizer.
            if any(cached.glob("*.safetensors")):
                return cached
        with _no_warnings():
            return Path(snapshot_download(repo, allow_patterns=_NEEDED, tqdm_class=_bar(repo)))
    except GatedRepoError as error:
        raise ConfigError(
            f"local:{repo} is gated. Accept its terms at https://huggingface.co/{repo} "
            "and set HF_TOKEN."
        ) from error
    except (RepositoryNotFoundError, HFValidationError) as error:
        raise ConfigError(
            f"local:{repo} is neither a folder nor a model on huggingface.co. "
            "Check the name (owner/model), and set HF_TOKEN if the model is private."
        ) from error
    except Exception as error:  # The disk, the HTTP client and the downloader share no base class.
        cause = " ".join(str(error.__cause__ or error).split())
        raise ConfigError(
            f"Could not download local:{repo} ({cause}). Check the connection to huggingface.co "
            "and the free disk space, or name a folder that holds the model: local:./folder"
        ) from error


def _bar(repo: str) -> type[tqdm]:
    class BytesOnly(tqdm):
        """The client asks for three bars, and would print one of them even into a pipe."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            if kwargs.get("name") == "huggingface_hub.snapshot_download.transfer":
                kwargs.update(desc=f"Downloading {repo}", bar_format=None, leave=False)
            else:
                kwargs["disable"] = True
            super().__init__(*args, **kwargs)  # type: ignore[no-untyped-call]

    return BytesOnly


@contextmanager
def _no_warnings() -> Iterator[None]:
    """The client warns of each retry, and of downloading without a token."""
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    if level == logging.WARNING:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
