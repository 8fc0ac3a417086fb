"""The server's own token rule and rates."""

import json
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from itertools import count
from math import ceil
from typing import NamedTuple

from .script import OUTPUT_TOOL, Call, Heard, Say, Seen

MODELS = {
    "anthropic": "anthropic:claude-haiku-4-5",
    "responses": "openai:gpt-5.4-mini",
    "chat": "openai-chat:gpt-4.1-mini",
    "gemini": "google:gemini-3.5-flash",
}


class Rates(NamedTuple):
    """Dollars per million tokens."""

    input: str
    output: str
    cached: str
    cache_write: str


RATES = {
    "amazon.nova-pro-v1:0": Rates("0.8", "3.2", "0.2", "0.8"),
    "gemini-3-pro-preview": Rates("2", "12", "0.2", "2"),
    "coder": Rates("2", "12", "0.2", "2"),
    "phi-4": Rates("0.125", "0.5", "0.125", "0.125"),
    "anthropic/claude-haiku-4.5": Rates("1", "5", "0.1", "1.25"),
    "deepseek-flash": Rates("0.15", "0.6", "0.003", "0.15"),
    "grok-code-fast-1": Rates("0.2", "1.5", "0.02", "0.2"),
    "mistral-small-2603": Rates("0.15", "0.6", "0.015", "0.15"),
    "qwen/qwen3-32b": Rates("0.29", "0.59", "0.29", "0.29"),
    "claude-haiku-4-5": Rates("1", "5", "0.1", "1.25"),
    "claude-opus-4-8": Rates("5", "25", "0.5", "6.25"),
    "claude-opus-5-5": Rates("4", "20", "0.2", "5"),
    "gpt-4.1-mini": Rates("0.4", "1.6", "0.1", "0.4"),
    "gpt-5.4-mini": Rates("0.75", "4.5", "0.075", "0.75"),
    "gpt-5.5": Rates("5", "30", "0.5", "5"),
    "gpt-6-sol": Rates("2", "10", "0.2", "2.5"),
    "gemini-3.5-flash": Rates("1.5", "9", "0.15", "1.5"),
}
UNLISTED_RATES = Rates("1", "2", "1", "1")
_LONG_CONTEXT = 272_000
_LONG_CONTEXT_RATES = {
    "gpt-5.5": Rates("10", "45", "1", "10"),
    "gpt-6-sol": Rates("4", "15", "0.4", "5"),
}

_ids = count(1)


@dataclass
class Outcome:
    """A `Say` once the cap and the token rule are applied: what a format has to write."""

    say: Say
    id: int
    model: str
    pieces: list[str]
    calls: list[Call]
    truncated: bool
    input_tokens: int
    output_tokens: int
    reasoning_tokens: int
    cached_tokens: int
    cache_write_tokens: int
    dialect: str = ""
    factor: Decimal = Decimal(1)
    """Of the list price."""

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def argument_pieces(self, arguments: str) -> list[str]:
        return _pieces(arguments, self.say.argument_chunks) or [""]

    @property
    def signature(self) -> str:
        return f"c2lnbmVk{self.id:08}"  # Gemini's must be base64.

    @property
    def citations(self) -> list[tuple[str, str]]:
        return [(c, c) if isinstance(c, str) else c for c in self.say.citations]

    @property
    def fresh_tokens(self) -> int:
        return self.input_tokens - self.cached_tokens - self.cache_write_tokens

    @property
    def price(self) -> Decimal:
        rates = RATES.get(self.model, UNLISTED_RATES)
        if self.input_tokens > _LONG_CONTEXT:
            rates = _LONG_CONTEXT_RATES.get(self.model, rates)
        counts = self.fresh_tokens, self.output_tokens, self.cached_tokens, self.cache_write_tokens
        total = sum(n * Decimal(rate) for n, rate in zip(counts, rates, strict=True))
        return total * self.factor * Decimal("1.1" if self.say.us_region else 1) / 1_000_000


def tokens(text: str, bytes_per_token: float = 4) -> int:
    size = len(text) if text.isascii() else len(text.encode("utf-8", "surrogatepass"))
    return ceil(size / bytes_per_token)


def as_json(arguments: object) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments or {})


def input_tokens(seen: Seen) -> int:
    per_token = seen.bytes_per_token
    return preamble_tokens(seen) + sum(message_tokens(m, per_token) for m in seen.messages)


