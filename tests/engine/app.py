"""What the tests' worker processes serve. Calls go on the board, where a file lets them end."""

import asyncio
import os
import signal
import time
from pathlib import Path

from tenuto import Agent, Price, Workflow
from tenuto.testing import FakeModel


def board(name: str) -> Path:
    return Path(os.environ["TEST_BOARD"], name)


def post(line: str) -> None:
    with board("calls").open("a") as file:
        file.write(f"{line} {os.getpid()}\n")


def calls() -> list[tuple[str, int]]:
    """Each call's prompt and process."""
    return [(a, int(b)) for a, b in map(str.split, board("calls").read_text().splitlines())]


def prompts() -> list[str]:
    return [prompt for prompt, _ in calls()]


async def reply(request):
    prompt = request.messages[0].text
    post(prompt)
    while prompt.startswith("held") and not board("go").exists():  # noqa: ASYNC110
        await asyncio.sleep(0.02)
    return prompt.upper()


def explode(state):
    """The first three times, it makes sure to take a neighbour with it."""
    post("explode")
    while prompts().count("explode") <= 3 and ("held", os.getpid()) not in calls():
        time.sleep(0.02)
    os.kill(os.getpid(), signal.SIGKILL)


def hang(state):
    post("hang")
    time.sleep(600)


def agent(name: str, **limits) -> Agent:
    model = FakeModel(reply, name=name, price=Price(input=0, output=1000))
    vars(model).update(limits)
    return Agent(name, model=model, max_tokens=100)


echo = agent("echo")
narrow = agent("narrow", max_concurrent=2)
slow = agent("slow", per_minute=3)
three_calls = (
    Workflow("three_calls")
    .step(echo, "first", name="first")
    .step(echo, "held", name="second")
    .step(echo, "third", name="third")
)
spread = Workflow("spread").map(echo, queue="default")
poison = Workflow("poison").step(explode)
stuck = Workflow("stuck").step(hang)
