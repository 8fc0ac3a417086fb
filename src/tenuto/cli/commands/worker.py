"""`tenuto worker`."""

import asyncio
import logging
import os
import signal
from typing import TYPE_CHECKING, Annotated

import typer

from tenuto.cli.options import App

if TYPE_CHECKING:
    from tenuto.runtime.worker import Worker

logger = logging.getLogger("tenuto")


def register(app: typer.Typer) -> None:
    app.command()(worker)


def worker(
    app: App = None,
    queue: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="A queue to serve. Repeat it for more.  [default: default]"
        ),
    ] = None,
    concurrency: Annotated[
        int, typer.Option(min=1, metavar="N", help="Runs at once, from each queue.")
    ] = 32,
    grace: Annotated[
        float,
        typer.Option(min=0, metavar="SECONDS", help="How long calls in flight get on SIGTERM."),
    ] = 300,
) -> None:
    """Serve queued runs until stopped."""
    from tenuto import discovery
    from tenuto.errors import ConfigError
    from tenuto.runtime.queueing import DEFAULT_QUEUE
    from tenuto.runtime.worker import Worker

    if not (modules := discovery.app_modules(app or ())):
        raise ConfigError("Name the module with your agents and workflows: --app MODULE.")
    if not (catalog := discovery.catalog(modules)):
        raise ConfigError(f"There is no agent or workflow in {', '.join(modules)}.")
    _log_to_stderr()
    queues = queue or DEFAULT_QUEUE
    asyncio.run(
        _serve(Worker(catalog.values(), queues=queues, concurrency=concurrency, grace=grace))
    )


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        from tenuto.cli.text import plain

        return plain(super().format(record))


def _log_to_stderr() -> None:
    """Unless the application has set up logging of its own."""
    handler = logging.StreamHandler()
    handler.setFormatter(_PlainFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler])
    if not logger.level:
        logger.setLevel(logging.INFO)


async def _serve(worker: "Worker") -> None:
    """The first signal lets calls finish. The second breaks them off."""
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()
    serving = asyncio.create_task(_serve_until(worker, stopping))

    def on_signal() -> None:
        if stopping.is_set():
            serving.cancel()
        stopping.set()

    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(on_signal))
    await asyncio.wait([serving])
    if serving.cancelled() or worker.left_behind:
        logger.warning("Stopped without waiting for everything.")
        logging.shutdown()
        os._exit(1)  # Python would wait for the threads of tools that are still running.
    serving.result()
    logger.info("Stopped.")


async def _serve_until(worker: "Worker", stopping: asyncio.Event) -> None:
    from tenuto.journal.database import database
    from tenuto.journal.engines import printable

    async with worker:
        logger.info(
            "Serving %s from the queue %s of %s.",
            ", ".join(name for _, name in worker.catalog),
            ", ".join(worker.queues),
            printable(database().url),
        )
        await stopping.wait()
        logger.info("Finishing the calls in flight. Signal again to break them off.")
