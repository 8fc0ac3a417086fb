"""What a model's name and options say about its output limit and its context window.

Pydantic AI's profiles know some of this, but take a second to import, which an estimate or a test
with fakes should not pay. The tests check these patterns against the profiles.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tenuto.models.backend import Window
from tenuto.models.thinking import LEAST_CLAUDE_BUDGET, explicit_budget, thinking_asked

_PLAIN_OUTPUT = 4096
_REASONING_OUTPUT = 16_384
_LEAST_ON_RESPONSES = 16
_GPT_OUTPUT = 128_000

# Names are matched in lower case, with hyphens for dots and colons.
_LATE_GPT = r"gpt-[5-9](?!.*chat)"
_REASONS = re.compile(
    rf"""
    ^(?!gpt-5-[1-4](?:$|-(?:mini|nano|\d))){_LATE_GPT} | ^o\d | codex | gpt-oss
    | claude-(?:fable|mythos|[a-z]+-[5-9])
    | gemini-(?!1-|2-0|pro$|pro-1|flash-1|.*lite)
    | grok-(?!2|3$|3-(?!mini)|.*non-reasoning)
    | deepseek-(?:r1|flash|v[4-9]) | magistral | qwq | qwen3(?!.*(?:instruct|coder))
    | glm-(?:4-[5-9]|[5-9]) | kimi-k(?:2-[5-9]$|[3-9]) | minimax-m\d | muse-
    | (?<!non-)(?:reason|think)
    """,
    re.VERBOSE,
)
_MOST_OUTPUT = {
    r"claude-(?:2|v\d|instant|3-(?:haiku|sonnet|opus))|^gpt-(?:3-?5|4-turbo|4o-2024-05)": 4096,
    r"claude-3-5|gemini-(?:1-5|2-0)": 8192,
    r"^(?:chat)?gpt-(?:4o|.*chat)": 16_384,
    r"claude-(?:4-opus|opus-4(?:$|-[01]|-\d{8}))": 32_000,
    r"^gpt-4-1(?!\d)|^o1-preview": 32_768,
    r"claude-(?:3-7|4-|[a-z]+-4(?:$|-[05]|-\d{8}))": 64_000,
    r"gemini-(?:2-5|3)(?!.*(?:image|tts|live))|^o1-mini": 65_535,
    r"^o[134]": 100_000,
    r"^gpt-5|claude-(?:[a-z]+-4-[6-8]|[a-z]+-5)": _GPT_OUTPUT,
}
"""The first pattern that matches applies."""
_THINKS_TO_A_BUDGET = re.compile(r"claude-(?:[23v]|4-|[a-z]+-4(?:$|-[015]|-\d{8}))")


@dataclass(frozen=True)
class OutputLimits:
    """The figures that `Request.max_tokens` can take on one model."""

    least: int
    default: int
    most: int | None


def output_limits(name: str, options: Mapping[str, Any], *, prefix: str) -> OutputLimits:
    """The limits of the model `name`, reached with these options through a provider's prefix."""
    name = _normal(name)
    most = next((most for known, most in _MOST_OUTPUT.items() if re.search(known, name)), None)
    asked, budget = thinking_asked(options), explicit_budget(options)
    reasons = bool(_REASONS.search(name)) if asked is None else asked or _always_reasons(name)
    default = max(_REASONING_OUTPUT, budget + _PLAIN_OUTPUT) if reasons else _PLAIN_OUTPUT
    least = _LEAST_ON_RESPONSES if prefix in ("openai", "azure") else 1
    # A router or gateway turns a level into a budget, on whichever Claude it chooses to.
    is_routed = prefix in ("", "openrouter")
    if "claude" in name and asked and (budget or is_routed or thinks_to_a_budget(name)):
        least = LEAST_CLAUDE_BUDGET + 1
    return OutputLimits(least, min(default, most or default), most)


def thinks_to_a_budget(name: str) -> bool:
    """Whether this is a Claude from before adaptive thinking."""
    return bool(_THINKS_TO_A_BUDGET.search(_normal(name)))


def window_of(name: str, given: int | None, listed: int | None) -> Window | None:
    """A model's window, from the user's figure or else the price table's."""
    name = _normal(name)
    if re.match(_LATE_GPT, name):
        # The table's figure includes the most output, which OpenAI sets aside whatever the limit.
        if listed and listed <= 2 * _GPT_OUTPUT and not given:
            return Window(listed, includes_output=True)
        tokens = given or (listed and listed - _GPT_OUTPUT)
        return Window(tokens) if tokens else None
    tokens = given or listed
    return Window(tokens, includes_output="gemini" not in name) if tokens else None


def _always_reasons(name: str) -> bool:
    """Whether a model reasons even when told not to. For most, that cannot be told by name."""
    can_stop = re.search(r"gpt-5-\d(?!.*(?:pro|codex))|gemini-2-5-flash|deepseek-[fv]|qwen3", name)
    return bool(_REASONS.search(name)) and not can_stop


def _normal(name: str) -> str:
    name = re.sub(r"^.*/|^ft:|^(?:[a-z-]+\.)*(?:openai|anthropic)\.", "", name.lower())
    return re.sub(r"[.:@]", "-", name)
