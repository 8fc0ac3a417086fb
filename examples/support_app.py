"""A support chat for `useChat`: sub-agents, retrieval, and refunds that staff approve.

pip install '.[knowledge,web]' fastapi
TENUTO_MODEL=anthropic:claude-haiku-4-5 STAFF_TOKEN=secret uvicorn examples.support_app:app
"""

import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import Cookie, Depends, FastAPI, Header, HTTPException, Request, Response

from tenuto import Agent, Budget, ToolError, runs, tool
from tenuto.knowledge import Document, KnowledgeBase
from tenuto.web import vercel_chat, vercel_messages

ORDERS = {4471: {"item": "kettle", "euros": 39, "delivered_days_ago": 3, "refunded": False}}
POLICIES = [
    Document("returns", "Goods can be returned for a full refund for 30 days after delivery."),
    Document("delivery", "Parcels arrive within two working days."),
]
BUDGET = [Budget(0.25), Budget(20, name="support", per="day")]  # For each message, and for all.


def lookup_order(order_id: int) -> dict[str, object]:
    """Fetch one order."""
    if order_id not in ORDERS:
        raise ToolError("There is no such order.")
    return ORDERS[order_id]


@tool(approval=True, idempotent=True)
def refund(order_id: int) -> str:
    """Refund an order in full."""
    lookup_order(order_id)["refunded"] = True
    return "Refunded."


handbook = KnowledgeBase("handbook")
policy = Agent(
    "policy",
    description="Answers questions about the shop's rules. Give it one question.",
    tools=[handbook.as_tool()],
)
refunds = Agent(
    "refunds",
    description="Refunds an order if the rules allow. Give it the order's id and the reason.",
    tools=[lookup_order, handbook.as_tool(), refund],
)
support = Agent("support", instructions="Help the shop's customers.", tools=[policy, refunds])


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    await handbook.add(POLICIES)
    yield


app = FastAPI(lifespan=lifespan)


def staff_only(authorization: Annotated[str, Header()]) -> None:
    expected = f"Bearer {os.environ['STAFF_TOKEN']}"
    if not secrets.compare_digest(authorization.encode(), expected.encode()):
        raise HTTPException(403)


@app.get("/chat")
async def history(
    response: Response, visitor: Annotated[str | None, Cookie(max_length=64)] = None
) -> list[dict[str, Any]]:
    visitor = visitor or secrets.token_urlsafe()
    response.set_cookie("visitor", visitor, httponly=True)
    return await vercel_messages(f"visitor:{visitor}")


@app.post("/chat")
async def chat(request: Request, visitor: Annotated[str, Cookie(max_length=64)]) -> Response:
    return await vercel_chat(request, support, conversation=f"visitor:{visitor}", budget=BUDGET)


@app.get("/refunds", dependencies=[Depends(staff_only)])
async def open_refunds() -> Any:
    return await runs.waits()


@app.post("/refunds/{run_id}/{wait_id}", dependencies=[Depends(staff_only)])
async def decide(run_id: str, wait_id: str, approved: bool) -> str:
    run = await support.load(run_id)
    return (await (run.approve if approved else run.deny)(wait_id, by="staff")).status
