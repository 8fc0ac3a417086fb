"""A support desk with scripted models, whose runs fill every page."""

import asyncio
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Literal

from pydantic import BaseModel, Field

from tenuto import Agent, Price, Review, Ruling, Step, Workflow, tool
from tenuto.messages import OUTPUT_TOOL, Reply, ToolCall
from tenuto.testing import FakeModel, call, say
from tenuto.usage import Usage

TICKET = "My espresso grinder (order 4471) arrived with a cracked hopper. I'd like my money back."
TASK = "Order 4471 arrived with a cracked hopper. Refund it if the policy allows."
POLICY = (
    "Decide whether an order can be refunded. Damage reported within 30 days is refunded in "
    "full. Always look the order up first."
)
SMALL = "anthropic:claude-haiku-4-5", Price(input=1, output=5)
LARGE = "anthropic:claude-sonnet-4-6", Price(input=3, output=15)


class Triage(BaseModel):
    category: Literal["billing", "shipping", "technical", "account"]


class SignOff(BaseModel):
    approved: bool = Field(description="Whether the reply may go to the customer.")
    note: str = ""


def answer(value: BaseModel) -> Reply:
    return say("", ToolCall(OUTPUT_TOOL, value.model_dump_json()))


@dataclass
class Desk:
    pace: float = 0
    """Seconds for each hundred output tokens."""
    paid: list[Decimal] = field(default_factory=list)

    def __post_init__(self) -> None:
        async def lookup_order(order_id: int) -> dict:
            """Fetch one order."""
            await asyncio.sleep(self.pace / 2)
            return {"item": "Espresso grinder", "total": "189.00", "delivered": "4 days ago"}

        @tool(approval=True)
        def issue_refund(order_id: int, amount: Decimal) -> str:
            """Pay a refund."""
            self.paid.append(amount)
            return f"Refunded ${amount} to the original card."

        triage = self._agent("triage", SMALL, [answer(Triage(category="billing"))], output=Triage)
        refunds = self._agent(
            "refunds",
            SMALL,
            [
                say("", call(lookup_order, order_id=4471)),
                say(
                    "It was delivered 4 days ago and is damaged, so a full refund is due.",
                    call(issue_refund, order_id=4471, amount="189.00"),
                ),
                say("The refund is dealt with."),
            ],
            instructions=POLICY,
            tools=[lookup_order, issue_refund],
        )
        billing = self._agent(
            "billing",
            LARGE,
            [say("", call(refunds, task=TASK)), say("Order 4471 is settled.")],
            tools=[refunds],
        )
        writer = Agent(
            "writer",
            model=self._model(
                LARGE,
                lambda request: say(
                    "We're sorry about the cracked hopper. $189.00 will be back on your card "
                    "within five days."
                    if "Feedback" in request.messages[0].text
                    else "Your refund has been processed."
                ),
            ),
        )
        critic = Agent(
            "critic",
            output=Review,
            model=self._model(
                SMALL,
                lambda request: answer(
                    Review(feedback="Warm and specific.", score=9, approved=True)
                    if "sorry" in request.messages[0].text
                    else Review(feedback="Apologise, and give the amount.", score=4, approved=False)
                ),
            ),
        )
        self.support = (
            Workflow("support")
            .step(triage)
            .route(lambda s: s[triage].category, {"billing": billing})
            .evaluate(writer, "Reply to: {{ input }}", evaluator=critic, name="reply")
            .await_human("sign_off", reason="Send this? {{ outputs.reply }}", schema=SignOff)
        )

        ruling = Ruling(conclusion="Sign, once liability is capped.", converged=True)
        buyer = self._agent("buyer", LARGE, [say("The price is 12% under the next offer.")])
        counsel = self._agent("counsel", LARGE, [say("Clause 9 leaves liability unlimited.")])
        judge = self._agent("judge", SMALL, [answer(ruling)], output=Ruling)
        self.review = (
            Workflow("contract_review")
            .parallel(Step(buyer, name="financial"), Step(counsel, name="legal"))
            .debate([buyer, counsel], "Should we sign?", judge=judge)
        )

    def _agent(self, name, model, turns, **options):
        def next_turn(request):
            return turns[sum(isinstance(message, Reply) for message in request.messages)]

        return Agent(name, model=self._model(model, next_turn), **options)

    def _model(self, model, reply_to):
        async def respond(request):
            reply, later = reply_to(request), len(request.messages) - 1
            output = 40 + len(str(reply.parts)) // 2
            await asyncio.sleep(self.pace * output / 100)
            usage = Usage(1180 + 145 * later, output, cached_tokens=1024 if later else 0, calls=1)
            return replace(reply, usage=usage)

        return FakeModel(respond, name=model[0], price=model[1])
