"""Chaining: each agent does one thing, and hands its result to the next.

TENUTO_MODEL=anthropic:claude-haiku-4-5 python examples/chaining.py
"""

from pydantic import BaseModel, Field

from tenuto import Agent, Workflow


class Outline(BaseModel):
    title: str
    points: list[str] = Field(max_length=4)


planner = Agent("planner", instructions="Outline a short museum placard.", output=Outline)
writer = Agent("writer", instructions="Write the placard from the outline, in 120 words.")
editor = Agent("editor", instructions="Rewrite it for a curious ten-year-old. Keep every fact.")

placard = (
    Workflow("placard", input=str)
    .step(planner, "The exhibit: {{ input }}")
    .step(writer)
    .step(editor)
)

if __name__ == "__main__":
    run = placard.run_sync("The Antikythera mechanism", budget=0.50)
    print(run.outputs["planner"].title, run.output, f"${run.cost:.4f}", sep="\n\n")
