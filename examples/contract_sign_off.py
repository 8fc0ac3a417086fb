"""Contract sign-off: agents do the reading, and the run waits for a person to decide.

TENUTO_MODEL=anthropic:claude-haiku-4-5 python examples/contract_sign_off.py
"""

from datetime import timedelta

from pydantic import BaseModel, Field

from tenuto import Agent, Budget, Step, Workflow

CONTRACT = """The Supplier delivers 200 kg of coffee a month at a price that it may change at will.
The agreement renews for ten years unless it is cancelled by fax on 29 February."""


class Risk(BaseModel):
    summary: str
    score: int = Field(ge=1, le=10)


class SignOff(BaseModel):
    approved: bool


financial = Agent("financial", instructions="List the financial risks for the buyer.")
legal = Agent("legal", instructions="List the legal risks for the buyer.")
risk = Agent("risk", instructions="Sum up the risks in one sentence, and score them.", output=Risk)
counsel = Agent("counsel", instructions="Draft the amendments that would make this safe to sign.")


def file_it(decision: SignOff) -> str:
    return "Signed and filed." if decision.approved else "Sent back to the supplier."


review = (
    Workflow("contract_review", input=str)
    .parallel(financial, legal)
    .step(risk)
    .when(lambda s: s[risk].score >= 7, then=Step(counsel, "{{ input }}\n{{ outputs.risk }}"))
    .await_human(
        "sign_off",
        reason="Risk {{ outputs.risk.score }}/10: {{ outputs.risk.summary }}",
        schema=SignOff,
        timeout=timedelta(days=3),
        default=SignOff(approved=False),
    )
    .step(file_it, budget=Budget(calls=0))
)

if __name__ == "__main__":
    run = review.run_sync(CONTRACT, budget=1)
    print(f"Run {run.id} is {run.status}. {run.waits[0].reason}")

    # The run is now only rows in a database. Any process could do the rest, days from now.
    approved = input("Sign it? [y/N] ").strip().lower() in ("y", "yes")
    run = review.load_sync(run.id).resume_sync(SignOff(approved=approved), by="you")
    print(run.output, f"${run.cost:.4f}", sep="\n\n")
