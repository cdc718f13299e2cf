"""Runs zoo.py's jobs on all cores, and stops every other worker while one is timed."""

import multiprocessing
import os
import signal
import time
import traceback
from collections import deque
from contextlib import contextmanager
from multiprocessing.connection import wait

_TIMING_SECONDS = 30
_SETTLING_SECONDS = 0.05  # for what the stopped workers have queued on the GPU


def _serve(pipe, make):
    """A failure may have spoiled the GPU's context, so it ends the worker."""
    try:
        while True:
            job = make(*pipe.recv())
            pipe.send((True, None))
            while request := pipe.recv():
                pipe.send((True, getattr(job, request[0])(*request[1:])))
            del job
    except EOFError:
        pass
    except Exception:
        pipe.send((False, traceback.format_exc(limit=-8)))


class Worker:
    def __init__(self, make):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, make))
        self.process.start()
        theirs.close()
        self.job, self.is_sound = None, True

    def answer(self):
        self.is_sound = False
        if not self.pipe.poll(_TIMING_SECONDS):
            raise TimeoutError("it did not answer in time")
        try:
            self.is_sound, value = self.pipe.recv()
        except (EOFError, ConnectionError):
            raise RuntimeError("its process died") from None
        if not self.is_sound:
            raise RuntimeError(value)
        return value

    def ask(self, method, *arguments):
        self.is_sound = False
        self.pipe.send((method, *arguments))
        return self.answer()

    def stop(self):
        self.process.kill()
        self.process.join()


class Pool:
    """A worker makes `make(*job)`, whose methods it then calls on request."""

    def __init__(self, make, jobs, size):
        self._make, self._size, self._waiting, self._workers = make, size, deque(jobs), []

    @property
    def unfinished(self):
        return [*(each.job for each in self._workers), *self._waiting]

    def ready(self, deadline):
        """Each worker that has an answer, to be taken before it gets its next job."""
        try:
            while self.unfinished and (left := deadline - time.monotonic()) > 0:
                while self._waiting and len(self._workers) < self._size:
                    self._assign(Worker(self._make))
                pipes = wait([each.pipe for each in self._workers], left)
                if worker := next((each for each in self._workers if each.pipe in pipes), None):
                    yield worker
                    self._workers.remove(worker)
                    if worker.is_sound and self._waiting:
                        worker.pipe.send(None)
                        self._assign(worker)
                    else:
                        worker.stop()
        finally:
            for worker in self._workers:
                worker.stop()

    def _assign(self, worker):
        self._workers.append(worker)
        worker.job = self._waiting.popleft()
        worker.pipe.send(worker.job)

    @contextmanager
    def alone(self, worker):
        others = [each.process for each in self._workers if each is not worker]
        others = [each.pid for each in others if each.is_alive()]
        try:
            for pid in others:
                os.kill(pid, signal.SIGSTOP)
            time.sleep(_SETTLING_SECONDS)
            yield
        finally:
            for pid in others:
                os.kill(pid, signal.SIGCONT)
