"""Token counts."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Usage:
    """The tokens and model calls that one call, one node or a whole run used. `+` adds two up."""

    input_tokens: int = 0
    """All the tokens sent, including the cached and the cache-write ones."""
    output_tokens: int = 0
    """All the tokens generated, including the reasoning."""
    cached_tokens: int = 0
    """The input tokens that were read from the provider's prompt cache."""
    cache_write_tokens: int = 0
    """The input tokens that were written to the provider's prompt cache."""
    reasoning_tokens: int = 0
    """The output tokens that the model spent on reasoning."""
    calls: int = 0
    """The number of model calls."""

    @property
    def total_tokens(self) -> int:
        """The input and output tokens together."""
        return self.input_tokens + self.output_tokens

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            self.calls + other.calls,
        )
