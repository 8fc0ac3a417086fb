"""One contender in a process of its own, taking orders as lines of JSON."""

import asyncio
import json
import resource
import subprocess
import sys
import time
import uuid
from decimal import Decimal
from importlib import import_module

CONTENDERS = {
    "Tenuto": "tenuto_:Tenuto",
    "LangGraph, durable": "langgraph_:DurableLangGraph",
    "Pydantic AI, durable": "pydantic_ai_:DurablePydanticAI",
    "LangGraph": "langgraph_:LangGraph",
    "Pydantic AI": "pydantic_ai_:PydanticAI",
    "OpenAI Agents": "openai_agents:OpenAIAgents",
    "Bare OpenAI SDK": "openai_sdk:BareSDK",
}


class Process:
    def __init__(self, name, folder, cap=None):
        command = [sys.executable, "-m", __name__, name, str(folder), str(cap or "")]
        self.child = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def send(self, prompt, *, agent="reader", runs=1, at_once=False, id=None, recover=False):
        order = {"prompt": prompt, "agent": agent, "runs": runs, "at_once": at_once}
        print(
            json.dumps({**order, "id": id, "recover": recover}), file=self.child.stdin, flush=True
        )

    def ask(self, prompt, **order):
        self.send(prompt, **order)
        return json.loads(self.child.stdout.readline())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.child.communicate()


async def _obey(contender, order):
    run = contender.recover if order["recover"] else contender.run
    ids = [order["id"] or uuid.uuid4().hex for _ in range(order["runs"])]
    runs = (run(order["agent"], run_id, order["prompt"]) for run_id in ids)
    cpu, wall = time.process_time(), time.perf_counter()
    outputs = await asyncio.gather(*runs) if order["at_once"] else [await each for each in runs]
    return {
        "cpu": time.process_time() - cpu,
        "wall": time.perf_counter() - wall,
        "megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        "finished": outputs.count("Done."),
    }


async def _serve(name, folder, cap):
    module, _, kind = CONTENDERS[name].partition(":")
    contender = getattr(import_module(f"benchmarks.peers.contenders.{module}"), kind)()
    await contender.open(folder, Decimal(cap) if cap else None)
    while line := await asyncio.to_thread(sys.stdin.readline):
        print(json.dumps(await _obey(contender, json.loads(line))), flush=True)
    await contender.close()


if __name__ == "__main__":
    asyncio.run(_serve(*sys.argv[1:]))
