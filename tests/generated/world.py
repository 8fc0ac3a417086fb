"""What a program can reach outside itself: a log that outlives any process, and trouble."""

import asyncio
import concurrent.futures
import os
import pickle
import queue
import secrets
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import tenuto
from tests.generated import values
from tests.generated.values import digest, show


class Sight(NamedTuple):
    """Values that some code was given. It may see them again, but never different ones."""

    place: str
    values: str


class Effect(NamedTuple):
    """A side effect, which must happen once."""

    key: str
    caller: str
    result: Any
    order: list[str] | None
    run_id: str
    path: str
    idempotency_key: str | None
    pid: int


@dataclass
class Trouble:
    """The chance of a crash or a passing failure at each opportunity, and the longest delay."""

    crash: float = 0
    glitch: float = 0
    delay: float = 0
    random: Random = field(default_factory=Random)

    def strikes(self, chance: float) -> bool:
        return self.random.random() < chance

    def seconds(self) -> float:
        return self.random.choice([0, self.random.uniform(0, self.delay)])


def glitch() -> str:
    """A message that tells this failure from every other."""
    return f"glitch-{secrets.token_hex(3)}"


def crash(*_: object) -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def decline() -> None:
    raise ValueError("declined")


def finished(run: Any) -> Any:
    """A detached run that waits fails its parent, which is retried once it has been answered."""
    if run.status == "waiting":
        raise RuntimeError(f"{glitch()}: a detached run is waiting")
    return run.output


class World:
    def __init__(self, log: Path) -> None:
        self.trouble = Trouble()
        self._log = log
        log.touch()

    def load(self, source: str, **replacements: Any) -> dict[str, Any]:
        """Execute a program's definitions, and return its globals."""
        names = {
            **vars(values),
            **{name: getattr(tenuto, name) for name in tenuto.__all__},
            **{each.__name__: each for each in (self.see, self.act, self.delay, self.delay_sync)},
            "decline": decline,
            "finished": finished,
            "asyncio": asyncio,
            "Queue": queue.Queue,
            "Thread": threading.Thread,
            "ThreadPoolExecutor": concurrent.futures.ThreadPoolExecutor,
            "as_completed": concurrent.futures.as_completed,
            "__name__": "program",
            **replacements,
        }
        exec(source, names)
        return names

    def see(self, place: str, *seen: Any) -> str:
        """Log some values, and return a key that depends on them."""
        self._append(Sight(place, show(seen)))
        self._maybe_crash()
        if self.trouble.strikes(self.trouble.glitch):
            raise ConnectionError(glitch())
        return digest(place, seen)

    def act(
        self, ctx: Any, key: str, result: Any, order: list[str] | None = None, once: bool = False
    ) -> Any:
        """Have a side effect, and return `result`. `once` sends the idempotency key with it."""
        kept = list(result) if isinstance(result, Iterator) else result
        where = ctx.run_id, ctx.path, ctx.idempotency_key if once else None, os.getpid()
        self._maybe_crash()
        self._append(Effect(key, show(ctx.deps), kept, order, *where))
        self._maybe_crash()
        return (each for each in kept) if isinstance(result, Iterator) else result

    async def delay(self) -> None:
        await asyncio.sleep(self.trouble.seconds())

    def delay_sync(self) -> None:
        time.sleep(self.trouble.seconds())

    def calm_down(self) -> None:
        """After this returns, no crash is on its way."""
        self.trouble = Trouble()
        signal.setitimer(signal.ITIMER_REAL, 0)

    def logged(self, kind: type) -> list[Any]:
        lines = self._log.read_text().splitlines()
        # A kill can cut a write short, and then what it was to record did not happen.
        whole = (pickle.loads(bytes.fromhex(line[:-1])) for line in lines if line.endswith("."))
        return [entry for entry in whole if isinstance(entry, kind)]

    def _append(self, entry: Sight | Effect) -> None:
        with self._log.open("ab", buffering=0) as file:
            file.write(f"\n{pickle.dumps(entry).hex()}.".encode())

    def _maybe_crash(self) -> None:
        """Either here, or a moment later, in whatever Tenuto is doing by then."""
        if not self.trouble.strikes(self.trouble.crash):
            return
        if seconds := self.trouble.seconds():
            # A timer's thread would join the run, and hold up its step until the crash.
            signal.setitimer(signal.ITIMER_REAL, seconds)
        else:
            crash()
