"""The application, in a process that may be killed: it begins runs, answers them and retries."""

import asyncio
import contextlib
import logging
import os
import signal
import traceback
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from tenuto import Budget, Run, RunFailed, Wait, budgets, configure, runs
from tests.generated.values import Caller, make
from tests.generated.world import Effect, Trouble, World, crash


@dataclass(frozen=True)
class Job:
    """One execution of a program."""

    id: str
    source: str
    caller: str
    deps: str
    shares_budget: bool
    log: Path


@dataclass
class Standing:
    """How far a job has come."""

    run_id: str | None = None
    """The run that needs attention: the job's own, or one that it detached."""
    status: str = "new"
    error: str | None = None
    waits: tuple[str, ...] = ()
    output: Any = None
    booked: Decimal = Decimal(0)
    saved: tuple[str, ...] = ()
    """The questions whose replies are in the journal."""


def serve() -> None:
    """Answer the calls of a `Host`, whose two-way pipe is this process's standard input."""
    pipe = Connection(os.dup(0))
    signal.signal(signal.SIGALRM, crash)
    configure(lease_seconds=0.2, retry_seconds=0.001, short_sleep_seconds=0.01)
    # Programs abandon tasks when one of them fails, as ordinary code does.
    logging.getLogger("asyncio").disabled = True
    with asyncio.Runner() as runner, contextlib.suppress(EOFError):
        while True:
            job, method, arguments = pipe.recv()
            try:
                pipe.send(runner.run(getattr(_application(job), method)(*arguments)))
            except BaseException as error:
                pipe.send("".join(traceback.format_exception(error, limit=-6)))


class Application:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._world = World(job.log)
        self._names = self._world.load(job.source)

    async def look(self, own: Run | None = None, *, in_full: bool = True) -> Standing:
        """Reads the journal, and runs nothing."""
        job = self._job
        found = await runs.list(metadata={"job": job.id}, limit=None)
        if not found:
            return Standing()
        own = own or await self._load(job.id, "main")
        run = own
        # After a crash the job's own run goes first, so that it has to find its detached ones.
        unfinished = [each for each in found if each.status != "completed"]
        if own.status in ("failed", "waiting") and unfinished[0].id != job.id:
            run = await self._load(unfinished[0].id, unfinished[0].name)
        standing = Standing(run.id, run.status, run.error, tuple(each.kind for each in run.waits))
        if run.status == "completed":
            standing.output = run.output
        if in_full:
            every = [own, *[await runs.load(each.id) for each in found if each.id != job.id]]
            standing.booked = sum(each.cost for each in every)
            lines = (line for each in every for line in each.reasoning.splitlines())
            standing.saved = tuple(filter(None, lines))
        self._run = run
        return standing

    async def advance(self, standing: Standing, cap: Decimal, trouble: Trouble) -> Standing:
        """Do the one thing that the run last looked at needs."""
        self._world.trouble = trouble
        try:
            run = await (self._continue(self._run, cap) if standing.run_id else self._begin(cap))
        except RunFailed as failed:
            run = failed.run
        finally:
            self._world.calm_down()
        return await self.look(run if run.id == self._job.id else None, in_full=False)

    def _deps(self, run_id: str) -> Caller | None:
        job = self._job
        return Caller(job.caller) if job.deps == "passed_deps" and run_id == job.id else None

    async def _load(self, run_id: str, name: str) -> Run:
        return await self._names[name].load(run_id, deps=self._deps(run_id))

    async def _begin(self, cap: Decimal) -> Run:
        job = self._job
        return await self._names["main"].run(
            "input",
            id=job.id,
            deps=None if job.deps == "factory" else Caller(job.caller),
            metadata={"job": job.id, "caller": job.caller},
            budget=Budget(cap, name=job.id) if job.shares_budget else cap,
        )

    async def _continue(self, run: Run, cap: Decimal) -> Run:
        if run.status == "failed":
            if not self._job.shares_budget:
                return await run.retry(budget=cap)
            await budgets.set_cap(self._job.id, cap)
            return await run.retry()
        if run.status == "waiting":
            wait = self._world.trouble.random.choice(run.waits)
            if wait.kind != "sleep":
                return await self._answer(run, wait)
            await asyncio.sleep((wait.deadline - datetime.now(UTC)).total_seconds())
        return await self._names[run.name].run(id=run.id, deps=self._deps(run.id))

    async def _answer(self, run: Run, wait: Wait) -> Run:
        match wait.kind:
            case "human":
                return await run.resume(make(self._names[wait.name], wait.reason), wait=wait)
            case "event":
                return await run.send(wait.event, make(self._names[wait.name], wait.event))
            case "approval" if wait.name.startswith("refusal"):
                return await run.deny(wait, reason="declined")
            case "approval":
                return await run.approve(wait)
        for effect in self._world.logged(Effect):
            if effect.run_id == run.id and wait.path.startswith(f"{effect.path}/"):
                return await run.supply(wait, result=effect.result)
        return await run.rerun(wait)


_application = lru_cache(maxsize=1)(Application)
