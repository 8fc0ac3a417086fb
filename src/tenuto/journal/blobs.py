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

_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def digest(text: str) -> str:
    return blake2b(text.encode(), digest_size=16).hexdigest()


@dataclass(frozen=True, slots=True)
class Blob:
    hash: str
    text: str = field(repr=False)

    @classmethod
    def of(cls, data: Any, what: str = "A value") -> Self:
        """`data` is plain JSON data. `what` names it if it is too large."""
        text = _encode(data)
        if (size := len(text.encode())) > MAX_MESSAGE_BYTES:
            raise InputError(
                f"{what} takes {size:,} bytes, and the limit is {MAX_MESSAGE_BYTES:,}. "
                "Keep it elsewhere and pass a reference."
            )
        return cls(digest(text), text)

    @property
    def value(self) -> Any:
        """A fresh copy each time, so that no reader can change what another sees."""
        return json.loads(self.text)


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
            {"hash": blob.hash, "text": blob.text, "used_at": now}
            for blob in sorted(values, key=lambda blob: blob.hash)
        ]
        _store.each(conn, rows)


def fetch(conn: Connection, hashes: Collection[str]) -> dict[str, Blob]:
    found: dict[str, Blob] = {}
    remaining = iter(hashes)
    while some := list(islice(remaining, 5000)):
        rows = conn.execute(select(blobs.c.hash, blobs.c.text).where(blobs.c.hash.in_(some)))
        found.update((hash_, Blob(hash_, text)) for hash_, text in rows)
    return found
