"""The application that the command-line tests run."""

from decimal import Decimal

from pydantic import BaseModel

from tenuto import Agent, Attachment, Workflow, tool

APP = __name__
paid: list[Decimal] = []


class Order(BaseModel):
    id: int
    receipt: Attachment | None = None


class SignOff(BaseModel):
    approved: bool
    note: str = ""


@tool(approval=True)
def refund(amount: Decimal) -> str:
    """Pay a refund."""
    print("paying")
    paid.append(amount)
    return f"paid {amount}"


helper = Agent("helper", instructions="Be brief.")
clerk = Agent("clerk", tools=[refund])
support = Agent("support", tools=[clerk])
checker = Agent("checker", input=Order, output=SignOff)
greeting = Workflow("greeting").step(helper, "Greet {{ who }}")
contract = (
    Workflow("contract", input=str)
    .when(lambda s: "risky" in s.input, then=helper, name="risky")
    .await_human("sign_off", reason="Final sign-off", schema=SignOff)
    .await_human("reference", schema=str)
    .await_event("payment.confirmed", schema=int)
    .step(lambda s: [s["reference"], s["payment_confirmed"]], name="filed")
)


@tool(approval=True)
def fetch(page: int, key: str) -> tuple[int, str]:
    """Fetch a page."""
    return page, key


caller = Agent("caller", tools=[fetch])
