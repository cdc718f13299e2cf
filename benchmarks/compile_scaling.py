"""How the time and memory of compiling grow with the number of nodes. Needs no GPU.

Each figure comes from a process of its own with an empty cache. Time is CPU time, that of the
code-generating workers included. Where the target is present, the first runs count too.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time

import checkout  # noqa: F401

from fusewright.session.program import compile
from fusewright.target.workers import POOL
from tests.models.large_graphs import GRAPHS, feeds_for


def used():
    """CPU seconds, and the most megabytes that this process has held."""
    workers = resource.getrusage(resource.RUSAGE_CHILDREN)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return time.process_time() + workers.ru_utime + workers.ru_stime, peak


def measure(name, nodes, target):
    model = GRAPHS[name](nodes)
    feeds, before = feeds_for(model), used()
    if target in ("cpu", "cuda", "hip"):
        program = compile(model, target)
        for each in feeds:
            program.run(each)
    else:
        program = compile(model, target, shapes={"x": feeds[0]["x"].shape})
    POOL.close()  # a worker's time is counted once it has ended
    return [after - start for after, start in zip(used(), before, strict=True)]


def measure_apart(name, nodes, target):
    command = [sys.executable, __file__, name, "--target", target, "--alone", str(nodes)]
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "FUSEWRIGHT_CACHE": cache}
        return json.loads(subprocess.check_output(command, env=environment))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", nargs="*", default=list(GRAPHS), help=", ".join(GRAPHS))
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--nodes", type=int, nargs=2, default=(2_000, 20_000))
    parser.add_argument("--alone", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.alone:
        print(json.dumps(measure(options.graphs[0], options.alone, options.target)))
        return
    print(f"{options.nodes[0]:,} and {options.nodes[1]:,} nodes, for {options.target}")
    for name in options.graphs:
        few, many = (measure_apart(name, nodes, options.target) for nodes in options.nodes)
        seconds = f"{few[0]:6.1f} s {many[0]:6.1f} s {many[0] / few[0]:5.1f}x"
        memory = f"{few[1]:6.0f} MB {many[1]:6.0f} MB {many[1] / max(few[1], 1):5.1f}x"
        print(f"{name:18}{seconds}  {memory}", flush=True)


if __name__ == "__main__":
    main()
