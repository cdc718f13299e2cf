"""Floats to 8-bit codes on the CPU: the same codes as the operations give, in few instructions."""

import re

import numpy as np
import pytest

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.graph import builder as b
from fusewright.graph.reference import evaluate
from fusewright.target.compile import generate
from tests.support.cpu_chips import AVX2, AVX512, TARGETS, results
from tests.support.graph_runner import Sketch, only_launch


def rounded(x):
    return b.apply(Op.ROUND, x)


FORMS = (
    lambda x: x,
    rounded,
    lambda x: b.clip(x, 3, 100),
    lambda x: b.clip(rounded(x) + 7, 0, 255),
    lambda x: b.clip(rounded(x) + -128, -128, 127),
    lambda x: b.clip(rounded(x) + 31, 31, 120),
    lambda x: b.clip(rounded(x) + b.full([1], -32768, DType.I16).cast(DType.F32), 0, 255),
    lambda x: b.clip(rounded(x) + 0.5, 1.5, 99.5),
    lambda x: b.maximum(b.minimum(rounded(x), 10), 20),
    lambda x: b.minimum(b.maximum(x + 3, 300), 400),
)


@pytest.mark.parametrize("dtype", [DType.U8, DType.I8], ids=str)
def test_ties_extremes_and_nan(dtype):
    s, far = Sketch(), [np.nan, np.inf, 3e38, 2.0**31, 32900, 40000, 1e-30, 0.49999997]
    x = s.fed(np.array([*np.arange(-300, 300, 0.5), *far, *np.negative(far)], np.float32))
    graph = s.graph(*(form(x).cast(dtype) for form in FORMS))
    made, wanted = results(graph, s.feeds, TARGETS["host"]), evaluate(graph, s.feeds)
    for name, codes in wanted.items():
        assert np.array_equal(made[name], codes), name


@pytest.mark.parametrize("chip", [AVX2, AVX512], ids=lambda chip: chip.name)
def test_one_conversion_rounds_and_nothing_is_blended(chip):
    s = Sketch()
    graph = s.graph(b.clip(rounded(s.unfed(4096) * 0.3) + 7, 0, 255).cast(DType.U8))
    assembly = generate([only_launch(graph, chip).kernel], chip)[0].assembly
    assert "vcvtps2dq" in assembly
    assert not re.search("vround|vrndscale|blend|vcmp", assembly)
