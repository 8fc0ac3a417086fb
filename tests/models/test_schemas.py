from __future__ import annotations

import socket
from collections.abc import Callable
from datetime import date
from decimal import Decimal
from functools import partial, wraps
from typing import TYPE_CHECKING, Annotated

import pytest
from pydantic import BaseModel, Field, ValidationError

from tenuto.errors import ConfigError
from tenuto.models.schemas import describe_function

if TYPE_CHECKING:
    from fractions import Fraction


class Item(BaseModel):
    sku: str


def refund(ctx: Fraction, item: Item, amount: Decimal, on: date | None = None) -> Fraction:
    """Pay a refund.

    Only once per order.

    Args:
        ctx: Not for the model.
        amount: In dollars.
    """


def test_the_docstring_describes_the_function_and_its_parameters():
    schema = describe_function(refund, skip={"ctx"})
    assert schema.description == "Pay a refund.\n\nOnly once per order."
    assert list(schema.parameters["properties"]) == ["item", "amount", "on"]
    assert schema.parameters["required"] == ["item", "amount"]
    assert schema.parameters["properties"]["amount"]["description"] == "In dollars."


def test_json_data_becomes_typed_arguments():
    given = {"item": {"sku": "a"}, "amount": "1.10", "on": "2026-01-02"}
    arguments = describe_function(refund, skip={"ctx"}).validate(given)
    assert arguments == {"item": Item(sku="a"), "amount": Decimal("1.10"), "on": date(2026, 1, 2)}


@pytest.mark.parametrize("wrong", [{"amount": "lots"}, {"ctx": 1}, {"argument 0": 1}])
def test_wrong_and_unknown_arguments_are_refused_by_name(wrong):
    with pytest.raises(ValidationError) as caught:
        describe_function(refund, skip={"ctx"}).validate(
            {"item": {"sku": "a"}, "amount": 1, **wrong}
        )
    assert caught.value.errors()[0]["loc"] == tuple(wrong)


def test_any_parameter_name_works():
    def odd(json: int, _id: int, model_config: int, *, title: int = 4): ...

    schema = describe_function(odd)
    given = {"json": 1, "_id": 2, "model_config": 3}
    assert schema.validate(given) == {**given, "title": 4}
    assert list(schema.parameters["properties"]) == [*given, "title"]


def test_field_constraints_and_descriptions_are_kept():
    def rate(score: Annotated[int, Field(le=10, description="Out of ten.")], n: int = Field(2)): ...

    schema = describe_function(rate)
    assert schema.parameters["properties"]["score"]["description"] == "Out of ten."
    assert schema.validate({"score": 3}) == {"score": 3, "n": 2}
    with pytest.raises(ValidationError):
        schema.validate({"score": 11})


class Shop:
    def find(self, item: Item):
        """Find it."""

    __call__ = find


def find(shop: Shop, item: Item):
    """Find it."""


@wraps(Shop().find)
def logged(*args, **kwargs): ...


@pytest.mark.parametrize(
    "fn", [Shop().find, Shop(), partial(find, Shop()), partial(find, shop=Shop()), logged]
)
def test_every_kind_of_callable(fn):
    schema = describe_function(fn)
    assert schema.description == "Find it."
    assert schema.validate({"item": {"sku": "a"}}) == {"item": Item(sku="a")}


def starred(*ids: int): ...
def keyworded(**ids: int): ...
def positional(id: int, /): ...
def untyped(id): ...
def unresolved(id: Fraction): ...
def opaque(id: socket.socket): ...
def higher_order(id: Callable[[], int]): ...


@pytest.mark.parametrize(
    "fn", [starred, keyworded, positional, untyped, unresolved, opaque, higher_order]
)
def test_a_function_that_a_model_cannot_call_is_refused_by_name(fn):
    with pytest.raises(ConfigError, match=fn.__name__):
        describe_function(fn)
