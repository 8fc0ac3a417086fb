"""`Compaction`: when an agent shortens its history, and which model summarises it."""

from dataclasses import dataclass

from tenuto.checks import check_type
from tenuto.errors import ConfigError
from tenuto.models.model import Model


@dataclass(frozen=True, kw_only=True)
class Compaction:
    """How an agent keeps its history within the context window.

    It clears old tool results first, and summarises older steps if that is not enough. The model
    can read all of it back.

    Args:
        at: The share of the window that a request may fill, from 0.1 to 1.
        model: Writes the summaries. The default is the agent's own, which has the history cached.

    Raises:
        ConfigError: An argument is invalid.
    """

    at: float = 0.8
    model: str | Model | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.at, int | float) and 0.1 <= self.at <= 1):
            raise ConfigError(
                f"Compaction(at=) is a share of the window, from 0.1 to 1, not {self.at!r}."
            )
        check_type(self.model, str | Model | None, "Compaction(model=)", "a name or a Model")


DEFAULT_COMPACTION = Compaction()
