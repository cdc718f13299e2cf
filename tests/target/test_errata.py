"""Code that some driver has translated wrongly."""

import numpy as np
import pytest

import fusewright as fw
from fusewright.core.dtypes import DType
from fusewright.graph import builder as b
from fusewright.target.compile import generate
from tests.models import qdq
from tests.support import oracle, ptxas
from tests.support.graph_runner import SM_90, Sketch, only_launch


def small_integers(s):
    x, y = (s.fed(s.rng.integers(-999, 999, 4096, np.int16)) for _ in range(2))
    return b.maximum(b.minimum(x + y + 5, y), 0) + b.maximum(x.cast(DType.U16), 9).cast(DType.I16)


def test_no_instruction_takes_a_pair_of_integers():
    s = Sketch()
    (code,) = generate([only_launch(s.graph(small_integers(s))).kernel], SM_90)
    assert "add.s16 " in code.assembly and "s16x2" not in code.assembly
    assert "u16x2" not in code.assembly
    ptxas.assemble(code.assembly, "sm_90")


@pytest.mark.gpu
def test_integers_that_were_pairs():
    s = Sketch()
    s.check({"target": "cuda"}, small_integers(s))


@pytest.mark.gpu
def test_an_image_whose_indices_fit_16_bits():
    window = {"filters": 192, "strides": [2, 2], "pads": [1] * 4}
    model, feeds = qdq.convolution(qdq.QdqBuilder(), (1, 3, 139, 139), **window)
    assert (
        oracle.mismatch(fw.compile(model, "cuda").run(feeds), oracle.expected(model, feeds)) is None
    )
