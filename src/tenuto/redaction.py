"""Keeps keys and passwords out of errors, logs and the journal."""

import json
import os
import re
from base64 import b64encode
from collections.abc import Iterator, Mapping
from functools import lru_cache
from urllib.parse import parse_qsl, quote, quote_plus, unquote

_MASK = "[redacted]"
_SHORTEST_SECRET = 8
_SHORTEST_MIXED_SECRET = 6  # Such as "hunter2", which no ordinary word resembles.
# Development defaults protect nothing, and masking them would mangle the words they are.
_PLACEHOLDERS = {"changeme", "disabled", "password", "postgres", "required", "true", "false"}

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_ENDING = re.compile(
    r"(password|passwd|passphrase|secret|credential|cookie)s?$"
    r"|(token|dsn|authorization|connectionstring|secretkeybase)$"
    r"|(api|access|account|admin|app|auth|client|encryption|license|master|private|secret"
    r"|service|signing|subscription)keys?$"
)
_PLAIN_TOKENS = {"bos", "continuation", "eos", "next", "pad", "page", "per", "stop"}
_QUALIFIERS = {"b", "base", "dev", "hash", "json", "live", "prod", "production", "staging", "value"}
_SECRET_HEADER = re.compile("auth|key|token|secret|passw|cookie|signature", re.IGNORECASE)

_URL_PASSWORD = re.compile(r"""(://[^\s/:"'<>\\]*:)([^\s/?#"'<>\\]+)(?=@)""")
# The value is only looked at, not consumed, because it may hold a further pair.
_PAIR = re.compile(
    r"""(?<![\w-])(?P<name>[\w-]{3,64})(?=(?:\\?["'])?(?:\s?[:=]\s?|(?<=["']),\s)(?:b?\\?["'])?"""
    r"""(?P<scheme>(?i:bearer|basic|token)\s)?(?P<value>[^\s"'\\&<>,;()\[\]{}]{8,4096}))"""
)

_secrets: set[str] = set()


def is_secret_name(name: str) -> bool:
    """Whether a variable, field or header of this name holds a credential.

    Case and separators do not matter: `DB_PASSWORD`, `apiKey` and `x-auth-token` do, while
    `PWD`, `max_tokens`, `sort_key` and `PASSWORD_FILE` do not.
    """
    words = [word.lower() for word in _WORD.findall(name)]
    while words and words[-1] in _QUALIFIERS:
        words.pop()
    if words[-1:] == ["auth"]:
        return True
    if len(words) > 1 and words[-1] in ("pwd", "pass"):
        return words[-2] not in ("old", "first", "second", "last", "must", "did", "is")
    if len(words) > 1 and words[-1] == "token":
        return words[-2] not in _PLAIN_TOKENS
    return bool(_SECRET_ENDING.search("".join(words)))


def keep_secret(secret: str | None) -> None:
    """Have this value masked from now on, wherever it is quoted."""
    if secret:
        _secrets.update(_spellings(secret))


def keep_secret_headers(headers: Mapping[str, str]) -> None:
    """`keep_secret` for the credentials among these HTTP headers."""
    for name, value in headers.items():
        if _SECRET_HEADER.search(name):
            keep_secret(value.rpartition(" ")[2])
        if "cookie" in name.lower():
            for cookie in value.split(";"):
                keep_secret(cookie.partition("=")[2])


def keep_url_secrets(url: str) -> None:
    """`keep_secret` for the password in a URL, and for the credentials in its query."""
    for match in _URL_PASSWORD.finditer(url):
        user, password = unquote(match[1][3:]), unquote(match[2])
        basic_auth = b64encode(f"{user}{password}".encode(errors="replace")).decode()
        for secret in match[2], password, basic_auth:
            keep_secret(secret)
    for name, value in parse_qsl(url.partition("?")[2]):
        if is_secret_name(name) or name.lower() in ("key", "sig", "signature"):
            keep_secret(value)


def keep_secret_variables(variables: Mapping[str, str]) -> None:
    """`keep_secret` for the credentials among the variables that a program is given."""
    for name, value in variables.items():
        _secrets.update(_secrets_in_variable(name, value))
        if name.upper().endswith("KEY"):
            keep_secret(value)


def redact(text: str) -> str:
    """Mask the secrets that this process knows, and whatever else is written like one.

    That is a password in a URL, or a value beside a secret's name. For errors and logs.
    """
    text = _URL_PASSWORD.sub(_mask_url_password, redact_known(text))
    kept, position = [], 0
    for pair in _PAIR.finditer(text):
        if pair.start("value") >= position and _is_credential(pair):
            kept += [text[position : pair.start("value")], _MASK]
            position = pair.end("value")
    return "".join([*kept, text[position:]])


def redact_known(text: str) -> str:
    """Mask only the secrets that this process was given. For results, which are not to change."""
    known = _secrets.union(*(_secrets_in_variable(*each) for each in os.environ.copy().items()))
    for secret in sorted(known, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, _MASK)
        elif secret in text:
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", _MASK, text)
    return text


@lru_cache(maxsize=4096)
def _secrets_in_variable(name: str, value: str) -> frozenset[str]:
    found = [unquote(match[2]) for match in _URL_PASSWORD.finditer(value)]
    # STRIPE_KEY is a credential and SORT_KEY is not, which only their values show.
    is_key = name.upper().endswith("_KEY") and len(value) >= 16 and _is_mixed(value)
    is_file = value.startswith("/") and os.path.exists(value)  # noqa: PTH110 - Path's can raise.
    if (is_secret_name(name) or is_key or name.endswith("_TOKEN")) and not is_file:
        found.append(value)
    return frozenset(spelling for secret in found for spelling in _spellings(secret))


def _spellings(secret: str) -> Iterator[str]:
    """As it is, and as a URL, a `repr` or JSON would quote it."""
    secret = secret.strip()
    shortest = _SHORTEST_MIXED_SECRET if _is_mixed(secret) else _SHORTEST_SECRET
    if len(secret) >= shortest and secret.lower() not in _PLACEHOLDERS:
        raw = secret.encode(errors="replace")
        yield from (secret, quote(raw, safe=""), quote_plus(raw))
        yield from (repr(secret)[1:-1], json.dumps(secret)[1:-1])


def _is_mixed(value: str) -> bool:
    return any(map(str.isdigit, value)) and any(map(str.isalpha, value))


def _mask_url_password(match: re.Match[str]) -> str:
    return match[0] if match[2] in ("PASSWORD", "***") else match[1] + _MASK


def _is_credential(pair: re.Match[str]) -> bool:
    """Prose and source code also put words after "token:" and "password=", but not such ones."""
    is_path = pair["value"].startswith(("/", "./", "~/")) and "credential" in pair["name"].lower()
    looks_secret = bool(pair["scheme"]) or (_is_mixed(pair["value"]) and not is_path)
    return looks_secret and is_secret_name(pair["name"])
