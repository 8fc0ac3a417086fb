"""Takes a run forward in this process, and reports its events as they come."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tenuto.agents.agent import Agent
from tenuto.errors import RunFailed
from tenuto.events import Event, RunEnded
from tenuto.execution.concurrency.blocking import block_on
from tenuto.execution.host import Listener
from tenuto.execution.runnable import reachable
from tenuto.runs.definition import Definition
from tenuto.runs.launch import RunOptions
from tenuto.runs.run import Run
from tenuto.runs.streaming import stream_of


def prepare_models(definition: Definition[Any], override: str | None) -> None:
    """On the main thread and ahead of any display: a download has its own bar, and heeds Ctrl-C."""
    for part in reachable(definition):
        for model in part.models(override) if isinstance(part, Agent) else ():
            model.prepare()


def watch(
    definition: Definition[Any], input: Any, options: RunOptions, report: Callable[[Event], None]
) -> Run[Any]:
    """The run once it ends or waits, even if it has failed.

    Unlike leaving `stream()`, Ctrl-C does not cancel the run, so what it paid for stays usable.
    """
    host = definition.host(options)

    async def execute(listener: Listener) -> Run[Any]:
        host.listeners = (listener,)
        return await definition.run_on(host, input, options)

    async def leave_it() -> None:
        pass

    async def consume() -> Run[Any]:
        run: Run[Any]
        with suppress(RunFailed):
            async with stream_of(execute, leave_it) as events:
                async for event in events:
                    report(event)
                    if isinstance(event, RunEnded):
                        run = event.run
        return run

    return block_on(consume())
