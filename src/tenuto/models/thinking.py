"""Whether a model's options ask it to think, and how a thinking budget fits an output limit."""

from collections.abc import Mapping
from typing import Any

LEAST_CLAUDE_BUDGET = 1024
_CLAUDE_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 10_000, True: 10_000, "high": 16_384}
_LARGEST_CLAUDE_BUDGET = 32_768
# The most of the output limit that each level may spend on thinking. The rest is for the answer.
_SHARES = {"minimal": 0.25, "low": 0.5, "medium": 0.625, True: 0.625, "high": 0.75}
_LARGEST_SHARE = 0.875


def thinking_asked(options: Mapping[str, Any]) -> bool | None:
    """Whether the options turn thinking on or off. None if they leave it to the model."""
    if claude := _section(options, "anthropic_thinking"):
        return claude.get("type") != "disabled"
    gemini = _section(options, "google_thinking_config")
    if gemini.get("thinking_level") or gemini.get("thinking_budget") is not None:
        return gemini.get("thinking_budget") != 0
    if effort := options.get("openai_reasoning_effort"):
        return bool(effort != "none")
    template = _section(_section(options, "extra_body"), "chat_template_kwargs")
    switches = options.get("thinking"), *(o.get("enable_thinking") for o in (options, template))
    return next((bool(switch) for switch in switches if switch is not None), None)


def explicit_budget(options: Mapping[str, Any]) -> int:
    """The tokens of thinking that the options name, or 0."""
    budget = _section(options, "anthropic_thinking").get("budget_tokens")
    budget = budget or _section(options, "google_thinking_config").get("thinking_budget")
    return max(budget, 0) if isinstance(budget, int) else 0


def budget_for_level(level: Any, max_tokens: int) -> int:
    """Claude's budget at a level of `thinking`. A higher level never gets a lower one."""
    share = int(_stepped(max_tokens) * _SHARES.get(level, _LARGEST_SHARE))
    return max(LEAST_CLAUDE_BUDGET, min(_CLAUDE_BUDGETS.get(level, _LARGEST_CLAUDE_BUDGET), share))


def fit_budget(budget: int, max_tokens: int, *, least: int) -> int:
    """`budget` if it is under the output limit, and otherwise one that leaves room to answer."""
    if budget < max_tokens:
        return budget
    return min(budget, max(least, int(_stepped(max_tokens) * _SHARES["high"])))


def _stepped(max_tokens: int) -> int:
    """Round down to a power of two, since each new budget loses Claude's cache of the messages."""
    return 1 << max_tokens.bit_length() - 1


def _section(options: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    section = options.get(name)
    return section if isinstance(section, Mapping) else {}
