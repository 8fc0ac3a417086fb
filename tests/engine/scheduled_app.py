"""Schedules for the tests' worker processes. `TEST_RELEASE` says which of them the code has."""

import os
import time

from tenuto import Schedule
from tests.engine.app import board, echo

EVERY_SECOND = "* * * * * *"


def stall_once(tick):
    if not board("stalled").exists():
        board("stalled").write_text(str(os.getpid()))
        time.sleep(600)
    return "made"


def every_second(name, input):
    return Schedule(echo, EVERY_SECOND, name=name, input=input, overlap=True)


jobs = {
    "old": lambda: [every_second("changed", "old"), every_second("removed", "removed")],
    "new": lambda: [every_second("changed", "new")],
    "other": lambda: {"a": every_second("other", "other")},
    "stalling": lambda: Schedule(echo, "@yearly", input=stall_once),
    "stalling often": lambda: every_second("often", stall_once),
}[os.environ["TEST_RELEASE"]]()
