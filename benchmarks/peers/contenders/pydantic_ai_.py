"""Pydantic AI with its own cost limit, in memory and made durable with DBOS on SQLite."""

import contextlib
import sqlite3

from dbos import DBOS, SetWorkflowID
from pydantic_ai import Agent, RunUsage, Tool, UsageLimitExceeded, UsageLimits
from pydantic_ai.durable_exec.dbos import DBOSDurability

from benchmarks.peers.tasks import INSTRUCTIONS, MAX_TOKENS, MODEL, SPECIALISTS, fetch


class PydanticAI:
    def capabilities(self):
        return []

    def step(self, function):
        return function

    def workflow(self, name, function):
        return function

    async def open(self, folder, cap):
        # Runs that share one usage object share its limits.
        self.limits = UsageLimits(cost_limit=cap, request_limit=None)
        self.usage = RunUsage() if cap else None
        page = Tool(self.step(fetch))
        specialists = [
            Tool(self._runner(name, [page]), name=name, description="Delegate a task.")
            for name in SPECIALISTS
        ]
        self.reader, self.lead = self._runner("reader", [page]), self._runner("lead", specialists)

    def _runner(self, name, tools):
        agent = Agent(
            f"openai-chat:{MODEL}",
            name=name,
            instructions=INSTRUCTIONS,
            tools=tools,
            model_settings={"max_tokens": MAX_TOKENS},
            capabilities=self.capabilities(),
        )

        async def run(task: str) -> str:
            return (await agent.run(task, usage=self.usage, usage_limits=self.limits)).output

        return self.workflow(name, run)

    async def run(self, agent, run_id, prompt):
        with contextlib.suppress(UsageLimitExceeded):
            return await getattr(self, agent)(prompt)

    recover = run

    async def close(self):
        pass


class DurablePydanticAI(PydanticAI):
    """Each sub-agent is a child workflow, so that parallel ones have steps of their own."""

    def capabilities(self):
        return [DBOSDurability()]

    def step(self, function):
        return DBOS.step()(function)

    def workflow(self, name, function):
        return DBOS.workflow(name=f"run_{name}")(function)

    async def open(self, folder, cap):
        url = f"sqlite:///{folder}/dbos.db"
        with contextlib.closing(sqlite3.connect(f"{folder}/dbos.db")) as database:
            database.execute("PRAGMA journal_mode = WAL")  # Several times faster than its default.
        DBOS(config={"name": "bench", "system_database_url": url, "log_level": "CRITICAL"})
        await super().open(folder, cap)
        DBOS.launch()

    async def run(self, agent, run_id, prompt):
        with SetWorkflowID(run_id):
            return await super().run(agent, run_id, prompt)

    async def recover(self, agent, run_id, prompt):
        return await (await DBOS.retrieve_workflow_async(run_id)).get_result()

    async def close(self):
        DBOS.destroy(destroy_registry=True)
