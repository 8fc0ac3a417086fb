"""A prefix cache. Its entries never expire, and a prefix ends between two blocks of content."""

import json
from collections.abc import Iterator
from typing import Any

from .billing import block_tokens, preamble_tokens
from .script import Seen

_LEAST = 1024
_STEP = 128


class PrefixCache:
    def __init__(self) -> None:
        self._kept: set[int] = set()

    def use(self, seen: Seen) -> tuple[int, int]:
        """Return the tokens that a request reads and those that it is billed for writing."""
        prefixes = list(_prefixes(seen))
        if "claude" in seen.model or seen.format in ("anthropic", "converse"):
            return self._use_marks(seen, prefixes)
        # The others cache every prefix unasked and for nothing, in whole steps.
        read = self._longest(prefixes)
        self._kept.update(key for key, _ in prefixes)
        return (read - read % _STEP if read >= _LEAST else 0), 0

    def _use_marks(self, seen: Seen, prefixes: list[tuple[int, int]]) -> tuple[int, int]:
        """Claude keeps only the prefixes that a request marks, and reads none past the last."""
        body, marks = seen.body, []
        system = [m for m in body["messages"][:1] if m["role"] == "system"]
        if _is_marked([system, body.get("system"), body.get("tools"), body.get("toolConfig")]):
            marks.append(prefixes[0])
        if body.get("cache_control") or _is_marked(body["messages"][-1]):
            marks.append(prefixes[-1])
        if not (marks := [(key, tokens) for key, tokens in marks if tokens >= _LEAST]):
            return 0, 0
        end = marks[-1][1]
        read = self._longest([prefix for prefix in prefixes if prefix[1] <= end])
        self._kept.update(key for key, _ in marks)
        return read, end - read

    def _longest(self, prefixes: list[tuple[int, int]]) -> int:
        return next((tokens for key, tokens in reversed(prefixes) if key in self._kept), 0)


def _prefixes(seen: Seen) -> Iterator[tuple[int, int]]:
    """A key and a count of tokens for the instructions and tools, and for each longer prefix."""
    key = hash((seen.model, seen.instructions, json.dumps([seen.schemas, seen.native_schema])))
    tokens = preamble_tokens(seen)
    yield key, tokens
    if "claude" in seen.model:  # These settings are part of the key for its messages.
        settings = [seen.body.get(name) for name in ("thinking", "reasoning", "tool_choice")]
        key = hash((key, json.dumps(settings)))
    for message in seen.messages:
        for block, size in block_tokens(message, seen.bytes_per_token):
            key, tokens = hash((key, block)), tokens + size
            yield key, tokens


def _is_marked(part: Any) -> bool:
    text = json.dumps(part)
    return '"cache_control": {' in text or '"cachePoint": {' in text
