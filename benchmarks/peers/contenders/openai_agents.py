"""The OpenAI Agents SDK on Chat Completions, with sub-agents as tools."""

import contextlib

from agents import (
    Agent,
    AgentHooks,
    AgentsException,
    ModelSettings,
    OpenAIChatCompletionsModel,
    Runner,
    function_tool,
)
from openai import AsyncOpenAI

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


class _Capped(AgentHooks):
    def __init__(self, tally):
        self.tally = tally

    async def on_llm_start(self, context, agent, system_prompt, input_items):
        self.tally.check()

    async def on_llm_end(self, context, agent, response):
        self.tally.add(response.usage.input_tokens, response.usage.output_tokens)


def _as_tool(agent):
    @function_tool(name_override=agent.name, failure_error_function=None)
    async def delegate(task: str) -> str:
        """Delegate a task."""
        return (await Runner.run(agent, task, max_turns=MOST_TURNS)).final_output

    return delegate


class OpenAIAgents:
    async def open(self, folder, cap):
        self.client, self.cap = AsyncOpenAI(), cap
        shared = {
            "instructions": INSTRUCTIONS,
            "model": OpenAIChatCompletionsModel(MODEL, self.client),
            "model_settings": ModelSettings(max_tokens=MAX_TOKENS),
            "hooks": _Capped(Tally(cap)) if cap else None,
        }
        page = function_tool(fetch)
        specialists = [_as_tool(Agent(name, tools=[page], **shared)) for name in SPECIALISTS]
        self.reader = Agent("reader", tools=[page], **shared)
        self.lead = Agent("lead", tools=specialists, **shared)

    async def run(self, agent, run_id, prompt):
        # It wraps an error raised inside a tool in one of its own.
        with contextlib.suppress(*((OverCap, AgentsException) if self.cap else ())):
            return (
                await Runner.run(getattr(self, agent), prompt, max_turns=MOST_TURNS)
            ).final_output

    recover = run

    async def close(self):
        await self.client.close()