def preamble_tokens(seen: Seen) -> int:
    schemas = [*seen.schemas.items(), *([seen.native_schema] if seen.native_schema else [])]
    tools = 300 + tokens(json.dumps(schemas), seen.bytes_per_token) if schemas else 0
    return 3 + tokens(seen.instructions, seen.bytes_per_token) + tools


def message_tokens(message: Heard, per_token: float) -> int:
    return sum(size for _, size in block_tokens(message, per_token))


def block_tokens(message: Heard, per_token: float) -> Iterator[tuple[Hashable, int]]:
    """Each block of a message's content, in order, with its tokens."""
    yield message.role, 4
    for result in message.results:
        yield result, 8 + tokens(result.content, per_token)
    if message.text:
        yield message.text, tokens(message.text, per_token)
    for call in message.calls:
        written = call.name + as_json(call.arguments)
        yield (call.id, written), 8 + tokens(written, per_token)
    for file in message.files:
        yield file, _file_tokens(*file, per_token)


def _file_tokens(media_type: str, data: bytes, per_token: float) -> int:
    if media_type == "application/pdf":
        return 1500 * max(1, data.count(b"/Page"))
    return 1000 if media_type.startswith("image/") else ceil(len(data) / per_token)


def settle(seen: Seen, say: Say, cache_use: tuple[int, int] = (0, 0)) -> Outcome:
    """`cache_use` is the tokens read and written, unless `say` gives its own."""
    number, per_token = next(_ids), seen.bytes_per_token
    text = say.text if isinstance(say.chunks, int) else "".join(say.chunks)
    calls = [Call(*call) for call in say.calls]
    if say.output is not None and OUTPUT_TOOL in seen.schemas:
        calls.append(Call(OUTPUT_TOOL, say.output))
    elif say.output is not None:
        text = as_json(say.output)
    calls = [
        call._replace(id=f"call_{number}_{n}") if call.id is None else call
        for n, call in enumerate(calls)
    ]

    reasoning = tokens(say.reasoning, per_token) + say.hidden_reasoning
    written = text, *(call.name + as_json(call.arguments) for call in calls)
    needed = reasoning + sum(tokens(part, per_token) for part in written)
    wanted = max(1, needed) if say.output_tokens is None else say.output_tokens
    uncapped = reasoning if seen.dialect == "xai" else 0
    billed = min(wanted, (seen.max_tokens or wanted) + uncapped)
    if billed < wanted and billed < needed:
        text, calls = text[: int(max(0, billed - reasoning) * per_token)], []

    read = input_tokens(seen) if say.input_tokens is None else say.input_tokens
    read += 190 if seen.dialect == "xai" else 0  # Its own system prompt.
    cached = min(say.cached_tokens or cache_use[0], read)
    return Outcome(
        say=say,
        id=number,
        model=say.model or seen.model,
        pieces=_pieces(text, say.chunks),
        calls=calls,
        truncated=billed < wanted,
        input_tokens=read,
        output_tokens=billed,
        reasoning_tokens=min(reasoning, billed),
        cached_tokens=cached,
        cache_write_tokens=min(say.cache_write_tokens or cache_use[1], read - cached),
        dialect=seen.dialect,
        factor=_factor(seen),
    )


def _factor(seen: Seen) -> Decimal:
    if seen.dialect == "deepseek":
        return Decimal(2 if datetime.now(UTC).hour in (1, 2, 3, 6, 7, 8, 9) else 1)
    if seen.dialect != "openrouter":
        return Decimal(1)
    # The dearest of three hosts that the request allows.
    limit = seen.body.get("provider", {}).get("max_price", {})
    rates = RATES.get(seen.model, UNLISTED_RATES)
    return next(
        Decimal(factor)
        for factor in ("4", "1", "0.5")
        if float(factor) * float(rates.input) <= limit.get("prompt", 1e9)
        and float(factor) * float(rates.output) <= limit.get("completion", 1e9)
    )


def _pieces(text: str, chunks) -> list[str]:
    if not isinstance(chunks, int) and "".join(chunks) == text:
        return list(chunks)
    n = chunks if isinstance(chunks, int) else len(chunks)
    return [p for i in range(n) if (p := text[len(text) * i // n : len(text) * (i + 1) // n])]
