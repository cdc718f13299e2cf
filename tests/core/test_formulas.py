"""Extents that are computed in floats."""

import numpy as np
import pytest

from fusewright.core.dtypes import DType
from fusewright.core.extents import Assumptions, NeedsSizes, assuming, identical, measure
from fusewright.core.formulas import computed
from fusewright.core.index import Index
from fusewright.core.scalar import Op

SIZES = np.arange(1, 5000)


@pytest.fixture
def n():
    with assuming(assumed := Assumptions({"n": 100})):
        yield assumed.dimension("n", 1, 1 << 16)


def whole(n, op, number, rounding, dtype=DType.F32):
    real = computed(op, dtype, computed(Op.CAST, dtype, n), number)
    return computed(Op.CAST, DType.I64, computed(rounding, dtype, real))


@pytest.mark.parametrize("dtype", [DType.F32, DType.F64])
@pytest.mark.parametrize("number", [0.6, 0.7, 0.29, 1 / 3, 1.5, 0.125, 7.0, -2.5])
def test_they_round_as_the_model_does(n, number, dtype):
    number, floats = dtype.numpy.type(number), SIZES.astype(dtype.numpy)
    for op, real in ((Op.MUL, floats * number), (Op.DIV, floats / number)):
        for rounding, function in ((Op.FLOOR, np.floor), (Op.CEIL, np.ceil), (Op.ROUND, np.rint)):
            extent = Index.of(whole(n, op, float(number), rounding, dtype))
            values = measure(extent, {"n": SIZES})
            np.testing.assert_array_equal(values, function(real))
            assert extent.bounds[0] <= values.min() and values.max() <= extent.bounds[1]


def test_steps_that_cannot_round_are_index_algebra(n):
    assert identical(whole(n, Op.MUL, 2.0, Op.FLOOR), 2 * n)
    assert identical(whole(n, Op.DIV, 7.0, Op.CEIL), (n + 6) // 7)


def test_another_extent_can_stand_for_a_dimension(n):
    extent = Index.of(whole(n, Op.MUL, 0.6, Op.FLOOR, DType.F64))
    assert measure(Index.of(measure(extent, {"n": n + 5})), {"n": 10}) == 9


def test_a_float_refuses_to_become_a_number(n):
    with pytest.raises(NeedsSizes, match="sizes of n must"):
        float(computed(Op.SQRT, DType.F32, n))
