"""The providers that a model's name can start with, a module each.

To add one, give it a module that defines a `Provider`, and list it in `PROVIDERS`. Every module
here loads at start-up, so each imports its SDK only inside the functions that need it.
"""

import re

from tenuto.models.providers.anthropic import ANTHROPIC
from tenuto.models.providers.azure import AZURE
from tenuto.models.providers.base import Provider
from tenuto.models.providers.bedrock import BEDROCK
from tenuto.models.providers.compatible import COMPATIBLE
from tenuto.models.providers.deepseek import DEEPSEEK
from tenuto.models.providers.google import GOOGLE
from tenuto.models.providers.groq import GROQ
from tenuto.models.providers.mistral import MISTRAL
from tenuto.models.providers.ollama import OLLAMA
from tenuto.models.providers.openai import OPENAI, OPENAI_CHAT
from tenuto.models.providers.openrouter import OPENROUTER
from tenuto.models.providers.vertex import VERTEX
from tenuto.models.providers.xai import XAI

LOCAL = Provider("local", is_free=True)
"""Models that run in this process, and so have no address, key or SDK."""

_MAKERS = ANTHROPIC, OPENAI, OPENAI_CHAT, GOOGLE, MISTRAL, DEEPSEEK, XAI
_HOSTS = AZURE, BEDROCK, VERTEX, OPENROUTER, GROQ, OLLAMA, LOCAL
PROVIDERS = {provider.prefix: provider for provider in (*_MAKERS, *_HOSTS)}
# Ollama's names for a model called "mistral". None of Mistral's own begins this way.
_OLLAMA_TAG = re.compile(r"mistral:(latest|instruct|text|v?\d)")


def split_name(name: str) -> tuple[Provider, str]:
    """Split `provider:model` in two. A name with no known prefix is a compatible server's."""
    prefix, colon, rest = name.partition(":")
    has_prefix = colon and prefix in PROVIDERS and not _OLLAMA_TAG.match(name)
    return (PROVIDERS[prefix], rest) if has_prefix else (COMPATIBLE, name)
