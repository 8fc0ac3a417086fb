from django.conf import settings

from tenuto import Agent, Context, Model, Schedule, ToolError, Workflow, tool

from .models import Customer


def load_customer(ctx: Context) -> Customer:
    """Becomes `ctx.deps` on whichever worker has the run, so Tenuto never stores the key."""
    return Customer.objects.get(pk=ctx.metadata["customer"])


def customers_model(ctx: Context[Customer]) -> Model:
    return Model("anthropic:claude-haiku-4-5", api_key=ctx.deps.api_key)


@tool(idempotent=True)
def list_tickets(ctx: Context[Customer]) -> list[dict[str, object]]:
    """Fetch the latest tickets."""
    return list(ctx.deps.tickets.order_by("-id").values("id", "text", "refunded")[:50])


@tool(approval=True, idempotent=True)
def refund(ctx: Context[Customer], ticket_id: int) -> str:
    """Refund the order that a ticket is about."""
    if not ctx.deps.tickets.filter(pk=ticket_id).update(refunded=True):
        raise ToolError("There is no such ticket.")
    return "Refunded."


TOOLS = {"basic": [list_tickets], "pro": [list_tickets, refund]}

assistant = Agent(
    "assistant",
    instructions=lambda ctx: f"You help the support team of {ctx.deps.name}.",
    deps=load_customer,
    model=customers_model,
    tools=lambda ctx: TOOLS[ctx.deps.plan],
)
digest = Agent(
    "digest",
    instructions=lambda ctx: f"You write a short daily report for {ctx.deps.name}.",
    deps=load_customer,
    model=customers_model,
    tools=[list_tickets],
)


def start_digests() -> None:
    for customer in Customer.objects.filter(is_leaving=False):
        digest.start_sync(
            "Summarize the tickets.",
            metadata=customer.metadata,
            budget=[0.25, customer.budget],
            detach=True,  # A run of the customer's own, which is erased with their others.
            step=f"customer-{customer.pk}",
        )


nightly = Schedule(Workflow("nightly").step(start_digests), settings.DIGEST_CRON)
