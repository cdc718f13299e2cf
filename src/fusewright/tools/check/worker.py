"""A process that does the check's work, so that a crash or a hang costs only one case.

It has a socket for jobs and replies, and ends as soon as its standard input does.
"""

from __future__ import annotations

import faulthandler
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

PATIENCE = 600.0  # seconds, for what is slow on a busy machine but cannot well hang

_LAST_WORDS = 4000  # characters
_DYING_SECONDS = 5  # a process that is stuck in a driver may never end


class WorkerReply(NamedTuple):
    value: Any = None
    status: str = "passed"  # or "failed", "crashed" or "hung"
    problem: str = ""
    log: str = ""


class CheckWorker:
    """It starts with its first job, and again after it is stopped."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self.deadline, self._limit = 0.0, 0.0

    def __enter__(self) -> CheckWorker:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _start(self) -> None:
        self.connection, theirs = Pipe()
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (closed by `stop`)
        paths = os.pathsep.join(map(os.path.abspath, sys.path))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is for the parent to handle
            )

    def begin(self, limit: float, function: Callable[..., Any], *arguments: Any) -> None:
        """The job's `limit` of seconds counts from when the worker has read it."""
        if not self._process:
            self._start()
        self._limit, self.deadline = limit, time.monotonic() + PATIENCE
        with suppress(ConnectionError):  # `reply` says why
            self.connection.send((function, arguments))

    def reply(self) -> WorkerReply | None:
        """None while it is at work. After a crash or a hang, the worker is stopped."""
        assert self._process
        try:
            while self.connection.poll():
                if (message := self.connection.recv()) is not None:
                    return WorkerReply(*message)
                self.deadline = time.monotonic() + self._limit
        except (EOFError, OSError):
            status = self._ended()
            cause = signal.strsignal(-status) if status and status < 0 else f"status {status}"
            return self._lost("crashed", f"its process ended with {cause}")
        if time.monotonic() < self.deadline:
            return None
        self._process.terminate()  # which logs where it is
        self._ended()
        return self._lost("hung", f"it did not end within {self._limit:g} s")

    def call(self, limit: float, function: Callable[..., Any], *arguments: Any) -> WorkerReply:
        self.begin(limit, function, *arguments)
        while not (reply := self.reply()):
            self.connection.poll(max(self.deadline - time.monotonic(), 0))
        return reply

    def _ended(self) -> int | None:
        assert self._process
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_DYING_SECONDS)
        return self._process.returncode

    def _lost(self, status: str, problem: str) -> WorkerReply:
        self._log.seek(0)
        # A path that was cut in two would not be known for one, so only whole lines stay.
        text = "\n" + self._log.read().decode(errors="replace").split("Extension modules:")[0]
        self.stop()
        return WorkerReply(None, status, problem, text[-_LAST_WORDS:].partition("\n")[2].strip())

    def stop(self) -> None:
        if process := self._process:
            process.kill()
            self._ended()
            for each in (process.stdin, self.connection, self._log):
                assert each
                each.close()
            self._process = None


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def _serve(connection: Connection) -> None:
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGTERM, all_threads=False, chain=True)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    while True:
        job = connection.recv_bytes()
        try:
            function, arguments = pickle.loads(job)
            connection.send(None)
            connection.send((function(*arguments),))
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
            connection.send((None, "failed", problem, traceback.format_exc(-12)))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
