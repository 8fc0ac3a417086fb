"""LangGraph through `create_agent`, with sub-agents as tools that inherit the checkpointer."""

import contextlib

from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call
from langchain.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from benchmarks.peers.tasks import (
    INSTRUCTIONS,
    MAX_TOKENS,
    MODEL,
    MOST_TURNS,
    SPECIALISTS,
    OverCap,
    Tally,
    fetch,
)


def _capped(tally):
    @wrap_model_call
    async def cap(request, handler):
        tally.check()
        response = await handler(request)
        usage = response.result[-1].usage_metadata
        tally.add(usage["input_tokens"], usage["output_tokens"])
        return response

    return cap


def _as_tool(name, agent):
    @tool(name, description="Delegate a task.")
    async def delegate(task: str) -> str:
        return (await agent.ainvoke({"messages": [("user", task)]}))["messages"][-1].content

    return delegate


class LangGraph:
    options = {}  # noqa: RUF012

    async def checkpointer(self, folder):
        return None

    async def open(self, folder, cap):
        self.resources = contextlib.AsyncExitStack()
        saver = await self.checkpointer(folder)
        model = ChatOpenAI(model=MODEL, max_tokens=MAX_TOKENS, use_responses_api=False)
        shared = {"system_prompt": INSTRUCTIONS, "middleware": [_capped(Tally(cap))] if cap else []}
        specialists = [
            _as_tool(name, create_agent(model, [fetch], **shared)) for name in SPECIALISTS
        ]
        self.reader = create_agent(model, [fetch], checkpointer=saver, **shared)
        self.lead = create_agent(model, specialists, checkpointer=saver, **shared)

    async def run(self, agent, run_id, prompt):
        return await self._invoke(agent, run_id, {"messages": [("user", prompt)]})

    recover = run

    async def _invoke(self, agent, run_id, state):
        config = {"configurable": {"thread_id": run_id}, "recursion_limit": 4 * MOST_TURNS}
        with contextlib.suppress(OverCap):
            state = await getattr(self, agent).ainvoke(state, config, **self.options)
            return state["messages"][-1].content

    async def close(self):
        await self.resources.aclose()


class DurableLangGraph(LangGraph):
    options = {"durability": "sync"}  # noqa: RUF012

    async def checkpointer(self, folder):
        saver = AsyncSqliteSaver.from_conn_string(f"{folder}/langgraph.db")
        return await self.resources.enter_async_context(saver)

    async def recover(self, agent, run_id, prompt):
        return await self._invoke(agent, run_id, None)
