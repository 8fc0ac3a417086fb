"""Real `tenuto worker` processes, and waiting for what they do."""

import asyncio
import inspect
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATIENCE = 150


async def until(condition, timeout: float = PATIENCE):
    """The first true value of a function, async or not."""
    async with asyncio.timeout(timeout):
        while True:
            value = condition()
            if value := await value if inspect.isawaitable(value) else value:
                return value
            await asyncio.sleep(0.05)


class WorkerProcess(subprocess.Popen):
    def __init__(self, app: str, log: Path, *options: str, apart: bool = False, **env: str) -> None:
        """`apart` gives it a session of its own, which Linux schedules apart from the caller."""
        self._log = log
        with log.open("wb") as output:
            super().__init__(
                [sys.executable, "-m", "tenuto", "worker", "--app", app, *options],
                cwd=ROOT,
                env={**os.environ, **env},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=apart,
            )

    @property
    def output(self) -> str:
        return self._log.read_text()

    @property
    def is_ready(self) -> bool:
        assert self.poll() is None, f"The worker has ended:\n{self.output}"
        return " Serving " in self.output

    async def ended(self) -> int:
        await until(lambda: self.poll() is not None)
        return self.returncode

    def destroy(self) -> None:
        self.kill()
        self.wait()
