"""Money is whole nano-dollars in the database and `Decimal` dollars outside it."""

from decimal import Decimal, InvalidOperation

from tenuto.errors import ConfigError

Dollars = Decimal | float | int | str

NANOS_PER_DOLLAR = 10**9
_MOST_DOLLARS = 10**9  # Leaves room for sums in a 64-bit column.


def dollars(amount: Dollars, what: str) -> Decimal:
    """Check an amount that a user gave. `what` names it in the error."""
    try:
        value = Decimal(str(amount))
        if 0 <= value <= _MOST_DOLLARS:
            return value
    except InvalidOperation:
        pass
    raise ConfigError(
        f"{what} must be a number of dollars from 0 to {_MOST_DOLLARS:,}, not {amount!r}."
    )


def to_nanos(usd: Decimal) -> int:
    """Convert dollars to nano-dollars, rounding down so that a cap never grows."""
    return int(usd * NANOS_PER_DOLLAR)


def to_usd(nanos: int) -> Decimal:
    """Convert nano-dollars to dollars."""
    return Decimal(nanos) / NANOS_PER_DOLLAR


def format_usd(usd: Decimal) -> str:
    """Format dollars with two to six decimal places, as in "$1.50" or "$0.000125"."""
    whole, _, places = f"{usd:,.6f}".partition(".")
    return f"${whole}.{places.rstrip('0'):0<2}"
