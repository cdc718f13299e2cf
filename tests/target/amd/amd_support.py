"""Traces small kernels for AMD chips, and reads their instructions."""

import re

import numpy as np
import pytest

from fusewright.language.tracer import tracing
from fusewright.simulator import simulate
from fusewright.target.amd.chips import ARCHITECTURES
from fusewright.target.chips import named_chip
from fusewright.target.compile import generate
from tests.support.amd_code import instructions
from tests.support.sweeps import sweep

# The others have the instructions of one of these.
DISTINCT = ["gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1201", "gfx1250"]
every_chip = pytest.mark.parametrize("name", sweep(ARCHITECTURES, quick=DISTINCT))


def traced(name, body, *, waves=1, blocks=1, **options):
    chip = named_chip(name)
    with tracing("test", chip, blocks=blocks, threads=waves * chip.lanes, **options) as trace:
        body()
    return trace.kernel


def compiled(name, kernel):
    return generate([kernel], named_chip(name))[0]


def listing(name, body, **options):
    """One instruction on each line."""
    return listing_of(name, traced(name, body, **options))


def listing_of(name, kernel):
    return "\n".join(instructions(compiled(name, kernel).assembly))


def count(pattern, text):
    return len(re.findall(pattern, text, re.M))


def simulated(kernel, *arrays):
    """Parameters beyond `arrays` start as zeros. Gives the last one."""
    zeros = [np.zeros(p.size, p.dtype.numpy) for p in kernel.parameters[len(arrays) :]]
    simulate(kernel, [*(array.ravel() for array in arrays), *zeros])
    return zeros[-1]


def per_chip(name, cdna, gfx11, gfx12, gfx1250=None, **others):
    """Unless they are named, gfx90a is as later CDNA chips are, and gfx1030 as gfx11."""
    usual = {"gfx10": gfx11, "gfx11": gfx11, "gfx12": gfx12}.get(name[:5], cdna)
    return ({"gfx1250": gfx1250 or gfx12} | others).get(name, usual)
