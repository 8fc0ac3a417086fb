"""Loads each model once per process."""

import json
import os
import threading
from pathlib import Path

import mistralrs

from tenuto.errors import ConfigError
from tenuto.models.local.engine import Engine
from tenuto.models.local.files import CHOOSE_ANOTHER, REQUIRED, fetch

# Every CPU is fast at 32-bit floats. Above this size, halving the memory matters more.
_WIDEN_BELOW_BYTES = 1_000_000_000

_engines: dict[Path, Engine] = {}
_loading = threading.Lock()


def load(spec: str) -> Engine:
    name = f"local:{spec}"
    folder = _folder_for(spec)
    with _loading:
        if folder not in _engines:
            _engines[folder] = _start(name, folder)
        return _engines[folder]


def _folder_for(spec: str) -> Path:
    path = Path(os.path.expanduser(spec))  # noqa: PTH111 (pathlib's raises on an unknown user)
    if spec and path.is_dir():
        return path.resolve()
    if not spec or spec.startswith((".", "~")) or path.is_absolute():
        raise ConfigError(
            f"local:{spec} is not a folder. Name a folder that holds a model, or a hub repo "
            "such as local:HuggingFaceTB/SmolLM2-135M-Instruct"
        )
    return fetch(spec)


def _start(name: str, folder: Path) -> Engine:
    needed = (*REQUIRED, "*.safetensors")
    if missing := [pattern for pattern in needed if not any(folder.glob(pattern))]:
        raise ConfigError(
            f"{name} holds no model that can run here: it lacks {', '.join(missing)}. "
            + CHOOSE_ANOTHER
        )
    size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    dtype = mistralrs.ModelDType.F32 if size < _WIDEN_BELOW_BYTES else mistralrs.ModelDType.Auto
    try:
        control_tokens = _control_tokens(folder)
        which = mistralrs.Which.Plain(model_id=str(folder), dtype=dtype)
        runner = mistralrs.Runner(which, token_source="none")  # type: ignore[arg-type]
        return Engine(name, runner, control_tokens)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # A Rust panic is not an Exception.
        raise ConfigError(
            f"Could not load {name} ({' '.join(str(error).split())}). Choose an instruction-tuned "
            "text model with a chat template, of an architecture that mistral.rs supports."
        ) from error


def _control_tokens(folder: Path) -> list[str]:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    return [token["content"] for token in tokenizer.get("added_tokens", ()) if token["special"]]
