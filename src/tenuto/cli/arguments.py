"""From typed words to values."""

import json
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from tenuto.errors import InputError
from tenuto.pricing.limits import Budget

_AGO = re.compile(r"(\d{1,4})\s*([smhdw])")
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def json_of(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{what} is not valid JSON: {error}.") from None


def value_of(text: str, what: str) -> Any:
    """JSON, or else text. What begins like an object or a list is a slip, and not text."""
    try:
        return json_of(text, what)
    except InputError:
        if text.lstrip().startswith(("{", "[")):
            raise
        return text


def readings_of(text: str) -> list[Any]:
    """A label typed as `42` may have been stored as text or as a number."""
    try:
        return [text, json_of(text, "The value")]
    except InputError:
        return [text]


def pairs_of(given: Sequence[str] | None, option: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for each in given or ():
        key, equals, value = each.partition("=")
        if not (key and equals):
            raise InputError(f"{option} takes KEY=VALUE, not {each!r}.")
        if pairs.setdefault(key, value) != value:
            raise InputError(f"{option} gives {key!r} two values.")
    return pairs


def moment_of(text: str, option: str) -> datetime:
    """A time ago, such as `2h`, or an ISO date or time, which is local unless it says otherwise."""
    if ago := _AGO.fullmatch(text.strip()):
        return datetime.now(UTC) - timedelta(**{_UNITS[ago[2]]: int(ago[1])})
    try:
        return datetime.fromisoformat(text.strip()).astimezone()
    except (ValueError, OverflowError):
        raise InputError(
            f"{option} takes a time ago (30m, 2h, 7d) or a date (2026-01-31, 2026-01-31T09:00), "
            f"not {text!r}."
        ) from None


def budget_of(
    usd: str | None, calls: int | None = None, *, name: str | None = None
) -> Budget | None:
    if usd is None and calls is None:
        return None
    return Budget(usd, calls=calls, name=name)
