"""Starts Python processes quickly, as forks of a server that has already imported everything.

A fresh interpreter spends seconds importing Tenuto, DBOS and the providers' clients. A fork is as
real a process: it has its own id, environment, working directory and streams, takes any signal,
and exits through the interpreter's usual shutdown. It differs in what is already imported, and
so in the folder where Tenuto would put a database if `TENUTO_DATABASE_URL` named none.
"""

import atexit
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).parents[2]


def python(*arguments, fresh=False, **options):
    """Start `python -m MODULE ...` or `python -c CODE ...`, with `Popen`'s options and text pipes.

    A test of imports, start-up or forks asks for a `fresh` interpreter.
    """
    arguments = [str(each) for each in arguments]
    if fresh:
        return subprocess.Popen([sys.executable, *arguments], text=True, **options)
    return Forked(arguments, **options)


class Forked:
    """A fork of the server, with the part of `Popen`'s interface that the tests use."""

    def __init__(
        self,
        arguments,
        *,
        env=None,
        cwd=None,
        stdin=subprocess.DEVNULL,
        stdout=1,
        stderr=2,
        start_new_session=False,
    ):
        self.returncode = self.stdout = self.stderr = None
        self._waiting = threading.Lock()
        self._channel, theirs = socket.socketpair()
        with theirs, ExitStack() as sent:
            streams = [self._descriptor("stdin", stdin, sent)]
            streams.append(self._descriptor("stdout", stdout, sent))
            is_merged = stderr == subprocess.STDOUT
            streams.append(streams[1] if is_merged else self._descriptor("stderr", stderr, sent))
            socket.send_fds(_server(), [b"."], [theirs.fileno(), *streams])
        request = {
            "arguments": arguments,
            "env": dict(os.environ if env is None else env),
            "cwd": str(Path(cwd or ".").absolute()),
            "new_session": start_new_session,
        }
        self._channel.sendall(json.dumps(request).encode())
        self._channel.shutdown(socket.SHUT_WR)
        self.pid = _receive_number(self._channel)

    def _descriptor(self, name, stream, sent):
        """The descriptor for one of the child's streams. `sent` closes those that are made here."""
        if stream == subprocess.DEVNULL:
            theirs = os.open(os.devnull, os.O_RDWR)
        elif stream == subprocess.PIPE and name != "stdin":
            ours, theirs = os.pipe()
            setattr(self, name, os.fdopen(ours))
        else:
            return stream if isinstance(stream, int) else stream.fileno()
        sent.callback(os.close, theirs)
        return theirs

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pipe in filter(None, (self.stdout, self.stderr)):
            pipe.close()
        self.wait()

    def poll(self):
        if not self._waiting.acquire(blocking=False):  # Another thread is in `wait`.
            return self.returncode
        try:
            if self.returncode is None and select.select([self._channel], [], [], 0)[0]:
                self._read_exit_code()
            return self.returncode
        finally:
            self._waiting.release()

    def wait(self):
        with self._waiting:
            if self.returncode is None:
                self._read_exit_code()
            return self.returncode

    def _read_exit_code(self):
        self.returncode = _receive_number(self._channel)
        self._channel.close()

    def communicate(self):
        threads = ThreadPoolExecutor(1)
        errors = threads.submit(lambda: self.stderr and self.stderr.read())
        threads.shutdown(wait=False)
        streams = self.stdout and self.stdout.read(), errors.result()
        self.wait()
        return streams

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _send_number(channel, number):
    channel.sendall(number.to_bytes(4, signed=True))


def _receive_number(channel):
    if not (data := channel.recv(4, socket.MSG_WAITALL)):
        raise RuntimeError("The fork server has ended. Its error is on standard error.")
    return int.from_bytes(data, signed=True)


_starting = threading.Lock()
_connection = None


def _server():
    """The socket of this process's server, which starts on first use and ends when that closes."""
    global _connection
    with _starting:
        if _connection is None:
            _connection, theirs = socket.socketpair()
            with theirs:
                command = [sys.executable, "-m", __name__]
                server = subprocess.Popen(command, cwd=ROOT, stdin=theirs)
            atexit.register(lambda: (server.kill(), server.wait(), _connection.close()))
        return _connection


def _serve():
    """Fork for each request. Returns only in a child, with its request and its three streams."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Nobody waits for the middle processes.
    with socket.socket(fileno=os.dup(0)) as requests:
        while descriptors := socket.recv_fds(requests, 1, 4)[1]:
            if not os.fork():
                break
            for each in descriptors:
                os.close(each)
        else:
            os._exit(0)

    # Only a parent can learn an exit code, so a middle process waits for each child.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
    first, *streams = descriptors
    with socket.socket(fileno=first) as channel:
        with channel.makefile("rb") as file:
            request = json.load(file)
        if not (child := os.fork()):
            return request, streams
        with suppress(OSError, KeyboardInterrupt):  # The tests have ended.
            for each in streams:
                os.close(each)
            _send_number(channel, child)
            _send_number(channel, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        os._exit(0)


def _run(request, streams):
    """Set this process up as `python` would have with the request's arguments, and run them."""
    if request["new_session"]:
        os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    sys.stdin = sys.__stdin__ = os.fdopen(0, closefd=False)
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", closefd=False)
    sys.stderr = sys.__stderr__ = os.fdopen(2, "w", 1, errors="backslashreplace", closefd=False)
    os.environ.clear()
    os.environ.update(request["env"])
    os.chdir(request["cwd"])
    sys.path[:1] = [request["cwd"], *filter(None, os.getenv("PYTHONPATH", "").split(os.pathsep))]
    import_module("tenuto").configure()  # Reads the new environment.

    option, program, *arguments = request["arguments"]
    sys.argv = [option, *arguments]
    if option == "-m":
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        exec(program, {"__name__": "__main__"})


if __name__ == "__main__":
    import_module("tests.support.preload")
    _run(*_serve())
