"""Reads the usage report of an OpenAI-style reply, and checks its parts against its total."""

from dataclasses import replace
from decimal import Decimal
from typing import Any

from tenuto.usage import Usage

_TICKS_PER_DOLLAR = 10**10
_ABSURD = 10**13  # Such as an unsigned -1. The ledger could not store its price.
_ESTIMATE_ERROR = 1.5  # Some routers estimate reasoning from its text, with another tokenizer.


class Bill:
    """What a server has reported so far about one call."""

    def __init__(self) -> None:
        self.usage: Usage | None = None
        self.stated_cost: Decimal | None = None
        """In dollars."""
        self._counts_output = False

    @property
    def is_reported(self) -> bool:
        """Whether the usage can be believed. Every request has some input."""
        return self._counts_output and self.usage is not None and self.usage.input_tokens > 0

    def read(self, report: Any) -> None:
        """Take in a `usage` object. A stream may send many."""
        if not isinstance(report, dict):
            return
        usage, earlier = _reconcile(report), self.usage
        says_none = any(report.get(name) == 0 for name in ("completion_tokens", "output_tokens"))
        # A report of nothing but zeros is a placeholder.
        self._counts_output |= bool(usage.output_tokens or (says_none and usage.input_tokens))
        if earlier and usage.input_tokens:  # A running total, which replaces the last.
            usage = replace(usage, output_tokens=max(usage.output_tokens, earlier.output_tokens))
        elif earlier:
            usage += earlier
        self.usage = usage
        self.stated_cost = _stated_cost(report) or self.stated_cost

    def outdate(self) -> None:
        """Note that the model has written more than the reports so far have counted."""
        self._counts_output = False


def _reconcile(report: dict[str, Any]) -> Usage:
    """Servers differ on whether input includes the cache, and output the reasoning."""

    def count(*paths: str) -> int:
        return int(next(filter(None, (_number(report, path) for path in paths)), 0))

    sent, made = count("prompt_tokens", "input_tokens"), count("completion_tokens", "output_tokens")
    cached = count(
        "prompt_tokens_details.cached_tokens",
        "input_tokens_details.cached_tokens",
        "prompt_cache_hit_tokens",
        "cache_read_input_tokens",
        "cached_tokens",
    )
    written = count(
        "prompt_tokens_details.cache_write_tokens",
        "input_tokens_details.cache_write_tokens",
        "cache_creation_input_tokens",
    )
    reasoning = count(
        "completion_tokens_details.reasoning_tokens",
        "output_tokens_details.reasoning_tokens",
        "reasoning_tokens",
    )
    total = count("total_tokens")
    if cached + written > sent or cached + written == total - sent - made != reasoning:
        sent += cached + written
    if total == sent + made and made < reasoning <= made * _ESTIMATE_ERROR:
        reasoning = made
    elif reasoning > made:
        made += reasoning
    if sent:  # Tokens that only the total shows are taken for output, the dearer kind.
        made = max(made, total - sent)
    return Usage(sent, made, cached, written, reasoning)


def _stated_cost(report: dict[str, Any]) -> Decimal | None:
    if ticks := _number(report, "cost_in_usd_ticks"):
        return ticks / _TICKS_PER_DOLLAR
    cost = _number(report, "cost") or _number(report, "cost.total_cost")
    if report.get("is_byok"):  # The cost is only a router's fee. The model's host bills the rest.
        upstream = _number(report, "cost_details.upstream_inference_cost")
        return upstream and upstream + (cost or 0)
    return cost


def _number(data: Any, path: str) -> Decimal | None:
    """The positive, credible number at a dotted path, if there is one."""
    for key in path.split("."):
        data = data.get(key) if isinstance(data, dict) else None
    if isinstance(data, str) and data.isdecimal():
        data = float(data)
    return Decimal(str(data)) if type(data) in (int, float) and 0 < data < _ABSURD else None
