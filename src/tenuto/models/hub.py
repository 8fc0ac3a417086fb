"""Fetches a model's files from the Hugging Face Hub, or finds them in its cache.

Each file is asked for by name, because some mirrors cannot list a repo. The cache gains a file only
once it is whole, and optional files are fetched before the weights. So a folder that has every
required file is complete, and is used without asking the hub which optional files exist.
"""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import (
    constants,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    snapshot_download,
)
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
)
from huggingface_hub.utils.tqdm import tqdm

from tenuto.errors import ConfigError


class FileNotInRepo(ConfigError):
    """The hub has the repo, but not a file that was asked for."""


@dataclass(frozen=True)
class HubModel:
    """The files that make up a model, on the main branch of a repo.

    Args:
        name: The model as the user named it, for error messages.
        repo: Its `owner/model` on the hub.
        required: The small files that it cannot load without. At least one.
        optional: The small files that are fetched if the repo has them.
        weights: Names the large files, given the folder that holds the small ones.
        if_lacking: What to advise when the repo lacks a required file or the weights.
        folder_example: How the user would load this model from a folder instead.
    """

    name: str
    repo: str
    required: Sequence[str]
    optional: Sequence[str]
    weights: Callable[[Path], Sequence[str]]
    if_lacking: str
    folder_example: str

    def fetch(self) -> Path:
        """The folder that holds the files. The hub is contacted only if the cache lacks one.

        Blocks while it downloads. Raises `ConfigError` if the model cannot be had.
        """
        # The client reads the variable at import, and its native downloader reads it later.
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        constants.HF_HUB_DISABLE_TELEMETRY = True
        with _no_warnings():
            return self._find_cached() or self._download()

    def _find_cached(self) -> Path | None:
        small = [*self.required, *self.optional]
        try:
            # Where another downloader has saved the repo's listing, this checks against it too.
            folder = Path(snapshot_download(self.repo, allow_patterns=small, local_files_only=True))
        except LocalEntryNotFoundError:
            return None
        except (HFValidationError, OSError) as error:
            raise self._explain(error) from error
        needed = [*self.required, *self.weights(folder)]
        return folder if all((folder / file).is_file() for file in needed) else None

    def _download(self) -> Path:
        first, *others = self.required
        try:
            # With no connection this fails at once, where a download retries for 20 seconds.
            get_hf_file_metadata(hf_hub_url(self.repo, first))
        except RemoteEntryNotFoundError as error:
            raise self._lacks(first) from error
        except Exception as error:  # The HTTP client and the hub's client share no base class.
            raise self._explain(error) from error

        folder = self._download_file(first, "main").parents[first.count("/")]

        def add(file: str, part: str = "") -> None:
            # A mirror may know only the branch, so the commit is named only if that has moved.
            if self._download_file(file, "main", part) != folder / file:
                self._download_file(file, folder.name, part)

        for file in self.optional:
            with suppress(FileNotInRepo):
                add(file)
        for file in others:
            add(file)
        weights = self.weights(folder)
        for number, file in enumerate(weights, 1):
            add(file, f" {number}/{len(weights)}" if weights[1:] else "")
        return folder

    def _download_file(self, file: str, revision: str, part: str = "") -> Path:
        bar = _progress_bar(f"Downloading {self.repo}{part}")
        try:
            return Path(hf_hub_download(self.repo, file, revision=revision, tqdm_class=bar))
        except Exception as error:  # The disk, HTTP client and downloader share no base class.
            raise (self._lacks(file) if _is_absent(error) else self._explain(error)) from error

    def _lacks(self, file: str) -> ConfigError:
        return FileNotInRepo(
            f"{self.name} holds no model that can run here: it lacks {file}. {self.if_lacking}"
        )

    def _explain(self, error: Exception) -> ConfigError:
        if isinstance(error, GatedRepoError):
            return ConfigError(
                f"{self.name} is gated. Accept its terms at https://huggingface.co/{self.repo} "
                "and set HF_TOKEN."
            )
        if isinstance(error, RepositoryNotFoundError | HFValidationError) or _is_404(error):
            return ConfigError(
                f"{self.name} is neither a folder nor a model on huggingface.co. "
                "Check the name (owner/model), and set HF_TOKEN if the model is private."
            )
        # A miss in the cache only wraps the reason that the hub could not make up for it.
        reason = error.__cause__ if isinstance(error, LocalEntryNotFoundError) else None
        cause = " ".join(str(reason or error).split())
        return ConfigError(
            f"Could not download {self.name} ({cause}). Check the connection to huggingface.co and "
            f"the free disk space, or name a folder that holds the model: {self.folder_example}"
        )


def _is_absent(error: Exception) -> bool:
    """Whether the repo lacks the file. The client reports a mirror's bare 404 as a cache miss."""
    return isinstance(error, RemoteEntryNotFoundError) or (
        isinstance(error, LocalEntryNotFoundError) and _is_404(error.__cause__)
    )


def _is_404(error: BaseException | None) -> bool:
    return isinstance(error, HfHubHTTPError) and error.response.status_code == 404


def _progress_bar(label: str) -> type[tqdm]:
    class OneBar(tqdm):
        """Shows `label`, and hides the second bar that the native downloader asks for."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            kwargs.update(desc=label, bar_format=None, leave=False)
            if kwargs.get("name") == "huggingface_hub.xet_get":
                kwargs["disable"] = True
            super().__init__(*args, **kwargs)  # type: ignore[no-untyped-call]

    return OneBar


@contextmanager
def _no_warnings() -> Iterator[None]:
    """Silence the hub client, which warns of each retry and of downloading without a token."""
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    if level == logging.WARNING:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
