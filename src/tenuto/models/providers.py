"""The prefixes of model names, and where each provider's address and key come from."""

import os
from dataclasses import dataclass
from urllib.parse import urlsplit

from tenuto.errors import ConfigError
from tenuto.pricing.bounds import IMAGE_TOKENS
from tenuto.redaction import keep_secret, keep_url_secrets

_SCALED_IMAGE_TOKENS = 8_000  # Claude and Gemini count under 5,000 for an image of any size.


@dataclass(frozen=True)
class Provider:
    prefix: str
    vendor: str | None = None
    """Whose price list applies. A provider that has one also needs a key."""
    default_url: str | None = None
    url_variable: str | None = None
    key_variables: tuple[str, ...] = ()
    is_free: bool = False
    image_tokens: int = IMAGE_TOKENS

    def environment(self) -> tuple[str | None, ...]:
        names = (self.url_variable, *self.key_variables)
        return tuple(os.environ.get(name) for name in names if name)

    def find_url(self, given: str | None) -> str | None:
        if not given and self.url_variable and (found := os.environ.get(self.url_variable)):
            return checked_url(found, self.url_variable)
        return given or self.default_url

    def find_key(self, given: str | None, model: str) -> str | None:
        candidates = (given, *map(os.environ.get, self.key_variables))
        key = next((key.strip() for key in candidates if key and key.strip()), None)
        keep_secret(key)
        if key is None and self.vendor:
            raise ConfigError(
                f"{model} needs an API key. Set {self.key_variables[0]}, "
                f'or pass Model("{model}", api_key=...).'
            )
        if key and not (key.isascii() and key.isprintable()):
            raise ConfigError(f"The API key for {model} has characters that no key has. Reset it.")
        return key


_OPENAI = "openai", "https://api.openai.com/v1", "OPENAI_BASE_URL", ("OPENAI_API_KEY",)

ANTHROPIC = Provider(
    "anthropic",
    "anthropic",
    "https://api.anthropic.com",
    "ANTHROPIC_BASE_URL",
    ("ANTHROPIC_API_KEY",),
    image_tokens=_SCALED_IMAGE_TOKENS,
)
OPENAI = Provider("openai", *_OPENAI)
OPENAI_CHAT = Provider("openai-chat", *_OPENAI)
GOOGLE = Provider(
    "google",
    "google",
    "https://generativelanguage.googleapis.com",
    "GOOGLE_GEMINI_BASE_URL",
    ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
    image_tokens=_SCALED_IMAGE_TOKENS,
)
OLLAMA = Provider(
    "ollama",
    None,
    "http://localhost:11434/v1",
    "OLLAMA_BASE_URL",
    ("OLLAMA_API_KEY",),
    is_free=True,
)
LOCAL = Provider("local", is_free=True)
COMPATIBLE = Provider("")
"""Any other server that speaks OpenAI's Chat format. It gets no key from the environment."""

PROVIDERS = {p.prefix: p for p in (ANTHROPIC, OPENAI, OPENAI_CHAT, GOOGLE, OLLAMA, LOCAL)}


def split_name(name: str) -> tuple[Provider, str]:
    """The provider, and its own name for the model."""
    prefix, colon, rest = name.partition(":")
    return (PROVIDERS[prefix], rest) if colon and prefix in PROVIDERS else (COMPATIBLE, name)


def checked_url(url: str, what: str) -> str:
    try:
        parts = urlsplit(url)
        keep_url_secrets(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    except (ValueError, AttributeError):
        pass
    raise ConfigError(f"{what} must be an http or https URL, such as http://localhost:8000/v1.")
