"""The code of the runs in 0.1.0.db, which that release wrote by running this file."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel

from tenuto import Agent, Workflow, tool
from tenuto.testing import FakeModel, call

in_stock = {"a"}
refunded = []


def stocked(sku):
    if sku not in in_stock:
        raise LookupError("sold out")
    return sku


class Order(BaseModel):
    sku: Annotated[str, AfterValidator(stocked)]
    cents: Annotated[int, AfterValidator(lambda euros: euros * 100)]


class Card(BaseModel):
    account: str


class Bank(BaseModel):
    account: str


def order() -> Order:
    return {"sku": "a", "cents": 5}


@tool(approval=True)
def refund(to: Card | Bank, euros: int) -> str:
    refunded.append((to, euros))
    return "Refunded."


def reply(request):
    return call("refund", to={"account": "1"}, euros=5) if len(request.messages) == 1 else "Done."


orders = Workflow("orders").step(order)
clerk = Agent("clerk", model=FakeModel(reply), tools=[refund])

if __name__ == "__main__":
    orders.run_sync(id="order")
    clerk.run_sync("Refund it.", id="refund")
