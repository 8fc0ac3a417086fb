"""The model settings that a user may pass through: those that keep a bill within its hold."""

from collections.abc import Mapping
from typing import Any

from tenuto.errors import ConfigError
from tenuto.redaction import keep_secret_headers

ALLOWED_OPTIONS = frozenset(
    {
        "anthropic_effort",
        "anthropic_inference_geo",
        "anthropic_metadata",
        "anthropic_thinking",
        "anthropic_thinking_display",
        "citations",
        "extra_headers",
        "frequency_penalty",
        "google_labels",
        "google_safety_settings",
        "google_thinking_config",
        "logit_bias",
        "openai_prompt_cache_key",
        "openai_reasoning_effort",
        "openai_reasoning_summary",
        "openai_safety_identifier",
        "openai_store",
        "openai_text_verbosity",
        "openai_user",
        "parallel_tool_calls",
        "presence_penalty",
        "seed",
        "stop_sequences",
        "temperature",
        "thinking",
        "thinking_summary",
        "top_k",
        "top_p",
    }
)
_SET_ELSEWHERE = {
    "max_tokens": "Agent(max_tokens=...)",
    "timeout": "Agent(timeout=...)",
    "max_retries": "Model(retries=...)",
}


def check_options(options: Mapping[str, Any]) -> None:
    for name in options:
        if name in _SET_ELSEWHERE:
            raise ConfigError(f"{name!r} is not a model option. Use {_SET_ELSEWHERE[name]}.")
        if name not in ALLOWED_OPTIONS:
            raise ConfigError(
                f"The model option {name!r} is unknown, or could take a call past its hold. "
                f"The options are: {', '.join(sorted(ALLOWED_OPTIONS))}."
            )
    _check_headers(options.get("extra_headers", {}))


def _check_headers(headers: object) -> None:
    if not isinstance(headers, Mapping) or not all(
        isinstance(text, str) for pair in headers.items() for text in pair
    ):
        raise ConfigError("The option 'extra_headers' must map header names to strings.")
    if any(name.lower() == "anthropic-beta" for name in headers):
        raise ConfigError("Remove the anthropic-beta header: betas can change a call's price.")
    keep_secret_headers(headers)
