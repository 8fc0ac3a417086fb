"""Tenuto with its defaults: journal and budget on, every commit synced to disk."""

import contextlib

import tenuto
from benchmarks.peers.tasks import INSTRUCTIONS, MAX_TOKENS, MODEL, MOST_TURNS, SPECIALISTS, fetch
from tenuto import Agent, Budget, BudgetExceeded
from tenuto.journal.database import close_all


def _agent(name, tools):
    return Agent(
        name,
        model=f"openai-chat:{MODEL}",
        instructions=INSTRUCTIONS,
        tools=tools,
        max_steps=MOST_TURNS,
        max_tokens=MAX_TOKENS,
    )


class Tenuto:
    async def open(self, folder, cap):
        tenuto.configure(database_url=f"sqlite:///{folder}/tenuto.db")
        self.budget = Budget(cap, name="shared") if cap else None
        self.reader = _agent("reader", [fetch])
        self.lead = _agent("lead", [_agent(name, [fetch]) for name in SPECIALISTS])

    async def run(self, agent, run_id, prompt):
        with contextlib.suppress(BudgetExceeded):
            return (await getattr(self, agent).run(prompt, id=run_id, budget=self.budget)).output

    recover = run

    async def close(self):
        close_all()
