"""Takes segments from the queues. Every method blocks, and belongs off the event loop."""

import math
from collections.abc import Callable, Collection

from dbos import DBOS, DBOSConfig, DBOSPortableJSONSerializer, _dbos

from tenuto import forks
from tenuto.engine import client, logs
from tenuto.errors import ConfigError
from tenuto.journal.database import Database
from tenuto.journal.db.engines import open_engine

Serve = Callable[[str, str], None]
"""Walks the run with this id, taken from this queue. It is called on a thread of its own."""

_POLL_SECONDS = 0.1
_serving: dict[str, Serve] = {}


# A plain function: an async one would have DBOS replace the application's default executor.
# The journal counts crashes, and can tell the run that causes them from its neighbours.
@DBOS.workflow(name=client.SEGMENT, max_recovery_attempts=None)
def _segment(run_id: str, queue: str) -> None:
    _serving[DBOS.executor_id](run_id, queue)


def _forget_parents_worker() -> None:
    """Lets a child have a worker of its own. `DBOS.destroy` would close the parent's sockets."""
    if _serving:
        forks.leave_to_parent((_dbos._dbos_global_instance, dict(_serving)))
        _dbos._dbos_global_instance = None
        _serving.clear()


forks.register(in_child=_forget_parents_worker)


class Consumer:
    """`name` is the id of the worker's lease."""

    def __init__(self, db: Database, name: str) -> None:
        self._db = db
        self._name = name
        # Its own connections, so that polling never takes one from a paid call.
        self._engine = open_engine(db.url)

    def start(self, queues: Collection[str], concurrency: int, serve: Serve) -> None:
        registrar = client.connect(self._db)
        logs.forward()
        DBOS(config=self._config())
        if DBOS.executor_id != self._name:  # It ignores a second configuration.
            raise ConfigError(
                "This process already runs a Worker, or uses DBOS itself, and there can be only "
                "one. Give one Worker all definitions and queues, or run `tenuto worker`."
            )
        _serving[self._name] = serve
        names = [client.queue_name(queue) for queue in queues]
        try:
            with self._db.explaining():
                for name in names:
                    registrar.register_queue(
                        name,
                        worker_concurrency=concurrency,
                        polling_interval_sec=_POLL_SECONDS,
                        on_conflict="always_update",
                    )
                DBOS.listen_queues(names)
                DBOS.launch()
        except BaseException:
            self.stop(0)
            raise

    def stop(self, patience: float) -> None:
        """Take no more, and wait this many seconds for the segments under way."""
        DBOS.destroy(workflow_completion_timeout_sec=math.ceil(patience))
        del _serving[self._name]
        self._engine.dispose()

    def poll_now(self, queue: str) -> None:
        DBOS.wake_queue(client.queue_name(queue))

    def other_busy_workers(self) -> set[str]:
        """The names of those that have taken a segment and not ended it."""
        with self._db.explaining():
            taken = DBOS.list_workflows(status="PENDING", load_input=False, load_output=False)
        return {segment.executor_id for segment in taken if segment.executor_id} - {self._name}

    def recover(self, dead: Collection[str]) -> None:
        """Put these workers' segments back, at the head of their queues."""
        with self._db.explaining():
            DBOS.recover_workflows(list(dead))

    def _config(self) -> DBOSConfig:
        return DBOSConfig(
            name=client.APPLICATION,
            system_database_engine=self._engine,
            dbos_system_schema=client.SCHEMA,
            application_version=client.VERSION,
            executor_id=self._name,
            serializer=DBOSPortableJSONSerializer(),
            run_migrations=False,
            use_listen_notify=False,
            enable_otlp=False,
            log_level="WARNING",
        )
