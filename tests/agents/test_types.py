"""Types flow into definitions and out of runs, for mypy and for pyright.

A line that must be refused has an ignore comment, which is itself an error if it is not needed.
"""

import json
import subprocess
import sys

import pytest

from tests.support.processes import ROOT

PROGRAM = """
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal, assert_type

from pydantic import BaseModel

from tenuto import Agent, Context, Evaluation, Run, RunFailed, State, Step, Worker, Workflow, tool
from tenuto import LoopResult
from tenuto.events import RunEnded


class Grade(BaseModel):
    score: int


class Ticket(BaseModel):
    text: str


@dataclass
class Shop:
    name: str = "ours"


class BigShop(Shop): ...


async def open_shop(ctx: Context) -> Shop:
    return Shop()


def greet(ctx: Context[Shop]) -> str:
    return ctx.deps.name


@tool(approval=True)
async def lookup(ctx: Context[Grade], order: int) -> list[int]:
    assert_type(ctx.deps, Grade)
    assert_type(await lookup(ctx, 1), list[int])
    assert_type(await lookup.acall(ctx, 1), list[int])
    return [order]


@tool
def refund(order: int) -> Decimal:
    return Decimal(order)


def score(grade: Grade) -> float:
    return grade.score / 10


async def explain(state: State) -> str:
    return str(state.previous)


async def outputs() -> None:
    grader = Agent("grader", output=Grade, tools=[lookup, refund, Agent("helper")])
    run = await grader.run("Go", budget=0.5)
    assert_type(run.output, Grade)
    assert_type(run.cost, Decimal)
    assert_type((await run.retry()).output, Grade)
    assert_type(run.retry_sync().output, Grade)
    assert_type(grader.run_sync("Go").output, Grade)
    assert_type(grader.load_sync("id").output, Grade)
    assert_type((await Agent("plain").run("Go")).output, str)
    assert_type((await Agent("many", output=list[Grade]).run("Go")).output, list[Grade])
    assert_type((await Agent("maybe", output=Grade | None).run("Go")).output, Grade | None)
    assert_type((await Agent("one", output=Literal["a"]).run("Go")).output, Literal["a"])
    await grader.run("Go", buget=1)  # type: ignore


def check_grade(ctx: Context, grade: Grade) -> None: ...


async def pick_model(ctx: Context) -> str:
    return "anthropic:claude-haiku-4-5"


async def copies() -> None:
    grader = Agent("grader", output=Grade, input=Ticket, deps=open_shop, validate=check_grade)
    Agent("a", model=pick_model, tools=lambda ctx: [refund], first_tool=refund)
    assert_type(grader.with_(max_steps=3), Agent[Grade, Ticket, Shop])
    assert_type(grader.with_(output=int, name="counter"), Agent[int, Ticket, Shop])
    assert_type(grader.with_(input=str), Agent[Grade, Any, Any])
    grader.with_(max_steps="3")  # type: ignore[call-overload]


async def inputs(ticket: Ticket) -> None:
    triage = Agent("triage", input=Ticket, output=Grade)
    assert_type((await triage.run(ticket)).output, Grade)
    await triage.run({"text": "Help"})
    await triage.run(id="continued")
    await triage.run(3.5)  # type: ignore
    await triage.start(3.5)  # type: ignore
    triage.run_sync(ticket)
    triage.run_sync(3.5)  # type: ignore
    triage.stream("Help")  # type: ignore
    triage.stream_sync("Help")  # type: ignore
    with triage.stream_sync(ticket) as events:
        assert_type(next(e for e in events if e.type == "tool_progress").text, str)
    await Agent("untyped").run(3.5, deps="anything")
    await Agent("many", input=list[Ticket]).run([ticket])
    await Agent("many", input=list[Ticket]).run([{"text": "Help"}])
    await Agent("either", input=Ticket | Grade).run(ticket)
    await Agent("either", input=Ticket | Grade).run(3.5)  # type: ignore
    await Workflow("maybe", input=Ticket | None).run(ticket)

    flow = Workflow("flow", input=Ticket).step(triage).sleep(1)
    assert_type((await flow.run(ticket)).output, Grade)
    flow.run_sync({"text": "Help"})
    flow.run_sync(3.5)  # type: ignore
    await flow.map(triage).evaluate(triage).await_human("ok", schema=bool).run(3.5)  # type: ignore
    assert_type(flow.step(score).run_sync(ticket).output, float)
    assert_type(flow.step(explain).run_sync(ticket).output, str)
    assert_type(flow.step(refund).run_sync(ticket).output, Decimal)
    assert_type(flow.step(lookup).run_sync(ticket).output, list[int])
    assert_type(flow.step(flow, name="again").run_sync(ticket).output, Grade)
    assert_type(flow.step(Step(score)).run_sync(ticket).output, Any)
    flow.step(explain).step(lambda state: state.previous).run_sync(3.5)  # type: ignore
    assert_type(flow.evaluate(triage).run_sync(ticket).output, Evaluation[Any])


async def loops() -> None:
    def is_high(grade: Grade) -> bool:
        return grade.score > 8

    flow, grader = Workflow("flow", input=Ticket), Agent("grader", output=Grade)
    result = flow.loop(grader, until=lambda grade: grade.score > 8).run_sync().output
    assert_type(result, LoopResult[Grade])
    assert_type(result.output, Grade)
    assert_type(flow.loop(flow.step(grader), until=is_high).run_sync().output.output, Grade)
    texts = flow.loop(explain, until=lambda text, state: text == state.input)
    assert_type(texts.run_sync().output.output, str)
    texts.run_sync(3.5)  # type: ignore
    flow.loop(grader, until=lambda grade: grade.scor)  # type: ignore
    flow.loop(Agent("plain"), until=is_high)  # type: ignore


async def deps() -> None:
    built = Agent("built", deps=Shop, instructions=greet)
    await built.run("Go", deps=BigShop())
    await built.run("Go", deps="not a shop")  # type: ignore
    built.run_sync("Go", deps=Shop())
    built.run_sync("Go", deps="not a shop")  # type: ignore
    await built.load("id", deps="not a shop")  # type: ignore

    await Agent("opened", deps=open_shop).run("Go", deps=Shop())
    await Agent("opened", deps=open_shop).run("Go", deps=3)  # type: ignore
    await Agent("made", deps=lambda: Shop()).run("Go", deps=Shop())
    await Agent("made", deps=lambda: Shop()).run("Go", deps=3)  # type: ignore
    await Agent("declared", deps_type=Shop).run("Go", deps=Shop())
    await Agent("declared", deps_type=Shop).run("Go", deps=3)  # type: ignore
    await Agent("open", instructions=lambda ctx: ctx.deps.name).run("Go", deps=Shop())

    flow = Workflow("flow", deps=open_shop).step(built, "Go")
    await flow.run(deps=Shop())
    await flow.run(deps=3)  # type: ignore
    await Workflow("flow", deps_type=Shop).step(built).run(deps=3)  # type: ignore


async def annotations(state: State[Ticket]) -> None:
    typed = Agent("triage", input=Ticket, output=Grade, deps=Shop)
    short: Agent[Grade] = typed
    full: Agent[Grade, Ticket, Shop] = typed
    wrong: Agent[int] = typed  # type: ignore
    flow: Workflow[Grade] = Workflow("flow", input=Ticket, deps=Shop).step(typed)
    assert_type(state[typed], Grade)
    Worker([short, full, wrong, flow, typed])

    team = [typed, Agent("other", input=Grade, deps=lambda: 3)]
    Worker(team)
    Agent("lead", tools=team)
    team[0].run_sync({"text": "Help"})


async def runs_and_tools() -> None:
    try:
        async with Agent("plain").stream("Go") as events:
            async for event in events:
                if isinstance(event, RunEnded):
                    assert_type(event.run, Run[Any])
    except RunFailed as failed:
        assert_type(failed.run, Run[Any])

    assert_type(refund(1), Decimal)
    assert_type(await refund.acall(1), Decimal)
    await refund.acall("one")  # type: ignore
"""


@pytest.mark.parametrize("checker", ["mypy", "pyright"])
def test_types_flow_into_a_definition_and_out_of_its_run(tmp_path, checker):
    program, config = tmp_path / "program.py", tmp_path / "pyrightconfig.json"
    program.write_text(PROGRAM)
    config.write_text(json.dumps({"reportUnnecessaryTypeIgnoreComment": "error"}))
    options = {
        "mypy": [],  # The project's own settings are strict, and its cache is warm.
        "pyright": ["--outputjson", "--project", config, "--pythonpath", sys.executable],
    }
    command = [sys.executable, "-m", checker, *options[checker], program]
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
