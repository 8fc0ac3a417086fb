"""A throwaway PostgreSQL on a free loopback port."""

import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from itertools import count
from pathlib import Path

import psycopg

from tests.support.scratch import scratch_folder

USER = "tenuto"
PASSWORD = "not-for-any-log"
MISSING = "PostgreSQL's initdb is not in TENUTO_TEST_POSTGRES_BIN, on PATH or in Debian's folder"
_QUICK_SETTINGS = "fsync=off", "full_page_writes=off", "jit=off", "shared_buffers=32MB"


def find_binaries() -> Path | None:
    if folder := os.environ.get("TENUTO_TEST_POSTGRES_BIN"):
        return Path(folder) if Path(folder, "initdb").exists() else None
    if on_path := shutil.which("initdb"):
        return Path(on_path).resolve().parent
    debian = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    newest = max(debian, key=lambda file: float(file.parts[-3]), default=None)
    return newest and newest.parent


class Postgres:
    """A context manager. Without `durable` it never syncs, which only a power cut would show."""

    def __init__(self, binaries: Path, *, durable: bool = False) -> None:
        self._binaries = binaries
        self._durable = durable
        self._numbers = count(1)
        self._account = {}
        if os.geteuid() == 0:  # The server refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            self._account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def __enter__(self):
        parent = None if self._durable else scratch_folder()
        self._folder = Path(tempfile.mkdtemp(prefix="tenuto-postgres-", dir=parent))
        (self._folder / "password").write_text(PASSWORD)
        if self._account:
            for path in self._folder, self._folder / "password":
                os.chown(path, self._account["user"], self._account["group"])
        # SCRAM is slow on purpose, and every test opens several connections.
        method = "scram-sha-256" if self._durable else "md5"
        options = ["-U", USER, "--pwfile=password", "-A", method, "-E", "UTF8"]
        if self._spawn("initdb", "-D", "data", "--no-sync", "--no-locale", *options).wait():
            raise RuntimeError(self._log())
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.start()
        return self

    def __exit__(self, *_):
        self.crash()
        shutil.rmtree(self._folder, ignore_errors=True)

    def start(self) -> None:
        options = ["-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-c", "max_connections=300"]
        if not self._durable:
            options += [f"--{setting}" for setting in _QUICK_SETTINGS]
        self._server = self._spawn("postgres", "-D", "data", *options)
        give_up = time.monotonic() + 120
        while True:
            try:
                self.execute("SELECT 1")
                return
            except psycopg.OperationalError:
                if self._server.poll() is not None or time.monotonic() > give_up:
                    raise RuntimeError(self._log()) from None
                time.sleep(0.05)

    def crash(self) -> None:
        """Stop at once, so that the next start has to recover from the write-ahead log."""
        self._server.send_signal(signal.SIGQUIT)
        self._server.wait()

    def url(self, name: str) -> str:
        return f"postgres://{USER}:{PASSWORD}@127.0.0.1:{self.port}/{name}"

    def create_database(self, template: str = "template1") -> str:
        name = f"test_{next(self._numbers)}"
        # Since version 15, the default is to copy each page through the write-ahead log.
        version = float((self._folder / "data/PG_VERSION").read_text())
        strategy = "STRATEGY file_copy" if version >= 15 else ""
        self.execute(f"CREATE DATABASE {name} TEMPLATE {template} {strategy}")
        return name

    def drop_database(self, name: str) -> None:
        self.execute(f"DROP DATABASE {name} WITH (FORCE)")

    def execute(self, statement: str, database: str = "postgres") -> list[tuple]:
        with psycopg.connect(self.url(database), autocommit=True) as conn:
            cursor = conn.execute(statement)
            return cursor.fetchall() if cursor.description else []

    def _spawn(self, program: str, *arguments: str) -> subprocess.Popen:
        with (self._folder / "log").open("ab") as log:
            return subprocess.Popen(
                [self._binaries / program, *arguments],
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                **self._account,
            )

    def _log(self) -> str:
        return (self._folder / "log").read_text(errors="replace")[-4000:]
