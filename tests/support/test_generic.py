from datetime import date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from typing import Annotated, Literal
from uuid import UUID

from pydantic import BaseModel, Field, HttpUrl

from tests.support.generic import example_of


class Colour(Enum):
    RED = "red"


class Everything(BaseModel):
    colour: Colour
    kind: Literal["only"]
    times: tuple[date, datetime, timedelta]
    where: HttpUrl
    id: UUID
    price: Decimal = Field(gt=100)
    chance: float = Field(gt=0, lt=1)
    debt: int = Field(lt=-3)
    dozens: int = Field(multiple_of=12)
    codes: list[Annotated[str, Field(min_length=10, max_length=10)]] = Field(min_length=3)
    tags: set[str]
    extras: dict[str, int]
    children: list["Everything"]
    parent: "Everything | None"


def test_an_example_fits_its_schema():
    assert Everything.model_validate(example_of(Everything.model_json_schema())).children
