"""Prices and context windows of hosted models, from the table bundled with `genai-prices`."""

from __future__ import annotations

import re
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from typing import TYPE_CHECKING

from tenuto.models.providers.base import Provider
from tenuto.pricing import Price, Tariff

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice

_DAY = 86_400
_RELEASE = re.compile(
    r"(-latest|-preview|-\d{8}|-\d{4}-\d\d-\d\d|-\d\d-\d{4}|-\d\d-\d\d|-00\d|-0)+$"
)


@dataclass(frozen=True)
class Listing:
    """What the table says of one chat model."""

    tariff: Tariff
    context_window: int | None


def look_up(provider: Provider, name: str) -> Listing | None:
    """A chat model's listing as of today, since the table holds price changes with a start date.

    Returns None if the table lacks the model, or cannot bound what it bills.
    """
    return _look_up(provider, name, int(time.time() // _DAY)) if provider.vendor else None


def embedding_price(provider: Provider, name: str) -> Price | None:
    """An embedding model's price, or None if the table does not list it as one."""
    if not (provider.vendor and (model := _find(provider, name))):
        return None
    rates = model.get_prices(datetime.now(UTC))
    is_embedder = isinstance(rates.input_mtok, Decimal) and rates.output_mtok is None
    return Price(input=str(rates.input_mtok), output=0) if is_embedder else None


def _find(provider: Provider, name: str) -> ModelInfo | None:
    from genai_prices.data_snapshot import get_snapshot

    try:
        return get_snapshot().find_provider_model(name, None, provider.vendor, None)[1]
    except LookupError:
        return None


@lru_cache(maxsize=1024)
def _look_up(provider: Provider, name: str, day: int) -> Listing | None:
    if (model := _find(provider, name)) is None:
        return None
    rates = model.get_prices(datetime.fromtimestamp(day * _DAY, UTC))
    if not (_is_same_model(name, model) and _bills_only_text(model, rates)):
        return None
    # The table rounds some windows down, as from 1,048,576 to a million.
    window = model.context_window and model.context_window * 21 // 20
    return Listing(provider.listed_tariff(model.id, _tariff(rates)), window)


def _is_same_model(name: str, model: ModelInfo) -> bool:
    """Reject a match by prefix alone, which would price a new `x-pro` as the cheaper `x`."""

    def family(text: str) -> str:
        return _RELEASE.sub("", text.lower().replace(".", "-"))

    matched_by_prefix = model.is_match(f"{name}-unlisted")
    return not matched_by_prefix or family(name) == family(model.id)


def _bills_only_text(model: ModelInfo, rates: ModelPrice) -> bool:
    """Whether token rates bound the bill, as they do not for a model that searches or draws."""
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
