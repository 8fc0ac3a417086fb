"""`local:` embedding models, which run inside this process through fastembed."""

import asyncio
import os
import threading
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tenuto.errors import ConfigError
from tenuto.models.backend import Embeddings, Purpose

if TYPE_CHECKING:
    from fastembed import TextEmbedding

MINILM = "Xenova/all-MiniLM-L6-v2"
_loading = threading.Lock()


class LocalEmbeddings:
    """The `EmbeddingBackend` for a model that fastembed has loaded."""

    batch_size = 32

    def __init__(self, model: "TextEmbedding") -> None:
        self._model = model
        self._special_tokens = model.token_count("")
        # The tokenizer stops counting where the model stops reading.
        self.longest_chunk = self.measure("a " * 10_000) - 1

    def measure(self, text: str) -> int:
        return self._model.token_count(text) - self._special_tokens

    async def embed(self, texts: Sequence[str], purpose: Purpose) -> Embeddings:
        embed = self._model.query_embed if purpose == "query" else self._model.passage_embed

        def compute() -> Embeddings:
            vectors: list[Any] = list(embed(list(texts)))
            return Embeddings(vectors, self._model.token_count(list(texts)))

        return await asyncio.to_thread(compute)


def load(name: str, folder: str | None) -> LocalEmbeddings:
    """Load a model once per process, from `folder` or else the hub. Blocks."""
    with _loading:
        return _load(name, folder)


@cache
def _load(name: str, folder: str | None) -> LocalEmbeddings:
    library = _import_fastembed()
    known = {model["model"].lower(): model for model in library.list_supported_models()}
    if name.lower() not in known:
        names = ", ".join(sorted(model["model"] for model in known.values()))
        raise ConfigError(f"fastembed has no model named {name!r}. It has: {names}.")
    from huggingface_hub.constants import HF_HUB_CACHE

    description = known[name.lower()]
    # A model that the user has registered with only a URL is left for fastembed to download.
    if not folder and description["sources"]["hf"]:
        folder = str(_fetch(name, description))
    try:
        # Left to itself, fastembed keeps downloads in the temporary folder that all users share.
        return LocalEmbeddings(library(name, cache_dir=HF_HUB_CACHE, specific_model_path=folder))
    except Exception as error:  # The disk, the HTTP client and the runtime share no base class.
        fix = f"the files in {folder}" if folder else f"its URL, {description['sources']['url']}"
        cause = " ".join(str(error).split())
        raise ConfigError(f"Could not load local:{name} ({cause}). Check {fix}.") from error


def _fetch(name: str, description: dict[str, Any]) -> Path:
    from tenuto.models.hub import HubModel

    weights = [description["model_file"], *description["additional_files"]]
    # A static model, which is a table of vectors, has no use for the tokenizer's settings.
    settings = ["tokenizer_config.json"] if weights[0].endswith(".onnx") else []
    return HubModel(
        name=f"local:{name}",
        repo=description["sources"]["hf"],
        required=["tokenizer.json", *settings],
        optional=["config.json", "special_tokens_map.json"],
        weights=lambda folder: weights,
        if_lacking="Choose another embedder.",
        folder_example=f'Embedder("local:{name}", folder=...)',
    ).fetch()


@cache
def _import_fastembed() -> "type[TextEmbedding]":
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Read at import.
    try:
        from fastembed import TextEmbedding
        from fastembed.common.model_description import ModelSource, PoolingType
    except ImportError:
        raise ConfigError(
            "Local embeddings need their extra: pip install 'tenuto[knowledge]'."
        ) from None
    if all(model["model"] != MINILM for model in TextEmbedding.list_supported_models()):
        TextEmbedding.add_custom_model(
            MINILM, PoolingType.MEAN, normalization=True, sources=ModelSource(hf=MINILM), dim=384
        )
    return TextEmbedding
