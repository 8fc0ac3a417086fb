"""Keeps keys and passwords out of errors, logs and the journal."""

import os

_SHORTEST_SECRET = 8  # Shorter values are placeholders such as "test", and would mangle text.
_secrets: set[str] = set()


def keep_secret(secret: str | None) -> None:
    if secret:
        _secrets.add(secret)


def redact(text: str) -> str:
    keys = (os.environ[name] for name in os.environ if name.endswith(("_API_KEY", "_TOKEN")))
    for secret in sorted({s.strip() for s in (*_secrets, *keys)}, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "[redacted]")
    return text
