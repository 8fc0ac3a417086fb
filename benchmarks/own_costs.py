"""Tenuto's own costs, with no network: growth over a long run, replay, and the command line."""

import asyncio
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from tenuto import Agent, Budget, Model, Price, Usage, tool
from tenuto.messages import Reply, Text, ToolCall


async def fetch(page: int) -> str:
    return random.randbytes(1000).hex()


@tool(approval=True)
def publish() -> str:
    return "published"


class Instant(Model):
    """Fetches pages, asks to publish, and answers. Notes the CPU clock at each call."""

    def __init__(self, pages):
        super().__init__("instant", price=Price(input=0.001, output=0.001))
        self.pages, self.clock = pages, []

    def connect(self):
        return _Script(self)


class _Script:
    def __init__(self, model):
        self.model = model

    async def send(self, request, on_delta):
        self.model.clock.append(time.process_time())
        turn, pages = len(request.messages) // 2, self.model.pages
        call = ToolCall("fetch", f'{{"page": {turn}}}') if turn < pages else ToolCall("publish")
        return Reply((call if turn <= pages else Text("Done."),), usage=Usage(500 * turn + 50, 10))


def reader(model):
    return Agent("reader", model=model, tools=[fetch, publish], max_steps=model.pages + 3)


async def growth():
    early, late = [], []
    for _ in range(10):
        model = Instant(205)
        await reader(model).run("Read.")
        per_call = [1000 * (after - before) for before, after in pairwise(model.clock)]
        early += per_call[15:25]
        late += per_call[195:205]
    early, late = statistics.median(early), statistics.median(late)
    print(
        f"CPU per call at turn 20: {early:.2f} ms; at turn 200: {late:.2f} ms; {late / early:.2f}x"
    )


async def replay():
    agent, seconds = reader(Instant(999)), []
    for _ in range(3):
        waiting = await agent.run("Read.", budget=Budget(calls=2000))
        began = time.perf_counter()
        run = await (await agent.load(waiting.id)).approve()
        seconds.append(time.perf_counter() - began)
        assert (run.output, run.usage.calls) == ("Done.", 1001)
    print(
        f"Load, replay 1,000 model and 999 tool calls, finish: {statistics.median(seconds):.2f} s"
    )


def command_line():
    for argument in ("--help", "runs"):
        command, seconds = [Path(sys.executable).with_name("tenuto"), argument], []
        for _ in range(9):
            began = time.perf_counter()
            subprocess.run(command, check=True, capture_output=True)
            seconds.append(time.perf_counter() - began)
        print(f"tenuto {argument}: {statistics.median(seconds):.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TENUTO_DATABASE_URL"] = f"sqlite:///{folder}/tenuto.db"
        asyncio.run(growth())
        asyncio.run(replay())
        command_line()
