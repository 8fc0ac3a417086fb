"""Prices and context windows of hosted models, from the table bundled with `genai-prices`."""

from __future__ import annotations

import re
import time
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from typing import TYPE_CHECKING

from tenuto.pricing.prices import Price, Tariff

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice

_DAY = 86_400
_RELEASE = re.compile(
    r"(-latest|-preview|-\d{8}|-\d{4}-\d\d-\d\d|-\d\d-\d{4}|-\d\d-\d\d|-00\d|-0)+$"
)
_CLAUDE_WITHOUT_REGIONS = re.compile(r"claude-([23v]|\w+-4(-[015])?$)")
_CLAUDE_US_FACTOR = Decimal("1.1")
_CLAUDE_CACHE_WRITE_FACTOR = Decimal("1.25")


@dataclass(frozen=True)
class Listing:
    tariff: Tariff
    context_window: int | None


def look_up(vendor: str, name: str) -> Listing | None:
    """Today's listing. The table holds price changes that start on a date."""
    return _look_up(vendor, name, int(time.time() // _DAY))


def own_tariff(vendor: str | None, price: Price) -> Tariff:
    """The tariff for a price that the user gave."""
    if vendor != "anthropic":
        return Tariff(price)
    if price.cache_write is None:
        price = replace(price, cache_write=price.input * _CLAUDE_CACHE_WRITE_FACTOR)
    return Tariff(price, caches_unasked=False)


@lru_cache(maxsize=1024)
def _look_up(vendor: str, name: str, day: int) -> Listing | None:
    from genai_prices.data_snapshot import get_snapshot

    try:
        _, model = get_snapshot().find_provider_model(name, None, vendor, None)
    except LookupError:
        return None
    rates = model.get_prices(datetime.fromtimestamp(day * _DAY, UTC))
    if not (_is_same_model(name, model) and _bills_only_text(model, rates)):
        return None
    tariff = _tariff(rates)
    if vendor == "anthropic":
        regional = not _CLAUDE_WITHOUT_REGIONS.match(model.id)
        factor = _CLAUDE_US_FACTOR if regional else Decimal(1)
        tariff = replace(tariff, caches_unasked=False, regional_factor=factor)
    # The table rounds some windows down, as from 1,048,576 to a million.
    window = model.context_window and model.context_window * 21 // 20
    return Listing(tariff, window)


def _is_same_model(name: str, model: ModelInfo) -> bool:
    """The table matches by prefix, which would price a new `x-pro` as the cheaper `x`."""

    def family(text: str) -> str:
        return _RELEASE.sub("", text.lower().replace(".", "-"))

    matched_by_prefix = model.is_match(f"{name}-unlisted")
    return not matched_by_prefix or family(name) == family(model.id)


def _bills_only_text(model: ModelInfo, rates: ModelPrice) -> bool:
    """Token rates do not bound a model that searches or draws by itself."""
    priced = rates.input_mtok is not None and rates.output_mtok is not None
    return priced and rates.output_image_mtok is None and "search" not in model.id


def _tariff(rates: ModelPrice) -> Tariff:
    from genai_prices.types import TieredPrices

    columns = rates.input_mtok, rates.output_mtok, rates.cache_read_mtok, rates.cache_write_mtok

    def rate_above(start: int, rate: Decimal | TieredPrices | None) -> Decimal | None:
        if not isinstance(rate, TieredPrices):
            return rate
        return [rate.base, *(tier.price for tier in rate.tiers if tier.start <= start)][-1]

    def price_above(start: int) -> Price:
        fresh, output, cached, write = (rate_above(start, rate) for rate in columns)
        return Price(input=fresh or 0, output=output or 0, cached=cached, cache_write=write)

    starts = {t.start for rate in columns if isinstance(rate, TieredPrices) for t in rate.tiers}
    return Tariff(price_above(-1), tuple((start, price_above(start)) for start in sorted(starts)))
