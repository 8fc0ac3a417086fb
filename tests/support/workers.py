"""Real `tenuto worker` processes, and waiting for what they do."""

import os
import subprocess
from pathlib import Path

from tests.support.forking import ROOT, python
from tests.support.processes import PATIENCE_SECONDS as PATIENCE
from tests.support.processes import until

__all__ = ["PATIENCE", "ROOT", "WorkerProcess", "until"]


class WorkerProcess:
    """Also has the attributes of a `Popen`.

    Args:
        apart: Give it a session of its own, which Linux schedules apart from the caller.
        fresh: Start a new interpreter, as the benchmarks need, rather than a preloaded fork.
    """

    def __init__(
        self, app: str, log: Path, *options: str, apart=False, fresh=True, **env: str
    ) -> None:
        self._log = log
        with log.open("wb") as output:
            self._process = python(
                *("-m", "tenuto", "worker", "--app", app, *options),
                fresh=fresh,
                cwd=ROOT,
                env={**os.environ, **env},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=apart,
            )

    def __getattr__(self, name: str):
        return getattr(self._process, name)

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
