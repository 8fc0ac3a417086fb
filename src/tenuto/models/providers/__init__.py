"""The providers that a model's name can start with, a module each.

To add one, give it a module that defines a `Provider`, and list it in `PROVIDERS`. Every module
here loads at start-up, so each imports its SDK only inside the functions that need it.
"""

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


def split_name(name: str) -> tuple[Provider, str]:
    """Split `provider:model` in two. A name with no known prefix is a compatible server's."""
    prefix, colon, rest = name.partition(":")
    return (PROVIDERS[prefix], rest) if colon and prefix in PROVIDERS else (COMPATIBLE, name)
