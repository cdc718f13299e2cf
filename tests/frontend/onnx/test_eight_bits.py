"""Products of 8-bit integers, and 8-bit floats."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

from fusewright import passes
from fusewright.core.scalar import Op
from fusewright.errors import ModelError
from fusewright.graph.nodes import Map, Reduce, in_order
from fusewright.target.chips import named_chip
from tests.support import oracle
from tests.support.onnx_runner import import_graph, one_node, run

RNG = np.random.default_rng(0)
E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


def codes(dtype, *shape):
    return np.asarray(RNG.integers(0, 256, shape), np.uint8).view(dtype)


def nodes_of(case):
    return in_order(import_graph(*case).outputs.values())


@pytest.mark.parametrize("kinds", [("u1", "u1"), ("u1", "i1"), ("i1", "i1")])
def test_integer_matmul(kinds):
    """ONNX Runtime is no oracle here: without VNNI, its sums of mixed signs saturate."""
    left, right = kinds
    inputs = codes(left, 2, 5, 9), codes(right, 9, 7), codes(left), codes(right, 7)
    a, b, a_zero, b_zero = (each.astype("i4") for each in inputs)
    got = run(*one_node("MatMulInteger", *inputs, fed=3))["y0"]
    np.testing.assert_array_equal(got, (a - a_zero) @ (b - b_zero), strict=True)


@pytest.mark.parametrize(
    ("a", "b", "a_zero", "b_zero"),
    [
        ((4, 4), (4, 4), (4,), (4,)),
        ((2, 5, 9), (2, 9, 7), (2, 5, 1), (2, 1, 7)),
        ((9,), (2, 9, 7), (), (2, 1, 7)),
        ((2, 5, 9), (9,), (2, 5, 1), (1,)),
        ((5, 1), (1, 7), (5,), ()),
    ],
)
def test_zero_points_by_row_and_by_column(a, b, a_zero, b_zero):
    a, a_zero, b, b_zero = (
        codes("u1", *a),
        codes("u1", *a_zero),
        codes("i1", *b),
        codes("i1", *b_zero),
    )
    by_row = a_zero[:, None] if a_zero.ndim == 1 else a_zero
    want = (a.astype("i4") - by_row) @ (b.astype("i4") - b_zero)
    got = run(*one_node("MatMulInteger", a, b, a_zero, b_zero))["y0"]
    np.testing.assert_array_equal(got, want, strict=True)


def test_a_zero_point_along_the_summed_axis_is_refused():
    with pytest.raises(ModelError, match="does not fit"):
        run(*one_node("MatMulInteger", codes("u1", 5, 9), codes("u1", 9, 7), codes("u1", 1, 9)))


def test_zero_points_cost_one_sum_for_each_row_and_column():
    inputs = codes("u1", 5, 9), codes("i1", 9, 7), np.uint8(3), np.int8(-2)
    graph = import_graph(*one_node("MatMulInteger", *inputs, fed=2))
    ready = passes.prepared(graph, named_chip("sm_90"))
    sums = [n for n in in_order(ready.roots) if isinstance(n, Reduce)]
    assert sorted(node.shape for node in sums) == [(1, 7), (5, 1), (5, 7)]


@pytest.mark.parametrize(
    "case",
    [
        one_node("MatMulInteger", codes("u1", 5, 9), codes("i1", 9, 7), np.uint8(0), np.int8(0)),
        one_node("DequantizeLinear", codes("i1", 3, 300), np.ones(300, "f4"), np.zeros(300, "i1")),
        one_node("DequantizeLinear", codes(E4M3, 3), np.float16(2), np.zeros((), E4M3)),
        one_node("QuantizeLinear", np.ones(3, "f4"), np.float32(2), np.zeros((), E5M2)),
    ],
)
def test_a_zero_point_of_zero_leaves_no_arithmetic(case):
    assert {n.op for n in nodes_of(case) if isinstance(n, Map)}.isdisjoint({Op.ADD, Op.SUB})


@pytest.mark.parametrize(
    ("to", "saturate", "want"),
    [
        (TensorProto.FLOAT8E4M3FN, 1, [0.3125, 448, -448, np.nan]),
        (TensorProto.FLOAT8E4M3FN, 0, [0.3125, np.nan, np.nan, np.nan]),
        (TensorProto.FLOAT8E5M2, 1, [0.3125, 57344, -57344, np.nan]),
        (TensorProto.FLOAT8E5M2, 0, [0.3125, np.inf, -np.inf, np.nan]),
    ],
)
def test_saturation(to, saturate, want):
    x = np.array([0.3, 1e6, -np.inf, np.nan], "f4")
    cast = one_node("Cast", x, to=to, saturate=saturate)
    quantized = one_node("QuantizeLinear", x * 2, np.float32(2), output_dtype=to, saturate=saturate)
    for case in (cast, quantized):
        np.testing.assert_array_equal(run(*case)["y0"].astype("f4"), np.array(want, "f4"))


@pytest.mark.parametrize("fed", [0, 1])
@pytest.mark.parametrize("kind", [E4M3, E5M2])
def test_every_float8_dequantizes(kind, fed):
    every = np.arange(256, dtype=np.uint8).view(kind)
    got = run(*one_node("DequantizeLinear", every, np.float32(0.5), fed=fed))["y0"]
    np.testing.assert_array_equal(got, every.astype("f4") / 2)


@pytest.mark.parametrize("values", [[-1.3, 0.2, 2.9], [0.5, 0.7, 3.1], [-4.0, -0.3, -1.1]])
def test_dynamic_quantization(values):
    case = one_node("DynamicQuantizeLinear", np.array(values, "f4"), outputs=3)
    assert oracle.mismatch(run(*case), oracle.expected(*case)) is None
