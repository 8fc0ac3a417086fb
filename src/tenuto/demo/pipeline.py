"""Classify a ticket, route it to a specialist, and review the reply unless the ticket is simple."""

from typing import Literal

from pydantic import BaseModel, Field

from tenuto import Agent, Evaluation, Model, Review, Workflow

TINY_MODEL = "local:HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLE_TICKET = (
    "I have a complex billing problem: you billed me twice for my annual plan. "
    "Can I get a refund, and will you also cover the overdraft fee?"
)
# Last in the prompt, where a tiny model heeds it.
_TASK = "{{ input }}\n\nAnswer in two sentences."
# Shown its draft, a tiny model talks about the draft. So it writes afresh, from the advice alone.
_FROM_ADVICE = "Advice: {{ attempts[-1].review.feedback }}\n\n{{ task }}"

_SPECIALTIES = {
    "billing": "charges, refunds and payments",
    "cards": "lost, late and declined cards",
    "account": "signing in, security and personal details",
}


class Triage(BaseModel):
    category: Literal["billing", "cards", "account"]
    complexity: Literal["simple", "complex"]


class BriefReview(Review):
    """A tiny model runs on inside a string until its grammar stops it."""

    feedback: str = Field(max_length=120)


def support_pipeline(model: str) -> Workflow[Evaluation[str]]:
    """The demo's workflow, with every agent on the model of this name."""
    # A local model's time goes by the token. A hosted one may need room to reason.
    is_local = model.startswith("local:")
    chosen = Model(model, options={"temperature": 0}) if is_local else model

    def room(tokens: int) -> int:
        return tokens if is_local else 2048

    classify = Agent(
        "classify",
        instructions="Classify the support ticket. "
        + " ".join(f"Category {name}: {topics}." for name, topics in _SPECIALTIES.items())
        + " One plain question is simple. Several problems, or lost money, are complex.",
        model=chosen,
        output=Triage,
        max_tokens=room(40),
    )
    specialists = {
        name: Agent(
            name,
            instructions=f"You are a helpful {name} support assistant.",
            model=chosen,
            max_tokens=room(120),
        )
        for name in _SPECIALTIES
    }
    reviewer = Agent(
        "reviewer",
        instructions="You check replies to customers. Say in one sentence what to improve, score "
        "the reply from 1 to 10, and approve it only if it answers every question.",
        model=chosen,
        output=BriefReview if is_local else Review,
        max_tokens=room(100),
    )

    return (
        Workflow("support_demo", input=str)
        .step(classify)
        .route(lambda s: s[classify].category, specialists, _TASK)
        .evaluate(
            first="route",  # With no generator, a rejected reply goes back to its specialist.
            evaluator=reviewer,
            revise=_FROM_ADVICE if is_local else None,
            skip=lambda s: s[classify].complexity == "simple",
            max_iterations=2,
        )
    )
