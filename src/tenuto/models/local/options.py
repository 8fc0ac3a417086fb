"""The sampling options of a local model."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tenuto.errors import ConfigError
from tenuto.values import explain


class Options(BaseModel):
    """Named as mistralrs names them. None leaves the choice to the model's own files."""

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


def check_options(name: str, options: Mapping[str, Any]) -> Options:
    for key in options:
        if key not in Options.model_fields:
            known = ", ".join(Options.model_fields)
            raise ConfigError(f"{name} has no option {key!r}. Its options are: {known}.")
    try:
        return Options.model_validate(dict(options))
    except ValidationError as error:
        raise ConfigError(f"{name} has a bad option. {explain(error)}.") from None
