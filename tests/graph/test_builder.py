"""The builder against NumPy, and the forms that fusion relies on."""

import itertools

import numpy as np
import pytest

from fusewright.core.dtypes import DType
from fusewright.core.index import Index
from fusewright.core.scalar import Op
from fusewright.graph import builder as b
from fusewright.graph.nodes import Constant, Map, Read, Reduce, TopK, in_order
from fusewright.graph.reference import fold

RNG = np.random.default_rng(0)
X = b.placeholder("x", DType.F32, (2, 3, 4))


def value(tensor):
    """Also checks that every coordinate stays within its source."""
    for node in in_order([tensor.node]):
        if isinstance(node, Read):
            for index, extent in zip(node.coordinates, node.source.shape, strict=True):
                if isinstance(index, Index):
                    assert 0 <= index.bounds[0] <= index.bounds[1] < extent
    return fold(tensor.node)


def test_a_view_that_changes_nothing_is_no_node():
    views = [
        b.reshape(X, (2, -1, 4)),
        b.transpose(X, (0, 1, 2)),
        b.slice_axis(X, 1, 0, 99),
        b.concat([X, b.slice_axis(X, 1, 0, 0)], 1),
        b.pad(X, 0, 0, 0),
        b.tile(X, (1, 1, 1)),
        b.gather(X, b.constant([0, 1])),
    ]
    assert {view.node for view in views} == {X.node}


def test_matmul_is_one_product_and_one_sum():
    node = b.matmul(X, b.placeholder("w", DType.F32, (4, 5))).node
    assert isinstance(node, Reduce)
    assert (node.op, node.source.op, node.source.shape) == (Op.ADD, Op.MUL, (2, 3, 5, 4))
    assert [each.source.name for each in node.source.arguments] == ["x", "w"]


def test_top_values_are_read_at_the_top_positions():
    values, positions = b.top_k(X, 2)
    assert isinstance(positions.node, TopK)
    assert values.node.operands == (X.node, positions.node)


def test_concat_is_a_balanced_tree():
    def depth(node):
        return 1 + max(map(depth, node.arguments[1:])) if isinstance(node, Map) else 0

    assert depth(b.concat([X] * 16, 1).node) == 4


def test_an_empty_result_is_a_constant():
    nothing = b.slice_axis(X, 2, 0, 0)
    assert isinstance((nothing + 1).node, Constant)
    assert value(b.reduce(Op.MAX, nothing, 2)).tolist() == [[-np.inf] * 3] * 2


@pytest.mark.parametrize("left", [(4,), (3, 4), (2, 1, 3, 4)])
@pytest.mark.parametrize("right", [(4,), (4, 1), (5, 4, 2)])
def test_matmul(left, right):
    x, y = RNG.integers(-9, 9, left), RNG.integers(-9, 9, right)
    np.testing.assert_array_equal(value(b.matmul(b.constant(x), b.constant(y))), x @ y, strict=True)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pad(mode):
    for extent, before, after in itertools.product((1, 2, 4), (0, 1, 9), (0, 7)):
        x = RNG.integers(1, 99, (2, extent))
        got = value(b.pad(b.constant(x), 1, before, after, mode))
        np.testing.assert_array_equal(got, np.pad(x, [(0, 0), (before, after)], mode))


def test_a_range_of_whole_floats_stays_index_arithmetic():
    whole, thirds = b.arange(5, DType.F32, 2.0, -3.0), b.arange(1000, DType.F32, 0.1, 1 / 3)
    assert all(node.dtype is not DType.F64 for node in in_order([whole.node]))
    assert value(whole).tolist() == [2, -1, -4, -7, -10]
    assert np.array_equal(value(thirds), np.float32(np.arange(1000) * (1 / 3) + 0.1))
