"""Process-wide settings, from `TENUTO_*` variables or `configure()`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from tenuto.errors import ConfigError


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="TENUTO_", env_ignore_empty=True, frozen=True, allow_inf_nan=False
    )

    database_url: str | None = Field(default=None, repr=False)
    """Unset, the journal is the SQLite file `.tenuto/tenuto.db` in the working directory."""
    model: str | None = None
    """The model of every agent that names none."""
    app: str | None = None
    """Comma-separated modules in which commands look for agents and workflows."""
    lease_seconds: float = Field(default=10, gt=0)
    """How long a silent process keeps its runs."""
    retry_seconds: float = Field(default=0.5, ge=0)
    """The pause before a model call's first retry. It doubles with each further one."""
    short_sleep_seconds: float = Field(default=60, ge=0)
    """`run()` sits through a `sleep` step up to this long, and returns from a longer one."""
    match_seconds: float = Field(default=5, gt=0)
    """How long a new nested call waits for replayed code to repeat the saved ones."""
    trace_content: bool = False
    """Put prompts, replies and tool data in OpenTelemetry spans."""


_current: Settings | None = None
_configured: dict[str, Any] = {}


def settings() -> Settings:
    return _current or configure()


def configure(**values: Any) -> Settings:
    """Change settings for this process. Values given here win over the environment."""
    global _current
    try:
        _current = Settings(**{**_configured, **values})
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        raise ConfigError(f"Setting {name} (TENUTO_{name.upper()}): {problem['msg']}.") from None
    _configured.update(values)
    return _current


@contextmanager
def overridden(**values: Any) -> Iterator[Settings]:
    """`configure`, undone at the end of the block along with any further changes."""
    global _current
    before = dict(_configured)
    try:
        yield configure(**values)
    finally:
        _current = None
        _configured.clear()
        _configured.update(before)
