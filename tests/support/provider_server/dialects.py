"""How five providers' Chat Completions differ from OpenAI's. Each is served below `/<its name>`."""

import re
from decimal import Decimal

from .billing import Outcome
from .rules import require

DIALECTS = {
    "openrouter": "openrouter:anthropic/claude-haiku-4.5",
    "groq": "groq:qwen/qwen3-32b",
    "mistral": "mistral:mistral-small-2603",
    "deepseek": "deepseek:deepseek-flash",
    "xai": "xai:grok-code-fast-1",
}
_MISTRAL_FIELDS = {"model", "messages", "max_tokens", "stream", "tools", "tool_choice"}
_MISTRAL_FIELDS |= {"random_seed", "reasoning_effort", "temperature", "response_format"}


def environment(url: str) -> dict[str, str]:
    return {
        **{f"{name.upper()}_BASE_URL": f"{url}/{name}/v1" for name in DIALECTS},
        **{f"{name.upper()}_API_KEY": f"dummy-{name}-key" for name in DIALECTS},
    }


def check(dialect: str, body: dict) -> None:
    """Reject what the provider rejects."""
    replies = [message for message in body["messages"] if message["role"] == "assistant"]
    callers = [reply for reply in replies if reply.get("tool_calls")]
    if dialect in ("groq", "mistral"):
        require(all("reasoning_content" not in r for r in replies), "Unknown reasoning_content.")
    if dialect == "mistral":
        require(set(body) <= _MISTRAL_FIELDS, f"Unknown fields {set(body) - _MISTRAL_FIELDS}.")
        ids = [call["id"] for reply in callers for call in reply["tool_calls"]]
        require(all(re.fullmatch("[A-Za-z0-9]{9}", id) for id in ids), "An id has 9 characters.")
        roles = " ".join(message["role"] for message in body["messages"])
        require("tool user" not in roles, "A user's message cannot follow a tool's.")
    if (
        dialect == "openrouter"
        and "claude" in body["model"]
        and body.get("reasoning", {}).get("enabled")
    ):
        budget = body["reasoning"].get("max_tokens", 1024)
        require(1024 <= budget < body["max_tokens"], "The thinking budget does not fit the cap.")
    if dialect == "deepseek":
        require(body.get("tool_choice", "auto") in ("auto", "none"), "No forcing while thinking.")
        require(all("reasoning_content" in r for r in callers), "Send the reasoning back.")


def reasoning(outcome: Outcome) -> list[dict]:
    """The fields that carry a reply's reasoning, in the pieces in which they are streamed."""
    text = outcome.say.reasoning
    if not text:
        return []
    if outcome.dialect == "openrouter":
        block = {"type": "reasoning.text", "index": 0, "format": "anthropic-claude-v1"}
        pieces = [{"text": text[:1]}, {"text": text[1:]}, {"signature": outcome.signature}]
        return [{"reasoning": p.get("text"), "reasoning_details": [block | p]} for p in pieces]
    if outcome.dialect == "mistral":
        return [{"content": [{"type": "thinking", "thinking": [{"type": "text", "text": text}]}]}]
    return [{"reasoning" if outcome.dialect == "groq" else "reasoning_content": text}]


def add_reasoning(outcome: Outcome, message: dict) -> None:
    """`reasoning`, for a reply that is not streamed."""
    pieces, text = reasoning(outcome), outcome.say.reasoning
    if pieces and outcome.dialect == "openrouter":
        signed = pieces[-1]["reasoning_details"][0]
        message.update(reasoning=text, reasoning_details=[{**signed, "text": text}])
    elif pieces and outcome.dialect == "mistral":
        message["content"] = [*pieces[0]["content"], {"type": "text", "text": outcome.text}]
    elif pieces:
        message.update(pieces[0])


def restate_usage(outcome: Outcome, usage: dict) -> None:
    if outcome.dialect == "xai":
        usage["completion_tokens"] -= outcome.reasoning_tokens
        usage["cost_in_usd_ticks"] = int(outcome.price * Decimal("1e10"))
    elif outcome.dialect == "openrouter":
        usage["cost"] = float(outcome.price)
    elif outcome.dialect == "deepseek":
        usage["prompt_cache_hit_tokens"] = usage.pop("prompt_tokens_details")["cached_tokens"]
