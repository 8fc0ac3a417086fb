"""A timeout that runs out when a test says so, however slow the machine is."""

import asyncio


class ManualTimeout:
    """Give the code under test `seconds` as its timeout, and call `expire` from any thread."""

    seconds = 4321

    def __init__(self, monkeypatch):
        real = asyncio.timeout

        def timeout(seconds):
            made = real(seconds)
            if seconds == self.seconds:
                self._loop, self._latest = asyncio.get_running_loop(), made
            return made

        monkeypatch.setattr(asyncio, "timeout", timeout)

    def expire(self):
        self._loop.call_soon_threadsafe(self._latest.reschedule, 0)
