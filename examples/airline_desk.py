"""An airline's desk: agents hand the conversation on, and a seat change waits for approval.

TENUTO_MODEL=anthropic:claude-haiku-4-5 python examples/airline_desk.py
"""

import secrets
from typing import Literal

from tenuto import Agent, Context, ToolError, tool

SEATS = {"Ana": "23C", "Ben": "12A"}
POLICIES = {"bags": "One bag of up to 23 kg is free.", "wifi": "Wi-Fi costs 6 euros a flight."}


def policy(topic: Literal["bags", "wifi"]) -> str:
    """Look up one of the airline's policies."""
    return POLICIES[topic]


@tool(approval=True)
def change_seat(ctx: Context, seat: str) -> str:
    """Move the passenger to another seat, such as 14A."""
    if seat in SEATS.values():
        raise ToolError(f"{seat} is taken.")
    SEATS[ctx.metadata["passenger"]] = seat
    return f"Moved to {seat}."


questions: Agent = Agent(
    "questions",
    description="Answers questions about bags and Wi-Fi.",
    instructions="Answer from the airline's policies. Hand anything else back to the desk.",
    tools=[policy],
    handoffs=lambda: [desk],
    max_steps=3,
)
seating: Agent = Agent(
    "seating",
    description="Changes a passenger's seat.",
    instructions="Change the seat as asked. Hand anything else back to the desk.",
    tools=[change_seat],
    handoffs=lambda: [desk],
    max_steps=3,
)
desk: Agent = Agent(
    "desk",
    description="Finds the right colleague for a request.",
    instructions="You are an airline's front desk. Hand each request to the right colleague.",
    handoffs=[questions, seating],
    max_steps=2,
    max_handoffs=3,
)

if __name__ == "__main__":
    chat = secrets.token_hex(8)
    for message in "Can I move to 14A?", "Thanks. Is that a window?", "How heavy may my bag be?":
        print(f"Ana: {message}")
        run = desk.run_sync(message, conversation=chat, metadata={"passenger": "Ana"}, budget=0.25)
        while run.waits:
            wait = run.waits[0]
            is_approved = input(f"Allow {wait.name} {wait.arguments}? [y/N] ").lower() == "y"
            run = run.approve_sync(wait) if is_approved else run.deny_sync(wait)
        print(f"{run.agent}: {run.output}\n")
