"""Orchestrator and workers: one agent decides, as it goes, whom to ask for what.

TENUTO_MODEL=anthropic:claude-haiku-4-5 python examples/orchestrator.py
"""

from tenuto import Agent


def trains(origin: str, destination: str) -> list[str]:
    """List Saturday's trains between two cities."""
    return [f"{origin} 07:39, {destination} 10:28, 32 euros", f"{origin} 11:39, 14:28, 21 euros"]


def forecast(city: str) -> str:
    """Saturday's weather in a city."""
    return f"{city}: sun until three, then heavy rain"


transport = Agent(
    "transport",
    description="Finds the best train. Give it both cities and what matters most.",
    instructions="Look up the trains and recommend one.",
    tools=[trains],
    max_steps=3,
)
guide = Agent(
    "guide",
    description="Suggests what to do in one city. Give it the city and the traveller's tastes.",
    instructions="Check the weather, then suggest three things that suit it.",
    tools=[forecast],
    max_steps=3,
)
planner = Agent(
    "planner",
    instructions="Plan a day trip. Ask your specialists, then write one timetable.",
    tools=[transport, guide],
    max_steps=4,
    max_tool_calls=2,
)

if __name__ == "__main__":
    worst = planner.estimate(input_tokens=100)
    print(f"At worst {worst.calls} calls and ${worst.usd:.2f}\n")
    run = planner.run_sync("Saturday in Porto, from Lisbon. I like tiles and cake.", budget=1)
    print(run.output, f"It took {run.usage.calls} calls and ${run.cost:.4f}", sep="\n\n")
