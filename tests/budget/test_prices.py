from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tenuto.errors import ConfigError
from tenuto.pricing.prices import Price, Tariff
from tenuto.usage import Usage


@pytest.mark.parametrize("field", ["input", "output", "cached", "cache_write"])
@pytest.mark.parametrize("rate", [-1, float("nan"), float("inf"), "cheap"])
def test_a_rate_must_be_an_amount(field, rate):
    with pytest.raises(ConfigError, match=f"{field}="):
        Price(**{"input": 1, "output": 1, field: rate})


def test_each_kind_of_token_has_its_rate():
    tariff = Tariff(Price(input=1, output=5, cached=0.1, cache_write=1.25))
    usage = Usage(1000, 10, cached_tokens=700, cache_write_tokens=200)
    assert tariff.cost(usage) == 100_000 + 70_000 + 250_000 + 50_000


def test_unset_cache_rates_are_the_input_rate_but_zero_is_free():
    usage = Usage(10, 0, cached_tokens=4, cache_write_tokens=4)
    assert Tariff(Price(input=1, output=1)).cost(usage) == 10_000
    assert Tariff(Price(input=1, output=1, cached=0, cache_write=0)).cost(usage) == 2_000


def test_passing_a_threshold_reprices_the_whole_request():
    tariff = Tariff(Price(input=1, output=1), ((100, Price(input=2, output=3)),))
    assert tariff.cost(Usage(100, 10)) == 110_000
    assert tariff.cost(Usage(101, 10)) == 232_000


def test_a_fraction_of_a_nano_dollar_rounds_up():
    tariff = Tariff(Price(input="0.0001", output=0))
    assert tariff.cost(Usage(1, 0)) == tariff.worst_case(1, 0) == 1
    assert not tariff.is_free


rates = st.decimals(0, 100, places=4)
prices = st.builds(
    Price, input=rates, output=rates, cached=st.none() | rates, cache_write=st.none() | rates
)
counts = st.integers(0, 1000)


@settings(derandomize=True, deadline=None)
@given(prices, prices, st.tuples(*[counts] * 6), st.booleans())
def test_no_usage_within_the_bound_costs_more_than_the_worst_case(short, long, sizes, regional):
    fresh, cached, written, output, spare_input, spare_output = sizes
    tariff = Tariff(short, ((1500, long),), regional_factor=Decimal("1.1"))
    usage = Usage(fresh + cached + written, output, cached, written)
    hold = tariff.worst_case(usage.input_tokens + spare_input, output + spare_output)
    assert tariff.cost(usage, regional=regional) <= hold
