"""A context window, and how each provider words its refusal of a request that passes it."""

from dataclasses import dataclass

from .billing import input_tokens
from .script import Reject, Seen


@dataclass(frozen=True)
class Window:
    tokens: int
    shared: bool = False
    """Whether the request's output limit counts too."""
    in_stream: bool = False
    """Whether a streamed request is refused by an event, after HTTP 200."""


def refusal(seen: Seen, window: Window) -> Reject | None:
    """The error for a request that does not fit. It keeps only the phrases that clients go by."""
    read, limit = input_tokens(seen), window.tokens
    output = (seen.max_tokens or 0) if window.shared else 0
    if read + output <= limit:
        return None
    match seen.dialect or seen.format:
        case "anthropic" if read <= limit:
            text = (
                f"input length and `max_tokens` exceed context limit: {read} + {output} > {limit}"
            )
        case "anthropic":
            text = f"prompt is too long: {read} tokens > {limit} maximum"
        case "gemini":
            text = f"input token count ({read}) exceeds the maximum of tokens allowed ({limit})"
        case "responses":
            return Reject(400, message="Too much input.", code="context_length_exceeded")
        case "converse":
            text = "Input is too long."
        case "groq":
            text = "You must reduce the length of the messages."
        case "mistral":
            text = f"Prompt contains {read} tokens, over the {limit} maximum context length."
        case "xai":
            text = f"The maximum prompt length is {limit}, and the request contains {read} tokens."
        case "openrouter":
            parts = f"{read} of text input" + (f", {output} in the output" if output else "")
            text = f"The maximum context length is {limit} tokens here ({parts})."
        case _:
            parts = f"{read} in the messages" + (f", {output} in the completion" if output else "")
            text = f"The maximum context length is {limit} tokens here ({parts})."
            return Reject(400, message=text, code="context_length_exceeded")
    return Reject(400, message=text)
