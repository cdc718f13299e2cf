"""Runs LLVM in other processes: it ends the one it is in when it fails, and they run in parallel.

They are plain subprocesses, because `multiprocessing` would import the user's script again.
"""

from __future__ import annotations

import atexit
import contextlib
import heapq
import io
import pickle
import selectors
import subprocess
import sys
import tempfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, cast

import llvmlite

from fusewright.core.system import forking
from fusewright.errors import FusewrightError
from fusewright.target.cpu.chips import usable_cores

_FIRST_WORKERS, _MOST_WORKERS = 2, 16
_REMEMBERED_BYTES = 64 << 20

# A child that held the pipes of a worker which is not yet listed would never close them, and
# `Popen` waits until one of them is closed.
_hiring = forking.awaited_lock()


class Job(NamedTuple):
    text: str  # LLVM IR
    triple: str
    cpu: str
    features: str
    options: tuple[str, ...]  # for LLVM's command line; they stay set, so each names its target
    wants_object: bool


class Generated(NamedTuple):
    assembly: str
    object: bytes


class _Worker:
    def __init__(self) -> None:
        script, packages = Path(__file__).with_name("worker.py"), Path(llvmlite.__file__).parents[1]
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (closed by `release`)
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-S", script, packages],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,  # Ctrl-C is for the parent to handle
        )
        self._jobs = cast(io.BufferedWriter, self.process.stdin)
        self.replies = cast(io.BufferedReader, self.process.stdout)

    def send(self, job: Job) -> None:
        with contextlib.suppress(BrokenPipeError):  # `receive` says why
            pickle.dump(tuple(job), self._jobs)
            self._jobs.flush()

    def receive(self) -> Generated | str:
        """The output, or what went wrong."""
        try:
            reply = pickle.load(self.replies)
        except (EOFError, pickle.UnpicklingError):
            status = self.process.wait()
            self._log.seek(0)
            last_words = self._log.read().decode(errors="replace").strip()[-2000:]
            return f"its process ended with status {status}. {last_words}"
        return reply if isinstance(reply, str) else Generated(*reply)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self.release()

    def release(self) -> None:
        """Closes the files without flushing them or taking their locks."""
        for file in (self._jobs.raw, self.replies.raw, self._log):
            file.close()


class Pool:
    """Starts workers when they are first needed, keeps them, and remembers what they made."""

    def __init__(self, size: int, remembered_bytes: int = _REMEMBERED_BYTES) -> None:
        self._size = size
        self._room = remembered_bytes
        self._lock = forking.lock()  # one batch at a time, since each can fill every core
        self._workers: list[_Worker] = []
        self._busy: dict[_Worker, Job] = {}
        self._offered: dict[Job, None] = {}  # and not yet begun
        self._outputs: OrderedDict[Job, Generated] = OrderedDict()

    @property
    def process_ids(self) -> list[int]:
        return [worker.process.pid for worker in self._workers]

    def expect(self) -> None:
        """Starts the first workers now, so that they are ready when jobs come."""
        with self._lock:
            self._hire(min(self._size, _FIRST_WORKERS))

    def offer(self, job: Job) -> None:
        """Begins a job that `run` will ask for, if a worker is free, and does not wait for it."""
        with self._lock, self._closing_on_error():
            if job not in self._outputs and job not in self._busy.values():
                self._offered[job] = None
            self._collect(timeout=0)  # one that failed fails again in `run`, which knows its name
            self._assign(self._offered)

    def run(self, jobs: Mapping[Job, str]) -> dict[Job, Generated]:
        """Each job comes with the words that name it in an error."""
        with self._lock, self._closing_on_error():
            self._offered.clear()
            outputs = {job: self._outputs[job] for job in jobs if job in self._outputs}
            for job in outputs:
                self._outputs.move_to_end(job)
            waiting = dict.fromkeys(jobs.keys() - outputs.keys() - set(self._busy.values()))
            while len(outputs) < len(jobs):
                self._assign(waiting)
                for job, output in self._collect(timeout=None).items():
                    if job not in jobs:
                        continue
                    if isinstance(output, str):
                        raise FusewrightError(f"LLVM could not compile {jobs[job]}: {output}")
                    outputs[job] = output
            return outputs

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()  # some are still at work on what nobody will ask for
            raise

    def _assign(self, waiting: dict[Job, None]) -> None:
        """The longest jobs are taken first."""
        count = min(len(waiting), self._size - len(self._busy))
        if count > 0:
            self._hire(len(self._busy) + count)
            idle = [worker for worker in self._workers if worker not in self._busy]
            longest = heapq.nlargest(count, waiting, key=lambda job: len(job.text))
            for worker, job in zip(idle, longest, strict=False):
                del waiting[job]
                self._busy[worker] = job
                worker.send(job)

    def _collect(self, timeout: float | None) -> dict[Job, Generated | str]:
        with selectors.DefaultSelector() as busy:
            for worker in self._busy:
                busy.register(worker.replies, selectors.EVENT_READ, worker)
            done = [ready.data for ready, _ in busy.select(timeout)]
        replies = {self._busy.pop(worker): worker.receive() for worker in done}
        for job, output in replies.items():
            if not isinstance(output, str):
                self._remember(job, output)
        return replies

    def _hire(self, count: int) -> None:
        for worker in [each for each in self._workers if each not in self._busy]:
            if worker.process.poll() is not None:
                self._workers.remove(worker)
                worker.release()
        try:
            while len(self._workers) < count:
                with _hiring:
                    self._workers.append(_Worker())
        except OSError as error:
            raise FusewrightError(f"cannot start a process to generate code: {error}") from error

    def _remember(self, job: Job, output: Generated) -> None:
        self._outputs[job] = output
        self._room -= _footprint(job, output)
        while self._room < 0 and self._outputs:
            self._room += _footprint(*self._outputs.popitem(last=False))

    def close(self) -> None:
        """Ends the workers. A later job starts new ones."""
        self._busy, self._offered = {}, {}
        while self._workers:
            self._workers.pop().stop()

    def disown(self) -> None:
        """After a fork, the child leaves the parent's workers to the parent."""
        for worker in self._workers:
            worker.release()
            worker.process.poll()  # finds that it is not our child, and stops tracking it
        self._workers, self._busy, self._offered = [], {}, {}


def _footprint(job: Job, output: Generated) -> int:
    return len(job.text) + len(output.assembly) + len(output.object)


POOL = Pool(min(usable_cores(), _MOST_WORKERS))
atexit.register(POOL.close)
forking.in_child(POOL.disown)
