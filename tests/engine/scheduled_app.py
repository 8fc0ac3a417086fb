"""Schedules for the tests' worker processes. `TEST_RELEASE` says which of them the code has."""

import os
import time

from tenuto import Schedule
from tests.engine.app import echo, post

EVERY_SECOND = "* * * * * *"


def stall_if_told(tick):
    if "TEST_STALLS" in os.environ:
        post("stalled")
        time.sleep(600)
    return "made"


def every_second(name, input):
    return Schedule(echo, EVERY_SECOND, name=name, input=input, overlap=True)


jobs = {
    "old": lambda: [every_second("changed", "old"), every_second("removed", "removed")],
    "new": lambda: [every_second("changed", "new")],
    "other": lambda: {"a": every_second("other", "other")},
    "yearly": lambda: Schedule(echo, "@yearly", input=stall_if_told),
    "often": lambda: every_second("often", stall_if_told),
}[os.environ["TEST_RELEASE"]]()
