"""Loaded by worker processes beside the app, to put on the board what they hold back.

A test that expects a limit to hold waits for this evidence that the limit was reached.
"""

import asyncio
import os

import pytest

from tests.engine.app import board
from tests.support.ledger import on_held_back

_acquire = asyncio.Lock.acquire


async def _acquire_and_tell(lock):
    if lock.locked():
        board(f"blocked-in-{os.getpid()}").touch()
    return await _acquire(lock)


_patch = pytest.MonkeyPatch()
_patch.setattr(asyncio.Lock, "acquire", _acquire_and_tell)
on_held_back(_patch, lambda run_id: board(f"held-back-{run_id}").touch())
