"""A factor leaves a sum only if the sum cannot overflow without it."""

import numpy as np
import pytest

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.fusion.attention import find_attention
from fusewright.fusion.matmul import find_matmul
from fusewright.graph import builder as b
from fusewright.graph.builder.reductions import einsum
from fusewright.ops.quantized import dequantize
from fusewright.schedule.gpu.matvec.kernel import Matvec
from fusewright.tools.tolerance import mismatch
from tests.support.graph_runner import Sketch, configs, groups, run

F16, BF16, F32 = DType.F16, DType.BF16, DType.F32
DEPTH, COLUMNS = 64, 32


def no_data(s, *shape):
    """Values whose first row is the lowest number, and a factor that is zero for that row."""
    x, keep = s.normal(*shape), np.ones((shape[0], 1), s.dtype.numpy)
    x[0], keep[0] = -s.dtype.largest_finite, 0
    return s.fed(x), keep


def ones(s, *shape):
    return b.constant(np.ones(shape, s.dtype.numpy))


def is_present(x):
    return (b.reduce(Op.MIN, x, -1, keep=True) > -1e30).cast(x.dtype)


SPELLINGS = {
    "fed": lambda s, x, keep: b.matmul(x * s.fed(keep), s.weights(DEPTH, COLUMNS)),
    "constant": lambda s, x, keep: b.matmul(b.constant(keep) * x, s.weights(DEPTH, COLUMNS)),
    "computed": lambda s, x, keep: b.matmul(x * is_present(x), s.weights(DEPTH, COLUMNS)),
    "scalar": lambda s, x, keep: b.matmul(
        x * s.fed(np.array(2.0**-100, keep.dtype)), s.input(DEPTH, COLUMNS)
    ),
    "number": lambda s, x, keep: b.matmul(x * 2.0**-100, s.weights(DEPTH, COLUMNS)),
    "on the right": lambda s, x, keep: b.matmul(
        s.weights(COLUMNS, DEPTH), b.transpose(x * s.fed(keep), (1, 0))
    ),
    "on the other operand": lambda s, x, keep: b.matmul(
        x, s.weights(DEPTH, COLUMNS) * s.fed(np.zeros(COLUMNS, keep.dtype))
    ),
    "on each product": lambda s, x, keep: b.reduce(
        Op.ADD, b.unsqueeze(x, 1) * ones(s, COLUMNS, DEPTH) * s.fed(keep[:, None]), -1
    ),
    "before quantised weights": lambda s, x, keep: b.matmul(
        x * s.fed(keep), dequantize(codes(s), s.weights(COLUMNS))
    ),
    "beside a scale": lambda s, x, keep: b.matmul(
        x, dequantize(codes(s), b.constant(0.01, s.dtype)) * s.fed(keep[0])
    ),
    "in a total": lambda s, x, keep: b.reduce(Op.ADD, x * s.fed(keep), (0, 1)),
}


def codes(s):
    return b.constant(s.rng.integers(-100, 100, (DEPTH, COLUMNS), np.int8))


@pytest.mark.parametrize(("rows", "dtype"), [(2, BF16), (4, F32), (40, BF16), (40, F32)], ids=str)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_factor_that_prevents_an_overflow_stays_in_the_sum(spelling, rows, dtype, target):
    s = Sketch(dtype)
    s.check(target, SPELLINGS[spelling](s, *no_data(s, rows, DEPTH)))


@pytest.mark.parametrize("operand", ["queries", "values", "shares"])
def test_attention_keeps_such_a_factor_too(operand, target):
    s = Sketch(F32)
    x, keep = no_data(s, 2, 40, 32)
    keep = s.fed(keep[:, None] + np.float32(0 if operand == "queries" else 1e-36))
    q, k, v = (s.input(2, 40, 32) for _ in range(3))
    q = x * keep if operand == "queries" else q
    shares = b.softmax(b.matmul(q, b.move_axis(k, -1, -2)) / 6, -1)
    operands = {"queries": (shares, v), "values": (shares, x * keep), "shares": (shares * keep, x)}
    y = b.matmul(*operands[operand])
    assert find_attention(groups(s.graph(y))[-1].nest)
    s.check(target, y)


def only_dot(s, y):
    (group,) = groups(s.graph(y))
    (dot,) = find_matmul(group.nest).dots
    return dot


def test_a_factor_of_float16_values_moves():
    s = Sketch(F16)
    y = b.matmul(s.input(40, DEPTH) * s.input(40, 1), s.weights(DEPTH, COLUMNS))
    assert not only_dot(s, y).left.children


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_the_scale_of_quantised_weights_moves(dtype):
    s = Sketch(dtype)
    y = b.matmul(s.input(40, DEPTH), dequantize(codes(s), s.input(COLUMNS)))
    assert only_dot(s, y).right.op is Op.CAST


def test_einsum_multiplies_last_by_an_operand_that_it_does_not_sum():
    s = Sketch()
    operands = s.input(40, COLUMNS), s.input(40, DEPTH), s.input(DEPTH, COLUMNS)
    y = einsum("ij,ik,kj->ij", *operands)
    assert only_dot(s, y)
    want = np.einsum("ij,ik,kj->ij", *s.feeds.values())
    assert mismatch(run(s.graph(y), s.feeds, {"target": "cpu"}), {"y0": want}) is None


def test_the_share_of_an_expert_moves():
    s = Sketch(BF16)
    chosen = b.gather(s.weights(8, 256, 256), s.fed(np.array([1, 5])))
    outputs = b.reduce(Op.ADD, chosen * s.input(2, 1, 256), -1)
    (config,) = configs(s.graph(b.reduce(Op.ADD, outputs * s.input(2, 1), 0)))
    assert isinstance(config, Matvec) and config.contraction.terms[0].outer
