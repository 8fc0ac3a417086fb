"""JSON values, each stored once under the hash of its content."""

import json
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import islice
from typing import Any, Self

from sqlalchemy import Connection, select

from tenuto.errors import InputError
from tenuto.journal.dialects import upsert
from tenuto.journal.prepared import Prepared
from tenuto.journal.tables import blobs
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


@Prepared
def _store(dialect: str) -> Any:
    insert = upsert(dialect, blobs)
    # The fresh time keeps a prune that is under way from taking a blob that has a new user.
    return insert.on_conflict_do_update(
        index_elements=["hash"], set_={"used_at": insert.excluded.used_at}
    )


def store(conn: Connection, values: Collection[Blob]) -> None:
    if values:
        now = time.time()
        rows = [
            {"hash": blob.hash, "text": blob.text, "exact": blob.exact, "used_at": now}
            for blob in sorted(values, key=lambda blob: blob.hash)
        ]
        _store.each(conn, rows)


def fetch(conn: Connection, hashes: Collection[str]) -> dict[str, Blob]:
    found: dict[str, Blob] = {}
    remaining = iter(hashes)
    while some := list(islice(remaining, 5000)):
        query = select(*blobs.c["hash", "text", "exact"]).where(blobs.c.hash.in_(some))
        found.update((row.hash, Blob(*row)) for row in conn.execute(query))
    return found
