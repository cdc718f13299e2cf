"""Runs ONNX's node cases as generated code: `python tests/conformance.py --help`.

It exits with 1 if a case is wrong or crashes, and with 2 if the deadline left some unreached.
"""

import argparse
import gc
import importlib
import json
import os
import random
import re
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path

STARTED = time.monotonic()
sys.path[:1] = [str(Path(__file__).parents[1] / each) for each in ("src", ".")]
os.environ.setdefault("OMP_NUM_THREADS", "1")

from fusewright.target.cpu.chips import usable_cores  # noqa: E402
from tests.support.forked import CRASHED, UNREACHED, run_all  # noqa: E402
from tests.support.node_cases import LISTED, PASSED, REFUSED, WRONG, all_cases, compiled, judge  # noqa: E402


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
    importlib.import_module("fusewright.session.program")  # once, and not in every process
    gc.freeze()
    compile = compiled(target=given.target, simulate=given.simulate)
    tasks = [partial(judge, case, compile) for case in cases]
    found = run_all(tasks, given.jobs, STARTED + given.deadline, given.patience)
    results = dict(sorted(zip((case.name for case in cases), found, strict=True)))
    if given.json:
        fields = ("verdict", "reason", "seconds")
        entries = {name: dict(zip(fields, each, strict=True)) for name, each in results.items()}
        given.json.write_text(json.dumps(entries, indent=1) + "\n")
    return report(results, given.verbose)


if __name__ == "__main__":
    sys.exit(main())
