"""What only a real process shows: signals, pipes, terminals and imports."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version

import pytest

from tenuto import runs
from tests.support.cli import spawned, wait_while_alive

SOURCE = """
import asyncio, os, pathlib, signal
from tenuto import Agent
from tenuto.messages import ToolResult
from tenuto.testing import FakeModel, call

def book() -> str:
    if os.environ.get("CRASH"):
        os.kill(os.getpid(), signal.SIGKILL)
    return "booked again"

async def reply(request):
    if not isinstance(result := request.messages[-1], ToolResult):
        return call(book)
    if os.environ.get("HANG"):
        pathlib.Path("hanging").touch()
        await asyncio.Future()
    return f"\\x1b]0;owned\\x07[red]{result.content}"

agent = Agent("booker", model=FakeModel(reply), tools=[book])
"""


@pytest.fixture(autouse=True)
def booking(tmp_path, monkeypatch):
    (tmp_path / "booking.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("booking", None)


def test_help_loads_none_of_the_library(tenuto):
    command = [sys.executable, "-X", "importtime", "-m", "tenuto", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"pydantic", "sqlalchemy", "rich.console", "asyncio"}
    assert tenuto("--version").out == f"tenuto {version('tenuto')}\n"


def test_ctrl_c_leaves_a_run_that_can_go_on(tenuto, tmp_path):
    env = {**os.environ, "HANG": "1"}
    with spawned("run", "booking:agent", "Book", "--id", "t1", env=env) as process:
        wait_while_alive(process, (tmp_path / "hanging").exists)
        process.send_signal(signal.SIGINT)
        _, err = process.communicate()

    assert process.returncode == 130
    assert err.rstrip().endswith("tenuto retry t1 --app booking")
    assert "Traceback" not in err
    assert "booked again" in tenuto("retry", "t1", "--app", "booking").out
    assert len(runs.load_sync("t1").tool_calls) == 1


@pytest.mark.parametrize(
    ("answer", "output"),
    [(["rerun", "t1"], "booked again"), (["supply", "t1", "seat 4"], "seat 4")],
)
def test_a_tool_that_a_crash_cut_short_is_rerun_or_supplied(tenuto, answer, output):
    env = {**os.environ, "CRASH": "1", "TENUTO_LEASE_SECONDS": "0.5"}
    with spawned("run", "booking:agent", "Book", "--id", "t1", env=env) as process:
        assert process.wait() == -signal.SIGKILL

    assert "tenuto rerun t1" in tenuto("retry", "t1", "--app", "booking").err
    assert tenuto(*answer, "--app", "booking").out.endswith(f"{output}\n")


@pytest.mark.parametrize("args", [["run", "booking:agent", "Book", "--events"], ["runs", "--json"]])
def test_a_closed_pipe_ends_the_command_quietly(args):
    reading, writing = os.pipe()
    os.close(reading)
    env = {**os.environ, "PYTHONUNBUFFERED": ""}
    with spawned(*args, stdout=writing, env=env, fresh=True) as process:
        os.close(writing)
        _, err = process.communicate()
    assert (process.returncode, err) == (1, "")


def test_a_terminal_gets_a_live_display_and_no_escape_from_the_model():
    screen, terminal = pty.openpty()
    env = {**os.environ, "TERM": "xterm"}
    shown = b""
    with spawned(
        "run", "booking:agent", "Go", stdout=terminal, stderr=terminal, env=env
    ) as process:
        os.close(terminal)
        with suppress(OSError):  # How Linux says that the other end has closed.
            while chunk := os.read(screen, 4096):
                shown += chunk
        os.close(screen)
        assert process.wait() == 0

    assert b"\x1b[2K" in shown
    assert rb"\x1b]0;owned\x07[red]booked again" in shown
    assert b"\x1b]0;" not in shown


def test_ctrl_c_in_an_eval_says_how_to_go_on(tenuto, tmp_path):
    (tmp_path / "cases.csv").write_text("input,expected\nBook,booked\n")
    command = "eval", "booking:agent", "cases.csv"
    with spawned(*command, env={**os.environ, "HANG": "1"}) as process:
        wait_while_alive(process, (tmp_path / "hanging").exists)
        process.send_signal(signal.SIGINT)
        _, err = process.communicate()
    assert process.returncode == 130
    assert "Run the same command to go on" in err
    assert tenuto(*command).code == 0
