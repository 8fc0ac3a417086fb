"""A loopback server that speaks four providers' wire formats and keeps its own bill.

It shares no code with Tenuto, so that its bill is an independent check on the ledger.
"""

from .billing import MODELS, RATES, UNLISTED_RATES
from .cache import PrefixCache
from .dialects import DIALECTS
from .ollama import Ollama
from .script import Call, Heard, Reject, Result, Say, Seen
from .server import ProviderServer
from .window import Window

__all__ = [
    "DIALECTS",
    "MODELS",
    "RATES",
    "UNLISTED_RATES",
    "Call",
    "Heard",
    "Ollama",
    "PrefixCache",
    "ProviderServer",
    "Reject",
    "Result",
    "Say",
    "Seen",
    "Window",
]
