"""JSON values, each known by the hash of its content."""

import json
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any, Self

from tenuto.errors import InputError
from tenuto.messages import MAX_MESSAGE_BYTES
from tenuto.values import Saved

_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def digest(text: str) -> str:
    return blake2b(text.encode(), digest_size=16).hexdigest()


@dataclass(frozen=True, slots=True)
class Blob:
    hash: str
    text: str = field(repr=False)
    exact: str | None = field(default=None, repr=False)
    """The JSON of `Saved.exact`."""

    @classmethod
    def of(cls, data: Any, what: str = "A value") -> Self:
        """`data` is plain JSON data or `Saved`. `what` names it if it is too large."""
        saved = data if isinstance(data, Saved) else Saved(data)
        text = _encode(saved.data)
        if (size := len(text.encode())) > MAX_MESSAGE_BYTES:
            raise InputError(
                f"{what} takes {size:,} bytes, and the limit is {MAX_MESSAGE_BYTES:,}. "
                "Keep it elsewhere and pass a reference."
            )
        if saved.exact is None:
            return cls(digest(text), text)
        exact = json.dumps(saved.exact, separators=(",", ":"))  # ASCII keeps a lone surrogate.
        return cls(digest(f"{text}\n{exact}"), text, exact)

    @property
    def value(self) -> Any:
        """A fresh copy each time, so that no reader can change what another sees."""
        return json.loads(self.text)

    @property
    def saved(self) -> Saved:
        return Saved(self.value, json.loads(self.exact) if self.exact else None)
