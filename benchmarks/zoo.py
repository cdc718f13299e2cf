"""A spread of ordinary models and operations, beside PyTorch.

Models race the faster of eager PyTorch and Inductor's reduce-overhead mode by the wall clock, under
torch.compile and as ONNX exports. Operations race PyTorch's own call under a CUDA graph. Every
result is checked against eager PyTorch's. All cores compile, and pause while anything is timed.

`unseen` is other models and operations, which are there to show what tuning on the first two hides.
The image models need timm.
"""

import argparse
import json
import os
import statistics
import sys
import time
from collections import defaultdict
from dataclasses import asdict
from functools import partial
from pathlib import Path

import zoo_cases as cases
from report import Report
from zoo_jobs import Job
from zoo_kernels import slowest
from zoo_pool import Pool

PEERS, OURS = ("eager", "Inductor"), ("torch.compile", "ONNX")
SETS = {
    "models": cases.MODELS,
    "operations": cases.OPERATIONS,
    "unseen models": cases.UNSEEN_MODELS,
    "unseen operations": cases.UNSEEN_OPERATIONS,
    "rehearsal models": cases.REHEARSED_MODELS,
    "rehearsal operations": cases.REHEARSED_OPERATIONS,
}
# Inductor takes longest over these, so they must not start last.
_SLOW = "densenet", "swin", "efficientnet", "mobilenet", "regnet", "segformer", "resnet", "convnext"


def make_job(has_kernels, name, ways):
    is_rehearsal = name in cases.REHEARSED_MODELS | cases.REHEARSED_OPERATIONS
    return Job(name, ways, "cpu" if is_rehearsal else "cuda", has_kernels)


def jobs_for(sets, skipped):
    """Each is a name and some ways to run it, the slowest to compile first."""
    models, operations = (
        [name for title, names in sets.items() if title.endswith(kind) for name in names]
        for kind in ("models", "operations")
    )
    models.sort(key=lambda name: not name.startswith(_SLOW))
    jobs = [(name, ways) for ways in (PEERS, OURS[1:], OURS[:1]) for name in models]
    jobs += ((name, (PEERS[0], OURS[0])) for name in operations)
    jobs = [(name, [way for way in ways if way not in skipped]) for name, ways in jobs]
    return [(name, ways) for name, ways in jobs if ways]


def summary(title, seconds):
    """The lines of a table, from the time of each way for each case."""
    ways = [way for way in (*PEERS, *OURS) if any(way in each for each in seconds.values())]
    ratios = {way: {} for way in OURS}
    yield f"\n{title + ', us':28}" + "".join(f"{w:>15}" + " " * 7 * (w in OURS) for w in ways)
    for name, times in seconds.items():
        peer, line = min((times[way] for way in PEERS if way in times), default=None), f"{name:28}"
        for way in ways:
            line += f"{times[way] * 1e6:15,.1f}" if way in times else f"{'-':>15}"
            if way in OURS and way in times and peer:
                ratios[way][name] = times[way] / peer
                line += f"{ratios[way][name]:6.2f}x"
            elif way in OURS:
                line += " " * 7
        yield line.rstrip()
    for way, found in ratios.items():
        if found:
            mean, worst = statistics.geometric_mean(found.values()), max(found, key=found.get)
            yield (
                f"{way}: {mean:.2f} times the peer's time by the geometric mean of {len(found)} "
                f"of {len(seconds)}; at worst {found[worst]:.2f}, on {worst}"
            )


def parse():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    what = "models, operations, unseen, rehearsal (small, on the CPU), or the name of a case"
    parser.add_argument("names", nargs="*", default=["models", "operations"], help=what)
    parser.add_argument("--no-peers", action="store_true", help="time only Fusewright")
    parser.add_argument("--no-onnx", action="store_true", help="export nothing")
    parser.add_argument("--kernels", action="store_true", help="time and estimate each kernel too")
    parser.add_argument("--json", type=Path, help="keep the figures in this file, as they come")
    parser.add_argument("--seconds", type=float, default=1800, help="then give up on the rest")
    parser.add_argument("--workers", type=int, default=min(len(os.sched_getaffinity(0)), 16))
    options = parser.parse_args()
    known = {word for title, names in SETS.items() for word in (title.split()[0], *names)}
    if unknown := set(options.names) - known:
        parser.error(f"there is no suite or case {min(unknown)!r}")
    if options.kernels and "rehearsal" in options.names:
        parser.error("--kernels needs a GPU")
    return options


def main():
    options, report, start = parse(), Report(), time.monotonic()
    os.environ |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
    sets = {
        title: [name for name in names if {name, title.split()[0]} & set(options.names)]
        for title, names in SETS.items()
    }
    skipped = PEERS * options.no_peers + OURS[1:] * options.no_onnx
    pool = Pool(partial(make_job, options.kernels), jobs_for(sets, skipped), options.workers)
    figures = defaultdict(dict)
    for worker in pool.ready(start + options.seconds):
        name, ways = worker.job
        report.begin(f"{name}, after {time.monotonic() - start:.0f} s")
        with report.attempt(" and ".join(ways)):
            worker.answer()
            with pool.alone(worker):
                for way in ways:
                    figure = worker.ask("figure", way)
                    (report.ours if way in OURS else report.peer)(figure)
                    figures[name][way] = asdict(figure)
                if options.kernels and ways[-1] in OURS:
                    kernels = figures[name][ways[-1]]["kernels"] = worker.ask("kernels", ways[-1])
                    print(*slowest(kernels), sep="\n", flush=True)
        if options.json:
            options.json.write_text(json.dumps(figures, indent=1))
    report.failures += (f"{name}: {' and '.join(ways)}, late" for name, ways in pool.unfinished)
    for title, names in sets.items():
        seconds = {n: {way: f["seconds"] for way, f in figures[n].items()} for n in names}
        if names:
            print(*summary(title, seconds), sep="\n", flush=True)
    return report.close()


if __name__ == "__main__":
    sys.exit(main())
