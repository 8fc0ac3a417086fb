"""The floor: a hand-written loop on the provider's SDK, with nothing saved and no cap."""

import json

from openai import AsyncOpenAI

from benchmarks.peers.tasks import INSTRUCTIONS, MAX_TOKENS, MODEL, fetch

_PARAMETERS = {"type": "object", "properties": {"page": {"type": "integer"}}, "required": ["page"]}
_TOOL = {"name": "fetch", "description": fetch.__doc__, "parameters": _PARAMETERS}


class BareSDK:
    async def open(self, folder, cap):
        self.client = AsyncOpenAI()

    async def run(self, agent, run_id, prompt):
        messages = [
            {"role": "system", "content": INSTRUCTIONS},
            {"role": "user", "content": prompt},
        ]
        while True:
            response = await self.client.chat.completions.create(
                model=MODEL,
                messages=messages,
                tools=[{"type": "function", "function": _TOOL}],
                max_completion_tokens=MAX_TOKENS,
            )
            reply = response.choices[0].message
            if not reply.tool_calls:
                return reply.content
            messages.append(reply.model_dump(exclude_none=True))
            for call in reply.tool_calls:
                result = await fetch(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

    async def close(self):
        await self.client.close()
