"""Metadata, and the `where=` that chooses documents by it."""

import contextlib
import json
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from tenuto.checks import check_label
from tenuto.errors import InputError
from tenuto.journal.knowledge.filters import Condition, Label
from tenuto.nodes import digest
from tenuto.values import as_text, jsonable

Where = Mapping[str, Any]
"""By metadata key: a value, a list of which any will do, or bounds such as `{">=": 2020}`."""

MAX_METADATA_BYTES = 64_000
MAX_CHOICES = 10_000
_COMPARISONS = ("<", "<=", ">", ">=")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")


def checked_metadata(metadata: object, owner: str) -> dict[str, Any]:
    """Check metadata and return it as JSON data. `owner` names the document in errors."""
    if not isinstance(metadata, Mapping):
        raise InputError(f"The metadata of {owner} must be a dict, not {type(metadata).__name__}.")
    data = {check_label(key, "A metadata key"): _plain(value) for key, value in metadata.items()}
    if len(as_text(data).encode()) > MAX_METADATA_BYTES:
        raise InputError(f"The metadata of {owner} is over {MAX_METADATA_BYTES:,} bytes of JSON.")
    return data


def labels_of(metadata: Mapping[str, Any]) -> set[Label]:
    """The indexed values that filters match: one for each scalar, and for each item of a list."""
    return {
        Label(key, _digest(item), _number(item))
        for key, value in metadata.items()
        for item in (value if isinstance(value, list) else [value])
        if not isinstance(item, dict | list | None)
    }


def conditions_of(where: object) -> list[Condition]:
    """Check a `where=` filter, and return one condition for each key. Raises `InputError`."""
    if not isinstance(where, Mapping):
        raise InputError(f"A filter must be a dict, not {type(where).__name__}.")
    return [_condition(check_label(key, "A filter's key"), _plain(v)) for key, v in where.items()]


def _condition(key: str, wanted: Any) -> Condition:
    if isinstance(wanted, dict):
        bounds = {sign: n for sign in _COMPARISONS if (n := _number(wanted.get(sign))) is not None}
        if not bounds or len(bounds) < len(wanted):
            raise InputError(
                f"The bounds on {key!r} must map some of {', '.join(_COMPARISONS)} to numbers or "
                f"dates, not {wanted!r:.200}."
            )
        return Condition(key, bounds=tuple(bounds.items()))
    choices = wanted if isinstance(wanted, list) else [wanted]
    # A missing tenant must never come to mean every tenant, or those that have none.
    if any(isinstance(choice, dict | list | None) for choice in choices):
        raise InputError(
            f"The filter on {key!r} takes text, numbers, booleans or dates, not {wanted!r:.200}."
        )
    if len(choices) > MAX_CHOICES:
        raise InputError(f"The filter on {key!r} has over {MAX_CHOICES:,} values.")
    return Condition(key, digests=tuple(sorted(map(_digest, choices))))


def _plain(value: Any) -> Any:
    """JSON data in which a `Decimal` stays a number."""
    if isinstance(value, Mapping):
        return {jsonable(str(key)): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        items = list(map(_plain, value))
        return items if isinstance(value, list | tuple) else sorted(items, key=as_text)
    return jsonable(float(value) if isinstance(value, Decimal) else value)


def _digest(value: Any) -> str:
    is_whole = isinstance(value, float) and value.is_integer()
    return digest(json.dumps(int(value) if is_whole else value))


def _number(value: Any) -> float | None:
    """The value as bounds compare it. A date is a timestamp, in UTC unless it names a zone."""
    with contextlib.suppress(ValueError, OverflowError):
        if type(value) in (int, float):
            return float(value)
        if isinstance(value, str) and _DATE.match(value):
            moment = datetime.fromisoformat(value)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return None
