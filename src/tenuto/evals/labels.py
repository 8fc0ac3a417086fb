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
    """Gives each label one spelling, whatever its case, outer spaces, or spaces for underscores."""

    def __init__(self, choices: Iterable[str] = (), aliases: Mapping[str, str] = {}) -> None:
        self.choices = list(choices)
        """All that the definition can give, where that is known."""
        names = {**aliases, **{choice: choice for choice in self.choices}}
        self._spellings = {fold(name): label for name, label in names.items()}

    def canonical(self, value: Any) -> str:
        """A label in the definition's own spelling, or else in the first that was seen."""
        text = as_text(value).strip()
        return text if text in self.choices else self._spellings.setdefault(fold(text), text)


def fold(text: str) -> str:
    """Text in the form in which labels are compared."""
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
