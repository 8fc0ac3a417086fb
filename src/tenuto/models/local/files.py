"""Downloads only the files that a chat model needs. Repos often hold other formats too."""

from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from tenuto.errors import ConfigError
from tenuto.models.hub import HubModel

REQUIRED = ("config.json", "tokenizer.json", "tokenizer_config.json")
CHOOSE_ANOTHER = "Choose a chat model in safetensors format."
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"


class _ShardIndex(BaseModel):
    weight_map: dict[str, str] = Field(min_length=1)
    """The file that holds each tensor."""


def fetch(repo: str) -> Path:
    """The folder that holds the chat model `repo`, downloaded unless the cache has it."""
    return HubModel(
        name=f"local:{repo}",
        repo=repo,
        required=REQUIRED,
        optional=("generation_config.json", "chat_template.jinja", _INDEX),
        weights=_weight_files,
        if_lacking=CHOOSE_ANOTHER,
        folder_example="local:./folder",
    ).fetch()


def _weight_files(folder: Path) -> list[str]:
    index = folder / _INDEX
    if (folder / _WEIGHTS).is_file() or not index.is_file():
        return [_WEIGHTS]
    try:
        return sorted(set(_ShardIndex.model_validate_json(index.read_bytes()).weight_map.values()))
    except ValidationError as error:
        raise ConfigError(f"{index} does not list a model's weights. {CHOOSE_ANOTHER}") from error
