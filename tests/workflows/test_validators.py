"""A validator that converts its value does so once, wherever the value enters a run."""

from concurrent.futures import ThreadPoolExecutor
from typing import Annotated
from uuid import UUID, uuid4

import pytest
from pydantic import AfterValidator, BaseModel, Field

from tenuto import Agent, InputError, RunFailed, TenutoError, Workflow, tool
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


async def test_an_instance_that_would_read_back_changed_is_refused():
    def make() -> Payment:
        return Payment(cents=5)

    with pytest.raises(InputError, match="changes each time"):
        await pay.run(Payment(cents=5))
    with pytest.raises(RunFailed, match="changes each time"):
        await Workflow("make").step(make).run()


async def test_a_default_is_made_once():
    class Order(BaseModel):
        id: UUID = Field(default_factory=uuid4)

    flow = Workflow("order", input=Order).step(lambda s: s.input.id == s.input.id)

    assert (await flow.run({})).output is True


async def test_a_thread_that_a_step_starts_cannot_skip_approval():
    paid = []

    @tool(approval=True)
    def refund() -> None:
        paid.append(1)

    def in_a_pool() -> None:
        with ThreadPoolExecutor() as pool:
            pool.submit(refund).result()

    with pytest.raises(RunFailed, match="needs approval"):
        await Workflow("flow").step(in_a_pool).run()
    with pytest.raises(TenutoError, match="needs approval"):
        await refund.acall()
    assert paid == []


async def test_in_the_result_of_a_tool_that_code_calls():
    @tool
    def quote(as_data: bool) -> Payment:
        return {"cents": 5} if as_data else Payment(cents=5)

    flow = Workflow("quote").step(lambda state: quote(state.input).cents)

    assert (await flow.run(True)).output == 500
    with pytest.raises(RunFailed, match="changes each time"):
        await flow.run(False)
