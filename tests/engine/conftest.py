from itertools import count

import pytest

from tests.support.workers import WorkerProcess


@pytest.fixture
def board(tmp_path, monkeypatch):
    """The folder through which a test and `tests.engine.app` signal to each other."""
    monkeypatch.setenv("TEST_BOARD", str(tmp_path))
    (tmp_path / "calls").touch()
    return tmp_path


@pytest.fixture
def spawn(board):
    """Starts a worker process on `tests.engine.app`."""
    started, numbers = [], count()

    def start(*options, **env):
        log = board / f"worker-{next(numbers)}.log"
        modules = "tests.engine.app,tests.engine.probes"
        started.append(WorkerProcess(modules, log, *options, fresh=False, **env))
        return started[-1]

    yield start
    for worker in started:
        worker.destroy()
