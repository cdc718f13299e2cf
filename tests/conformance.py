"""Runs ONNX's node cases as generated code: `python tests/conformance.py --help`.

It exits with 1 if a case is wrong or crashes, and with 2 if the deadline left some unreached.
"""

import argparse
import gc
import importlib
import json
import multiprocessing
import os
import random
import re
import sys
import time
from collections import Counter, deque
from multiprocessing.connection import wait
from pathlib import Path

STARTED = time.monotonic()
sys.path.insert(0, str(Path(__file__).parents[1] / "src"))
os.environ.setdefault("OMP_NUM_THREADS", "1")

from node_cases import (  # noqa: E402
    CRASHED,
    LISTED,
    PASSED,
    REFUSED,
    WRONG,
    all_cases,
    compiled,
    judge,
)

from fusewright.target.cpu.chips import usable_cores  # noqa: E402
from fusewright.target.workers import POOL  # noqa: E402

UNREACHED = "unreached"


class Worker:
    """A forked process that judges cases by their number. The parent never opens a device."""

    def __init__(self, cases, compile, cores):
        context = multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(
            target=self._serve, args=(theirs, cases, compile, cores), daemon=True
        )
        self.process.start()
        theirs.close()
        self.number, self.since = None, 0.0

    def _serve(self, pipe, cases, compile, cores):
        self.pipe.close()
        POOL._size = cores  # or every worker would start an LLVM process for every core
        try:
            while True:
                pipe.send(judge(cases[pipe.recv()], compile))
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


def run_all(cases, compile, jobs, deadline=float("inf"), patience=float("inf")):
    """Gives (verdict, reason, seconds) for each case. `deadline` is on the monotonic clock."""
    results = [(UNREACHED, "", 0.0)] * len(cases)
    waiting, busy = deque(range(len(cases))), {}
    cores = max(usable_cores() // jobs, 1)
    try:
        while (waiting or busy) and time.monotonic() < deadline:
            while waiting and len(busy) < jobs:
                worker = Worker(cases, compile, cores)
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


def report(results, verbose):
    for verdict in (REFUSED, LISTED, UNREACHED, WRONG, CRASHED):
        found = {name: why for name, (each, why, _) in results.items() if each == verdict}
        if verbose or verdict in (WRONG, CRASHED):
            for name, why in found.items():
                print(f"{verdict} {name}: {why[:400]}")
        elif found and verdict == UNREACHED:
            print(f"{verdict}: {', '.join(list(found)[:20])}{', ...' * (len(found) > 20)}")
    counts = Counter(verdict for verdict, _, _ in results.values())
    kinds = (PASSED, REFUSED, LISTED, WRONG, CRASHED, UNREACHED)
    tally = ", ".join(f"{counts[each]} {each}" for each in kinds)
    print(f"{len(results)} cases in {time.monotonic() - STARTED:.0f} s: {tally}")
    return 1 if counts[WRONG] or counts[CRASHED] else 2 if counts[UNREACHED] else 0


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("--target", default="cpu", help="cpu, cuda, hip, or a chip with --simulate")
    option("--simulate", action="store_true")
    option("--jobs", type=int, default=usable_cores(), help="processes; one a core by default")
    option("--only", default="", metavar="REGEX", help="the cases whose names contain it")
    option("--sample", type=int, metavar="N", help="this many cases, chosen by --seed")
    option("--seed", type=int, default=0)
    option("--deadline", type=float, default=float("inf"), help="seconds for the whole command")
    option("--patience", type=float, default=300, help="seconds for one case")
    option("--json", type=Path, metavar="FILE", help="write every verdict here")
    option("--verbose", action="store_true", help="print every case that does not pass")
    given = parser.parse_args(arguments)
    cases = [case for case in all_cases() if re.search(given.only, case.name)]
    random.Random(given.seed).shuffle(cases)  # so a run that is cut short is a fair sample
    cases = cases[: given.sample]
    if not cases or given.jobs < 1:
        parser.error("it needs at least one case and one job")
    importlib.import_module("fusewright.program")  # once, and not in every process
    gc.freeze()
    compile = compiled(target=given.target, simulate=given.simulate)
    found = run_all(cases, compile, given.jobs, STARTED + given.deadline, given.patience)
    results = dict(sorted(zip((case.name for case in cases), found, strict=True)))
    if given.json:
        fields = ("verdict", "reason", "seconds")
        entries = {name: dict(zip(fields, each, strict=True)) for name, each in results.items()}
        given.json.write_text(json.dumps(entries, indent=1) + "\n")
    return report(results, given.verbose)


if __name__ == "__main__":
    sys.exit(main())
