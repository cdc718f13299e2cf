"""Processors to run the CPU's schedules for: this one, narrower ones, and a cramped one."""

from dataclasses import replace

import numpy as np

from fusewright.graph.reference import evaluate
from fusewright.runtime.targets import Target
from fusewright.session.executable import Executable
from fusewright.session.program import Program
from fusewright.target.chips import host_cpu
from fusewright.target.cpu.chips import cpu_chip
from fusewright.tools.tolerance import mismatch
from tests.support.graph_runner import configs

_X86 = "x86_64-unknown-linux-gnu"
AVX512 = cpu_chip(_X86, "skylake-avx512", "+sse4.1,+avx2,+fma,+f16c,+avx512f,+avx512bw", 2)
AVX2 = cpu_chip(_X86, "x86-64-v3", "+sse4.1,+avx2,+fma,+f16c", 2)
NEON = cpu_chip("aarch64-unknown-linux-gnu", "generic", "+neon", 2)

_CRAMPED = 48 << 10  # a cache in which small tensors need the chunks and blocks that large ones do
TARGETS = {
    "host": Target(host_cpu()),
    "cramped": Target(replace(host_cpu(), cache_bytes=_CRAMPED)),
    # Blocks are simulated side by side, so many small ones are quickest.
    "simulated": Target(replace(AVX2, cache_bytes=_CRAMPED, processors=32), simulate=True),
}


def results(graph, feeds, target):
    return Program(Executable.from_graph(graph, target)).run(feeds)


def check(sketch, output, target, schedule):
    """Holds a result against the reference, and gives the config of the kernel under test."""
    graph = sketch.graph(output)
    with np.errstate(all="ignore"):
        problem = mismatch(results(graph, sketch.feeds, target), evaluate(graph, sketch.feeds))
    assert problem is None, problem
    chosen = [each for each in configs(graph, target.chip) if isinstance(each, schedule)]
    assert chosen, f"no kernel is a {schedule.__name__}"
    return chosen[0]
