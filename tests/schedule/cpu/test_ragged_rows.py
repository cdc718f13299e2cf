"""Rows whose length is a run-time extent end in a ragged vector, which reads and stores no more."""

import numpy as np
import pytest

import fusewright as fw
from fusewright.session.program import executable_of
from tests.models.building import model_of
from tests.support import oracle
from tests.support.onnx_runner import run

RANDOM = np.random.default_rng(0)


def varied(body, shapes, simulate, **weights):
    """The program, once its second plan has been right at each later shape."""
    model = model_of("(float[n, 3, h, w] x) => (float[?, ?, ?, ?] y)", body, **weights)
    program = fw.compile(model, "cpu", simulate=simulate)
    for shape in shapes:
        feeds = {"x": RANDOM.standard_normal(shape, np.float32)}
        assert oracle.mismatch(program.run(feeds), run(model, feeds)) is None, shape
    assert executable_of(program).latest.coverage.free
    return program


@pytest.mark.each_once
@pytest.mark.parametrize("simulate", [False, True])
@pytest.mark.parametrize("pads", ["[0, 0, 0, 0]", "[1, 1, 1, 1]", "[0, 2, 0, 0]"])
@pytest.mark.parametrize("stride", [1, 2, 3, 4])
def test_a_strided_window(stride, pads, simulate):
    body = f"y = Conv <group = 3, pads = {pads}, strides = [1, {stride}]> (x, k)"
    shapes = [(1, 3, 3, 70), *((2, 3, 4, w) for w in (71, 64, 65, 66, 33, 17, 16, 3))]
    varied(body, shapes, simulate, k=RANDOM.standard_normal((3, 1, 3, 3), np.float32))


def test_a_running_sum_gathers_nothing_at_the_end_of_a_row():
    shapes = [(2, 3, 4, 100), (3, 3, 5, 110), (2, 3, 5, 123), (2, 3, 5, 113)]
    program = varied("y = CumSum (x, axis)", shapes, False, axis=np.array(3))
    code = executable_of(program).latest.compiled.code
    (last,) = (each for each in code.values() if each.name.startswith("sliding"))
    assert "gather" not in last.llvm_ir


@pytest.mark.parametrize("simulate", [False, True])
@pytest.mark.parametrize("perm", [[3, 1, 2, 0], [3, 2, 1, 0], [1, 2, 3, 0]], ids=str)
def test_a_transpose_that_ends_in_a_short_axis(perm, simulate):
    body = f"t = Transpose <perm = {perm}> (x)  u = Relu (t)  y = Add (t, u)"
    shapes = [(3, 3, 9, 20), (2, 3, 10, 21), (5, 3, 30, 33), (17, 3, 2, 16)]
    varied(body, shapes, simulate)
