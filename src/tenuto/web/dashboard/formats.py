"""Figures, times and texts as a page shows them."""

import re
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from decimal import Decimal
from json import dumps
from typing import Any

from pydantic_core import from_json

from tenuto.pricing import format_usd, to_usd

_HIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_FOUR_PLACES = Decimal("0.0001")


def visible(text: str) -> str:
    """Escape the characters that hide or reorder text, in a way that keeps JSON valid."""
    return _HIDDEN.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def usd(amount: int | Decimal) -> str:
    """Nano-dollars or dollars, to as many places as line up in a column."""
    dollars = to_usd(amount) if isinstance(amount, int) else amount
    if dollars >= 1 or not dollars:
        return f"${dollars:,.2f}"
    return f"${dollars:.4f}" if dollars >= _FOUR_PLACES else "<$0.0001"


def exact_usd(amount: int | Decimal) -> str:
    return format_usd(to_usd(amount) if isinstance(amount, int) else amount)


def number(count: int) -> str:
    return f"{count:,}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def share(part: float | Decimal, whole: float | Decimal | None) -> float:
    """A percentage from 0 to 100, for the length of a bar."""
    return round(min(100 * float(part) / float(whole), 100), 2) if whole else 0


def percent(fraction: float | None) -> str:
    return "n/a" if fraction is None else f"{fraction:.1%}"


def json(data: Any) -> str:
    return dumps(data, ensure_ascii=False)


def duration(seconds: float) -> str:
    for unit, length in ("d", 86_400), ("h", 3_600), ("min", 60):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.1f} s" if seconds >= 1 else f"{max(seconds, 0) * 1000:.0f} ms"


def relative(moment: float | datetime) -> str:
    seconds = time.time() - _utc(moment).timestamp()
    if abs(seconds) < 120:
        return "just now" if seconds >= 0 else f"in {-seconds:.0f} s"
    return f"{duration(seconds)} ago" if seconds > 0 else f"in {duration(-seconds)}"


def timestamp(moment: float | datetime) -> str:
    return _utc(moment).strftime("%Y-%m-%d %H:%M:%SZ")


def gist(opening: str | None) -> str:
    """The start of a value's JSON as one line of its contents."""
    try:
        data = from_json(opening or "null", allow_partial="trailing-strings")
    except ValueError:
        return ""
    return visible(" ".join(" · ".join(_leaves(data)).split()))


def _leaves(data: Any) -> Iterator[str]:
    if isinstance(data, dict) and isinstance(data.get("data"), str) and len(data["data"]) > 100:
        yield "[data]"
    elif isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            yield from _leaves(item)
    elif isinstance(data, bool):
        yield "yes" if data else "no"
    elif data is not None:
        yield str(data)


def _utc(moment: float | datetime) -> datetime:
    return moment if isinstance(moment, datetime) else datetime.fromtimestamp(moment, UTC)


FILTERS: list[Callable[..., object]] = [usd, exact_usd, number, counted, share, percent]
FILTERS += [duration, relative, timestamp, visible, json, gist]
