import subprocess
import sys

from tests.support.processes import ROOT

PROGRAM = """
from decimal import Decimal
from typing import Literal, assert_type

from pydantic import BaseModel

from tenuto import Agent, Context, tool


class Grade(BaseModel):
    score: int


@tool(approval=True)
async def lookup(ctx: Context[Grade], order: int) -> list[int]:
    assert_type(ctx.deps, Grade)
    assert_type(await lookup(ctx, 1), list[int])
    return [order]


async def main() -> None:
    grader = Agent("grader", output=Grade, tools=[lookup, Agent("helper")])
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
    await grader.run("Go", buget=1)  # type: ignore[call-arg]
"""


def test_types_flow_from_the_definition_to_the_output(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", program]
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
