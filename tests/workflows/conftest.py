import time

import pytest


@pytest.fixture
def travel(monkeypatch):
    """`travel(seconds)` moves the wall clock forward, so that no test waits for a deadline."""

    def forward(seconds):
        now = time.time
        monkeypatch.setattr(time, "time", lambda: now() + seconds)

    return forward
