"""Runs tasks in forked processes, so that one that crashes or hangs spoils no other."""

import multiprocessing
import time
from collections import deque
from multiprocessing.connection import wait

from fusewright.target.cpu.chips import usable_cores
from fusewright.target.workers import POOL

CRASHED, UNREACHED = "crashed", "unreached"


class Worker:
    """A forked process that runs tasks by their number. The parent never opens a device."""

    def __init__(self, tasks, cores):
        context = multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=self._serve, args=(theirs, tasks, cores), daemon=True)
        self.process.start()
        theirs.close()
        self.number, self.since = None, 0.0

    def _serve(self, pipe, tasks, cores):
        self.pipe.close()
        POOL._size = cores  # or every worker would start an LLVM process for every core
        try:
            while True:
                pipe.send(tasks[pipe.recv()]())
        except EOFError:
            pass

    def start(self, number):
        self.number, self.since = number, time.monotonic()
        self.pipe.send(number)

    def verdict(self):
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            self.process.join()
            return CRASHED, f"its process ended with status {self.process.exitcode}"

    def stop(self):
        self.process.kill()
        self.pipe.close()


def run_all(tasks, jobs, deadline=float("inf"), patience=float("inf")):
    """Gives (verdict, reason, seconds) for each task, which itself gives the first two.

    `deadline` is on the monotonic clock.
    """
    results = [(UNREACHED, "", 0.0)] * len(tasks)
    waiting, busy = deque(range(len(tasks))), {}
    cores = max(usable_cores() // jobs, 1)
    try:
        while (waiting or busy) and time.monotonic() < deadline:
            while waiting and len(busy) < jobs:
                worker = Worker(tasks, cores)
                busy[worker.pipe] = worker
                worker.start(waiting.popleft())
            ready = wait(list(busy), timeout=0.2)
            for pipe, worker in list(busy.items()):
                seconds = time.monotonic() - worker.since
                if pipe not in ready and seconds < patience:
                    continue
                late = CRASHED, f"it took over {patience:g} seconds"
                verdict, why = worker.verdict() if pipe in ready else late
                results[worker.number] = verdict, why, round(seconds, 3)
                if waiting and verdict != CRASHED:  # a GPU's fault spoils its whole process
                    worker.start(waiting.popleft())
                else:
                    busy.pop(pipe).stop()
    finally:
        for worker in busy.values():
            worker.stop()
    return results
