"""Classify a ticket, route it to a specialist, and review the reply unless the ticket is simple."""

from typing import Literal

from pydantic import BaseModel, Field

from tenuto import Agent, Evaluation, Review, Workflow

TINY_MODEL = "local:HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLE_TICKET = (
    "I was charged twice for my annual plan, and the second charge overdrew my account. "
    "I have already written to you once. How do I get the charge and the bank's fee back?"
)

_SPECIALTIES = {
    "billing": "charges, refunds and payments",
    "technical": "the app, cards and things that do not work",
    "account": "signing in, security and personal details",
}


class Triage(BaseModel):
    category: Literal["billing", "technical", "account"]
    complexity: Literal["simple", "complex"]


class BriefReview(Review):
    """A tiny model runs on inside a string until its grammar stops it."""

    feedback: str = Field(max_length=120)


def support_pipeline(model: str) -> Workflow[Evaluation[str]]:
    # A local model's time goes by the token. A hosted one may need room to reason.
    is_local = model.startswith("local:")

    def room(tokens: int) -> int:
        return tokens if is_local else 2048

    classify = Agent(
        "classify",
        instructions="Classify the support ticket. "
        + " ".join(f"Category {name}: {topics}." for name, topics in _SPECIALTIES.items())
        + " One plain question is simple. Several problems, or lost money, are complex.",
        model=model,
        output=Triage,
        max_tokens=room(40),
    )
    specialists = {
        name: Agent(
            name,
            instructions=f"You work in customer support, and know about {topics}. "
            "Reply to the customer kindly, in two or three sentences.",
            model=model,
            max_tokens=room(120),
        )
        for name, topics in _SPECIALTIES.items()
    }
    reviewer = Agent(
        "reviewer",
        instructions="You check replies to customers. Say in one sentence what to improve, score "
        "the reply from 1 to 10, and approve it only if it answers every question.",
        model=model,
        output=BriefReview if is_local else Review,
        max_tokens=room(100),
    )
    editor = Agent(
        "editor",
        instructions="You work in customer support. Write only the reply to the customer, "
        "kindly, in two or three sentences.",
        model=model,
        max_tokens=room(120),
    )
    return (
        Workflow("support_demo", input=str)
        .step(classify)
        .route(lambda s: s[classify].category, specialists)
        .evaluate(
            editor,
            evaluator=reviewer,
            first="route",
            skip=lambda s: s[classify].complexity == "simple",
            max_iterations=2,
        )
    )
