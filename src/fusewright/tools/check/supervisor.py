"""Compiles cases in several processes, and runs them on the device in one, a case at a time.

So a fault of the GPU is that of the case which was running, and no other's.
"""

from __future__ import annotations

import pickle
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import NamedTuple

from fusewright.core.system.collector import collecting_seldom
from fusewright.runtime.targets import Target
from fusewright.tools.check.case import CaseFailure, Catalog, Facts
from fusewright.tools.check.worker import PATIENCE, CheckWorker

Note = Callable[[str, Facts], None]  # takes news of a case, with its "status"

_WAITING_FOR_EACH = 2  # compiled cases for each builder, which take memory


class _Step(NamedTuple):
    facts: Facts
    trial: bytes = b""  # pickled, if the case is to be run next


def _failure(error: CaseFailure) -> _Step:
    return _Step({"status": "failed", "problem": str(error), **error.facts})


@collecting_seldom()
def _prepare(catalog: Catalog, target: Target, name: str) -> _Step:
    try:
        trial = catalog(target)[name].prepare()
    except CaseFailure as error:
        return _failure(error)
    return _Step({"status": "compiled", **trial.facts()}, pickle.dumps(trial))


def _run(trial: bytes, target: Target) -> _Step:
    try:
        return _Step({"status": "passed", **pickle.loads(trial).run(target)})
    except CaseFailure as error:
        return _failure(error)


@dataclass(frozen=True)
class Supervisor:
    catalog: Catalog
    target: Target
    runner: CheckWorker  # the only one that opens the device
    jobs: int
    timeout: float

    def run(self, names: Sequence[str], note: Note) -> None:
        """Those that are timed come last, when nothing else is at work."""
        cases, alone = self.catalog(self.target), [self.runner]
        with ExitStack() as stack:
            builders = [stack.enter_context(CheckWorker()) for _ in range(self.jobs)]
            untimed = [name for name in names if not cases[name].is_timed]
            self._work(untimed, builders, builders if self.target.simulate else alone, note)
        self._work([name for name in names if cases[name].is_timed], alone, alone, note)

    def _work(
        self,
        names: Sequence[str],
        builders: Sequence[CheckWorker],
        runners: Sequence[CheckWorker],
        note: Note,
    ) -> None:
        waiting, ready = deque(names), deque[tuple[str, bytes]]()
        busy: dict[CheckWorker, str] = {}
        while waiting or ready or busy:
            for worker in runners:
                if ready and worker not in busy:
                    busy[worker], trial = ready.popleft()
                    note(busy[worker], {"status": "running"})  # in case the machine freezes
                    worker.begin(self.timeout, _run, trial, self.target)
            for worker in builders:
                has_room = len(ready) < _WAITING_FOR_EACH * len(builders)
                if waiting and has_room and worker not in busy:
                    busy[worker] = waiting.popleft()
                    worker.begin(PATIENCE, _prepare, self.catalog, self.target, busy[worker])
            soonest = min(worker.deadline for worker in busy) - time.monotonic()
            wait([worker.connection for worker in busy], max(soonest, 0))
            for worker, name in list(busy.items()):
                if not (reply := worker.reply()):
                    continue
                del busy[worker]
                if reply.value is None:
                    note(name, {"status": reply.status, "problem": reply.problem, "log": reply.log})
                    worker.stop()  # a GPU's context stays broken after a fault
                    continue
                note(name, reply.value.facts)
                if reply.value.trial:
                    ready.append((name, reply.value.trial))
