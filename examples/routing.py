"""Routing: a brief call sorts the request, and only the right specialist is paid for.

TENUTO_MODEL=anthropic:claude-haiku-4-5 python examples/routing.py
"""

from typing import Literal

from tenuto import Agent, Workflow


def charges(invoice: int) -> list[str]:
    """List the card charges for an invoice."""
    return [f"Invoice {invoice}: $49 on 3 March", f"Invoice {invoice}: $49 on 3 March"]


triage = Agent(
    "triage",
    instructions="Say which desk should take this message.",
    output=Literal["billing", "technical", "other"],
    max_tokens=512,
)
billing = Agent("billing", instructions="Check the charges, then explain.", tools=[charges])
technical = Agent("technical", instructions="Give numbered steps, likeliest fix first.")
reception = Agent("reception", instructions="Answer kindly and briefly.")

helpdesk = (
    Workflow("helpdesk", input=str)
    .step(triage)
    .route(lambda s: s[triage], {"billing": billing, "technical": technical}, default=reception)
)

if __name__ == "__main__":
    run = helpdesk.run_sync("I think I paid invoice 4471 twice.", budget=0.50)
    print(f"Sent to: {run.outputs['triage']}", run.output, f"${run.cost:.4f}", sep="\n\n")
