"""Handoffs, as a chat page shows them."""

import httpx2
from fastapi import FastAPI, Request

from tenuto import Agent, tool
from tenuto.testing import call
from tenuto.web import vercel_chat, vercel_messages
from tests.support.web import data_of, serving_app
from tests.web.test_vercel import approval, states, text_of, user


@tool(approval=True)
def refund(order: int) -> str:
    return "Refunded."


billing = Agent("billing", tools=[refund])
desk = Agent("desk", handoffs=[billing])


async def test_the_new_agent_asks_and_answers_in_the_same_chat_message(fake):
    fake(desk, call(billing)), fake(billing, call(refund, order=7), "All done.")
    app = FastAPI()

    @app.post("/chat")
    async def chat(request: Request):
        return await vercel_chat(request, desk, conversation="sam", approver="sam", budget=1)

    async with serving_app(app) as url, httpx2.AsyncClient(base_url=url, timeout=60) as http:

        async def send(message):
            return [
                c async for c in data_of(await http.post("/chat", json={"messages": [message]}))
            ]

        asked = await send(user("Refund"))
        (request,) = (chunk for chunk in asked if chunk["type"] == "tool-approval-request")
        answered = await send(approval(request["approvalId"]))

    assert {"type": "data-handoff", "data": {"from": "desk", "to": "billing"}} in asked
    assert text_of(answered) == "All done."
    assert states((await vercel_messages("sam"))[-1]) == {
        "tool-transfer_to_billing": "output-available",
        "tool-refund": "output-available",
    }
