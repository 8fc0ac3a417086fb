"""Real processes for tests to kill, and ways to wait for what they do."""

import asyncio
import inspect
import json
import os
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support.forking import ROOT, python

PATIENCE_SECONDS = 200

_MAIN = """
import asyncio, gc, importlib, inspect, json, signal, sys
gc.set_threshold(20_000)  # Makes imports quicker.
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
result = getattr(importlib.import_module(sys.argv[1]), sys.argv[2])(*json.loads(sys.argv[3]))
print(json.dumps(asyncio.run(result) if inspect.iscoroutine(result) else result, default=str))
"""


async def until(condition, timeout=PATIENCE_SECONDS):
    """The first true value of `condition()`, which may be async."""
    give_up = time.monotonic() + timeout
    while time.monotonic() < give_up:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        await asyncio.sleep(0.02)
    raise TimeoutError(f"{condition} never came true.")


class Process:
    def __init__(self, popen, output):
        self.popen = popen
        self._output = output

    @property
    def output(self) -> str:
        """Both streams, so far."""
        return self._output.read_text()

    async def reaches(self, condition):
        """Like `until`, but fails at once, with its output, if the process ends first."""

        def check():
            assert self.popen.poll() is None, self.output
            return condition()

        return await until(check)

    async def ended(self) -> int:
        await until(lambda: self.popen.poll() is not None)
        return self.popen.returncode

    async def result(self):
        """What its function returned."""
        assert await self.ended() == 0, self.output
        return json.loads(self.output.splitlines()[-1])

    def kill(self):
        """`kill -9`."""
        self.popen.kill()
        self.popen.wait()


@contextmanager
def spawned(function, *args, lease_seconds=None, fresh=False):
    """Call a test module's top-level function, async or not, in a process of its own.

    It shares the test's database and provider server. `args` and its result travel as JSON.
    It is a fork of a preloaded server, unless the test needs a `fresh` interpreter.
    """
    module = ".".join(Path(inspect.getfile(function)).relative_to(ROOT).with_suffix("").parts)
    command = ["-c", _MAIN, module, function.__name__, json.dumps(args)]
    lease = {"TENUTO_LEASE_SECONDS": str(lease_seconds)} if lease_seconds else {}
    with tempfile.NamedTemporaryFile() as output:
        streams = {"stdout": output, "stderr": subprocess.STDOUT}
        popen = python(*command, fresh=fresh, cwd=ROOT, env=os.environ | lease, **streams)
        process = Process(popen, Path(output.name))
        try:
            yield process
        finally:
            process.kill()
