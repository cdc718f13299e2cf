"""Convolutions and pools against ONNX Runtime."""

import itertools
import tracemalloc

import numpy as np
import pytest

from fusewright import passes
from fusewright.core.dtypes import DType
from fusewright.core.index import flatten
from fusewright.core.scalar import Op
from fusewright.errors import ModelError, UnsupportedError
from fusewright.graph.nodes import Constant, Map, Read, Reduce, in_order
from fusewright.graph.reference import evaluate
from tests.support import oracle
from tests.support.graph_runner import SM_90
from tests.support.onnx_runner import import_graph, one_node, run

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def codes(dtype, *shape):
    return np.asarray(RNG.integers(0, 256, shape), np.uint8).view(dtype)


def assert_matches(model, feeds):
    assert oracle.mismatch(run(model, feeds), oracle.expected(model, feeds)) is None


def reductions(model, feeds):
    return [
        n for n in in_order(import_graph(model, feeds).outputs.values()) if isinstance(n, Reduce)
    ]


CONVOLUTIONS = {
    "1d": ((2, 3, 11), (4, 3, 3), {"pads": [2, 0], "strides": [2]}),
    "pointwise": ((1, 5, 4, 6), (7, 5, 1, 1), {"strides": [2, 3]}),
    "dilated": ((2, 3, 9, 8), (4, 3, 3, 2), {"dilations": [2, 3], "pads": [1, 2, 0, 3]}),
    "grouped": ((2, 6, 5, 5), (9, 2, 3, 3), {"group": 3, "pads": [1] * 4, "kernel_shape": [3, 3]}),
    "depthwise": ((1, 4, 7, 6), (8, 1, 3, 3), {"group": 4, "strides": [2, 2], "pads": [1] * 4}),
    "3d": ((1, 2, 5, 4, 6), (3, 2, 2, 3, 2), {"strides": [2, 1, 3], "pads": [1, 0, 1, 0, 2, 1]}),
    "same_upper": ((1, 2, 7, 8), (3, 2, 4, 3), {"auto_pad": "SAME_UPPER", "strides": [1, 2]}),
    "same_lower": ((1, 2, 7, 8), (3, 2, 4, 3), {"auto_pad": "SAME_LOWER", "strides": [1, 2]}),
    "valid": ((1, 2, 7, 8), (3, 2, 4, 3), {"auto_pad": "VALID", "strides": [2, 2]}),
    "more_padding_than_image": ((1, 2, 1, 2), (3, 2, 3, 3), {"pads": [4, 3, 2, 4]}),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(name):
    x, w, attributes = CONVOLUTIONS[name]
    assert_matches(*one_node("Conv", normal(*x), normal(*w), normal(w[0]), **attributes))


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_integer_convolution(name):
    x, w, attributes = CONVOLUTIONS[name]
    inputs = codes("u1", *x), codes("u1", *w), np.uint8(131), np.uint8(77)
    assert_matches(*one_node("ConvInteger", *inputs, fed=3, **attributes))


def test_integer_convolution_with_a_zero_point_for_each_filter():
    x, w, zeros = codes("i1", 2, 4, 5, 5), codes("i1", 6, 2, 3, 3), codes("i1", 6)
    options = {"group": 2, "pads": [1] * 4}
    got = run(*one_node("ConvInteger", x, w, np.int8(-3), zeros, **options))["y0"]
    centred = x.astype("f4") + 3, w.astype("f4") - zeros.reshape(6, 1, 1, 1)
    np.testing.assert_array_equal(
        got, oracle.expected(*one_node("Conv", *centred, **options))["y0"]
    )


def test_a_convolution_is_one_sum_that_reads_the_weights_in_order():
    (total,) = reductions(*one_node("Conv", normal(1, 4, 6, 6), normal(8, 4, 3, 3), pads=[1] * 4))
    assert (total.op, total.source.op) == (Op.ADD, Op.MUL)
    patches, filters = total.source.arguments
    assert isinstance(patches, Read)
    assert patches.source.shape == (1, 4, 8, 8)
    assert isinstance(filters.source, Constant)
    offset = flatten(filters.coordinates, filters.source.shape)
    assert offset == filters.axes[1].index * 36 + filters.axes[-1].index


def test_zero_points_leave_a_product_of_raw_bytes_and_small_sums():
    inputs = codes("u1", 1, 4, 6, 6), codes("i1", 8, 4, 3, 3), np.uint8(9), np.int8(5)
    graph = passes.prepared(import_graph(*one_node("ConvInteger", *inputs, fed=2)), SM_90)
    sums = (node for node in in_order(graph.roots) if isinstance(node, Reduce))
    *small, main = sorted(sums, key=lambda n: n.size)
    assert [node.shape for node in small] == [(1, 8, 1, 1), (1, 1, 4, 4)]
    factors = main.source.arguments
    assert all(isinstance(each, Map) and each.op is Op.CAST for each in factors)
    assert [each.arguments[0].dtype for each in factors] == [DType.U8, DType.I8]


def test_the_reference_never_holds_all_the_patches():
    model, feeds = one_node("Conv", normal(1, 32, 128, 128), normal(8, 32, 7, 7), pads=[3] * 4)
    graph = import_graph(model, feeds)
    tracemalloc.start()
    got = evaluate(graph, feeds)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 48 << 20  # they would take 196 MiB
    assert oracle.mismatch(got, oracle.expected(model, feeds)) is None


POOLS = {
    "max": ("MaxPool", {"storage_order": 1}),
    "average": ("AveragePool", {}),
    "average_with_padding": ("AveragePool", {"count_include_pad": 1}),
}


@pytest.mark.parametrize("name", POOLS)
def test_pool(name):
    op, options = POOLS[name]
    paddings = [{}, {"pads": [1, 0, 2, 1]}, {"pads": [2, 1, 0, 1]}]
    for padding, stride, dilation, ceil in itertools.product(paddings, (1, 2, 3), (1, 2), (0, 1)):
        window = {"strides": [stride, 2], "dilations": [dilation, 1], "ceil_mode": ceil, **padding}
        assert_matches(*one_node(op, normal(2, 2, 8, 7), kernel_shape=[3, 2], **window, **options))
    for padding in ("SAME_UPPER", "SAME_LOWER", "VALID"):
        window = {"kernel_shape": [2, 3, 4], "strides": [1, 2, 3], "auto_pad": padding}
        assert_matches(*one_node(op, normal(1, 2, 4, 6, 7), **window, **options))


def test_padding_never_wins_a_max_pool():
    x = np.full((1, 1, 3), -128, np.int8)
    assert_matches(*one_node("MaxPool", x, kernel_shape=[2], pads=[1, 1]))


def test_an_average_does_not_overflow_float16():
    x = np.full((1, 1, 4), 60000, np.float16)
    assert run(*one_node("AveragePool", x, kernel_shape=[4]))["y0"].item() == 60000


X, W = normal(1, 4, 5, 5), normal(6, 4, 3, 3)


@pytest.mark.parametrize(
    ("case", "error", "message"),
    [
        (one_node("MaxPool", X, kernel_shape=[2]), ModelError, "does not fit"),
        (one_node("MaxPool", X, kernel_shape=[6, 1]), ModelError, "is larger than"),
        (one_node("Conv", X, W, group=2), ModelError, "in 2 groups"),
        (one_node("Conv", X, W, normal(4)), ModelError, "one value for each channel of .1, 6,"),
        (one_node("Conv", X, W, kernel_shape=[2, 2]), ModelError, "kernel_shape is"),
        (one_node("Conv", X, W, strides=[0, 1]), ModelError, "strides must be"),
        (one_node("Conv", X, W, pads=[1] * 4, auto_pad="VALID"), ModelError, "pads cannot"),
        (one_node("Conv", X, W, auto_pad="FULL"), UnsupportedError, "auto_pad='FULL'"),
        (one_node("ConvInteger", X, W), ModelError, "must be int8 or uint8"),
    ],
)
def test_refusals(case, error, message):
    with pytest.raises(error, match=message):
        import_graph(*case)
