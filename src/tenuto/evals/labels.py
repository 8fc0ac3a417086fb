"""Labels as people type them and models write them, each brought to one spelling."""

import unicodedata
from collections.abc import Iterable, Mapping
from decimal import Decimal, InvalidOperation
from typing import Any

from tenuto.values import as_text

_TRUTHS = {
    **dict.fromkeys(("true", "yes", "y", "1"), True),
    **dict.fromkeys(("false", "no", "n", "0"), False),
}


class Labels:
    """Letter case, outer spaces, and a space for an underscore make no difference."""

    def __init__(self, choices: Iterable[str] = (), aliases: Mapping[str, str] = {}) -> None:
        self.choices = list(choices)
        """All that the definition can give, where that is known."""
        names = {**aliases, **{choice: choice for choice in self.choices}}
        self._spellings = {fold(name): label for name, label in names.items()}

    def spell(self, value: Any) -> str:
        """The definition's own spelling, or else the first that was seen."""
        text = as_text(value).strip()
        return text if text in self.choices else self._spellings.setdefault(fold(text), text)


def fold(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().replace("_", " ").split())


def as_truth(value: Any) -> bool | None:
    return _TRUTHS.get(fold(as_text(value)))


def as_number(value: Any) -> str | None:
    """One spelling for 3, "3.0" and "3.00"."""
    try:
        number = Decimal(as_text(value))
        return f"{number.normalize():f}" if abs(number.adjusted()) < 100 else None
    except InvalidOperation:
        return None
