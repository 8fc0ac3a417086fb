"""A validator that converts its value does so once, wherever the value enters a run."""

from typing import Annotated
from uuid import UUID, uuid4

import pytest
from pydantic import AfterValidator, BaseModel, Field

from tenuto import Agent, Workflow, tool
from tenuto.testing import call

pytestmark = pytest.mark.sqlite_only


class Payment(BaseModel):
    cents: Annotated[int, AfterValidator(lambda euros: euros * 100)]


def cents_of(payment: Payment) -> int:
    return payment.cents


pay = Workflow("pay", input=Payment).step(cents_of)


async def test_in_an_input():
    assert (await pay.run({"cents": 5})).output == 500


async def test_in_an_answer():
    run = await Workflow("ask").await_human("amount", schema=Payment).step(cents_of).run()

    assert (await run.resume({"cents": 5})).output == 500


async def test_in_a_delegated_task(fake):
    agent = Agent("support", tools=[pay])
    model = fake(agent, call(pay, cents=5), "Done.")

    await agent.run("Pay")

    assert model.tool_results[0].content == 500


async def test_in_an_instance():
    def make() -> Payment:
        return Payment(cents=5)

    assert (await pay.run(Payment(cents=5))).output == 500
    assert (await Workflow("make").step(make).step(pay).run()).output == 500


async def test_a_default_is_made_once():
    class Order(BaseModel):
        id: UUID = Field(default_factory=uuid4)

    flow = Workflow("order", input=Order).step(lambda s: s.input.id == s.input.id)

    assert (await flow.run({})).output is True


async def test_in_the_result_of_a_tool_that_code_calls():
    @tool
    def quote(as_data: bool) -> Payment:
        return {"cents": 5} if as_data else Payment(cents=5)

    flow = Workflow("quote").step(lambda state: quote(state.input).cents)

    assert [(await flow.run(as_data)).output for as_data in (True, False)] == [500, 500]
