"""Recognises a provider's error for a request that is too long, and reads its figures."""

import re

from tenuto.models.backend import Overflow

_TOO_LARGE = 413
_OTHER_CAUSES = {401, 402, 403, 404, 429}
_LONGEST_READ = 4000


def _any_of(*patterns: str) -> re.Pattern[str]:
    """`#` captures a whole number, which may have commas."""
    return re.compile("|".join(patterns).replace("#", r"(\d{1,3}(?:,\d{3})+|\d{1,12})"), re.I)


_SAYS_SO = _any_of(
    r"(?:prompt|input) (?:is )?too long",  # Anthropic, Bedrock, Ollama's cloud
    r"context[ _]?(?:length|window|size)[ _]?(?:has been )?exceed",  # OpenAI's code, LiteLLM
    r"(?:exceed\w*|(?:longer|greater) than) [\w' ]{0,30}"
    r"(?:context|model) (?:length|window|size|limit)",
    r"exceeded model token limit",  # Moonshot
    r"exceed_context_size|context the overflows",  # llama.cpp, LM Studio
    r"maximum (?:context|prompt|allowed input) length",  # OpenAI, vLLM, Mistral, xAI and others
    r"(?:input|prompt) token(?:s| count) .{0,30}exceeds? the (?:max|limit|configured)",  # Gemini
    r"input token count is \d+ but model only supports",  # Vertex
    r"reduce the length of the messages",  # Groq
    r"too many input tokens(?! per)",  # Bedrock
    r"`inputs` tokens \+ `max_new_tokens` must be",  # Text Generation Inference
)
# Groq answers 413 to a request that passes a limit on tokens per minute.
_RATE_LIMIT = _any_of(r"per[ _-]?(?:min|hour|day)", r"\bTP[MD]\b", r"rate[ _]limit_exceeded")
_WINDOW = _any_of(
    r"> # maximum",
    r"\d \+ \d+ > #",
    r"# maximum context length",
    r"(?:context|prompt|model|allowed input) (?:length|size|window) (?:is |of )?(?:only )?\(?#",
    r"(?:tokens allowed|token limit:|(?:configured|the) limit of|supports up to) \(?#",
    r"(?:max input tokens|n_ctx)\W+#",
    r"must be <= #",
)
_INPUT = _any_of(
    r"#(?: tokens)? (?:in|from) (?:the |your )?(?:input )?(?:messages|prompt)",
    r"# (?:input tokens|`inputs` tokens|of text input|tokens >)",
    r"limit: # \+",
    r"(?:resulted in|(?:request|prompt) (?:contains|has)|n_prompt_tokens\W*|got=) ?#",
    r"(?:input token count|prompt token count of|input length|request|input) (?:is )?\(?#",
    r"(?:keep the first|prompt \(length|request input token count:) #",
)
_TOOLS = _any_of(r"# (?:in the functions|of tool input)")
_COUNTS_OUTPUT = _any_of(
    r"[1-9]\d*(?: tokens)? (?:in|for) the (?:completion|output)",
    r"[1-9]\d* output tokens",
    r"max_(?:new_|completion_)?tokens['`]? (?:exceed|is too large|must be <=)",
)


def read_overflow(text: str, status: int, *, is_known: bool = False) -> Overflow | None:
    """What an error says of a request that was too long. None if it is about something else.

    Args:
        text: The error's message, and then its whole body.
        status: Its HTTP status.
        is_known: Whether Pydantic AI has already taken it for an overflow.
    """
    text = text[:_LONGEST_READ]
    if status in _OTHER_CAUSES:
        return None
    is_too_large = status == _TOO_LARGE and not _RATE_LIMIT.search(text)
    if not (is_known or is_too_large or _SAYS_SO.search(text)):
        return None
    # vLLM may stop counting at the limit, and then gives only a lower bound.
    tokens = None if "contains at least" in text else _number(_INPUT, text)
    return Overflow(
        window=_number(_WINDOW, text),
        tokens=tokens and tokens + (_number(_TOOLS, text) or 0),
        includes_output=bool(_COUNTS_OUTPUT.search(text)),
    )


def _number(pattern: re.Pattern[str], text: str) -> int | None:
    found = pattern.search(text)
    return (found and int(found[found.lastindex or 0].replace(",", ""))) or None
