"""What tokens cost."""

from dataclasses import dataclass
from decimal import Decimal
from math import ceil

from tenuto.pricing.limits import NANOS_PER_DOLLAR, Dollars, dollars
from tenuto.usage import Usage

_MILLION = 1_000_000
_NANOS_PER_TOKEN = NANOS_PER_DOLLAR // _MILLION  # At one dollar per million tokens.
_PLAUSIBLE_RATIO = 20
_PLAUSIBLE_FEES = 5 * NANOS_PER_DOLLAR


@dataclass(frozen=True, init=False)
class Price:
    """A model's rates, in dollars per million tokens.

    Args:
        input: The rate for input that is neither read from a prompt cache nor written to one.
        output: The rate for output, reasoning included.
        cached: The rate for input that is read from the cache. By default, `input`.
        cache_write: The rate for input that is written to the cache. By default, `input`, or
            1.25 times that on Claude.
        per_request: A fee for each request, in dollars. By default, none.

    Raises:
        ConfigError: A rate is not a number of dollars, or is negative.
    """

    input: Decimal
    output: Decimal
    cached: Decimal | None
    cache_write: Decimal | None
    per_request: Decimal

    def __init__(
        self,
        *,
        input: Dollars,
        output: Dollars,
        cached: Dollars | None = None,
        cache_write: Dollars | None = None,
        per_request: Dollars = 0,
    ) -> None:
        for name, rate in ("input", input), ("output", output), ("per_request", per_request):
            object.__setattr__(self, name, dollars(rate, f"Price({name}=)"))
        for name, optional in ("cached", cached), ("cache_write", cache_write):
            checked = None if optional is None else dollars(optional, f"Price({name}=)")
            object.__setattr__(self, name, checked)

    def _charge(self, usage: Usage) -> Decimal:
        """What one request costs, in millionths of a dollar."""
        fresh = max(0, usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens)
        return (
            fresh * self.input
            + usage.cached_tokens * (self.input if self.cached is None else self.cached)
            + usage.cache_write_tokens
            * (self.input if self.cache_write is None else self.cache_write)
            + usage.output_tokens * self.output
            + self.per_request * _MILLION
        )

    def _highest_charge(self, input_tokens: int, max_tokens: int, may_write_cache: bool) -> Decimal:
        write = self.cache_write if may_write_cache else None
        rate = max(self.input, self.cached or self.input, write or self.input)
        return input_tokens * rate + max_tokens * self.output + self.per_request * _MILLION


@dataclass(frozen=True)
class Tariff:
    """Every rate at which one model may bill. Amounts are nano-dollars, rounded up."""

    price: Price
    tiers: tuple[tuple[int, Price], ...] = ()
    """Thresholds of input tokens, ascending, each with the price of a whole request above it."""
    caches_unasked: bool = True
    """Whether a request that does not ask for caching can be billed for a cache write."""
    regional_factor: Decimal = Decimal(1)
    """Multiplies the bill where the account keeps its calls in one region."""
    factor: Decimal = Decimal(1)
    """Multiplies every bill, as in a cloud's dearer regions."""

    @property
    def is_free(self) -> bool:
        return self.worst_case(1, 1) == 0 and not self.tiers

    def worst_case(self, input_tokens: int, max_tokens: int, *, cache: bool = True) -> int:
        """The most that a call can cost with up to this many tokens in and out."""
        may_write_cache = cache or self.caches_unasked
        dearest = max(
            price._highest_charge(input_tokens, max_tokens, may_write_cache)
            for price in self._prices_up_to(input_tokens)
        )
        return ceil(dearest * self.factor * self.regional_factor * _NANOS_PER_TOKEN)

    def cost(self, usage: Usage, *, regional: bool = False) -> int:
        """What a call with this usage costs. `regional` applies `regional_factor`."""
        charge = self._prices_up_to(usage.input_tokens)[-1]._charge(usage) * self.factor
        return ceil(charge * (self.regional_factor if regional else 1) * _NANOS_PER_TOKEN)

    def _prices_up_to(self, input_tokens: int) -> list[Price]:
        return [self.price, *(price for start, price in self.tiers if input_tokens > start)]


FREE = Tariff(Price(input=0, output=0))


def reconcile_cost(by_tokens: int, stated: Decimal, *, may_be_lower: bool) -> int:
    """What to book for a call whose reply states its cost, in nano-dollars.

    A figure that is far from the price of the tokens is taken to be in another unit, and ignored.

    Args:
        by_tokens: The price of the call's tokens, in nano-dollars.
        stated: The reply's figure, supposedly in dollars. Zero if it has none.
        may_be_lower: Whether the server is known to state the whole cost in dollars.
    """
    nanos = ceil(stated * NANOS_PER_DOLLAR)
    lowest = by_tokens / _PLAUSIBLE_RATIO if may_be_lower else by_tokens
    highest = by_tokens * _PLAUSIBLE_RATIO + _PLAUSIBLE_FEES
    return nanos if lowest <= nanos <= highest else by_tokens
