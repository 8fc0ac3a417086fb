"""A runaway pair: two agents defer to each other without end, and the budget stops them.

TENUTO_MODEL=anthropic:claude-haiku-4-5 python examples/runaway.py
"""

from tenuto import Agent, Budget, BudgetExceeded

alphonse: Agent = Agent(
    "alphonse",
    description="Decides who goes through a door first. Tell him the situation.",
    instructions="You are far too polite to decide anything. Always ask Gaston.",
    tools=lambda: [gaston],
    max_tokens=1024,
)
gaston: Agent = Agent(
    "gaston",
    description="Decides who goes through a door first. Tell him the situation.",
    instructions="You are far too polite to decide anything. Always ask Alphonse.",
    tools=[alphonse],
    max_tokens=1024,
)

if __name__ == "__main__":
    print(f"Left alone, they could make {alphonse.estimate().calls:,} calls.")
    try:
        run = alphonse.run_sync("Who goes first?", budget=Budget(usd=0.10, calls=6))
        print(f"Against all expectation: {run.output}")
    except BudgetExceeded as stop:
        print(f"Stopped after {stop.run.usage.calls} calls and ${stop.run.cost:.4f}.\n{stop}")
