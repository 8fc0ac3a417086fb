"""Runs the `tenuto` command, in this process or as a real one."""

import io
import json
import subprocess
import sys
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from unittest.mock import patch

import pytest

from tenuto.cli import main
from tests.support.forking import python


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def tenuto(*args, stdin: str | bytes = "") -> Result:
    """In this process, so that fakes apply."""
    out, err = io.StringIO(), io.StringIO()
    typed = io.TextIOWrapper(io.BytesIO(stdin.encode() if isinstance(stdin, str) else stdin))
    with (
        patch.multiple(sys, argv=["tenuto", *map(str, args)], stdin=typed),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    code = ended.value.code
    if isinstance(code, str):
        return Result(1, out.getvalue(), f"{err.getvalue()}{code}\n")
    return Result(code or 0, out.getvalue(), err.getvalue())


@contextmanager
def spawned(*args, **options):
    """As a real process. `options` are those of `forking.python`."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with python("-m", "tenuto", *args, **pipes | options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_while_alive(process, condition):
    while not condition():
        assert process.poll() is None, process.communicate()
        time.sleep(0.02)
