"""Softmax and the normalisations are one nest, however they are spelled."""

from dataclasses import replace

import numpy as np
import pytest

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.graph import builder as b
from fusewright.ops import activations as f
from fusewright.ops import elementary
from fusewright.ops.norms import lp_norm, standardize
from fusewright.schedule.generic.statistics import BY_PARTS, SHARED
from fusewright.target.chips import host_cpu
from tests.support.graph_runner import SM_90, Sketch, groups
from tests.support.onnx_runner import import_graph, one_node

EPSILON = 1e-5


def total(x, axes):
    return b.reduce(Op.ADD, x, axes, keep=True)


def mean(x, axes):
    return b.mean(x, axes, keep=True)


def peak(x, axes):
    return b.reduce(Op.MAX, x, axes, keep=True)


def softmax_unshifted(x, axes):
    return b.exp(x) * (1 / total(b.exp(x), axes))


def softmax_by_log_sum_exp(x, axes):
    return b.exp(x - (b.log(total(b.exp(x - peak(x, axes)), axes)) + peak(x, axes)))


def softmax_masked_and_guarded(x, axes):
    shares = b.softmax(b.where(x < 1, x * 0.125, -np.inf).widened(), axes).cast(x.dtype)
    return b.where(shares.equals(shares), shares, 0)


def layer_norm(x, axes):
    return standardize(x, axes, EPSILON).value


def layer_norm_by_power(x, axes):
    centred = x - mean(x, axes)
    return centred / b.sqrt(mean(elementary.power(centred, b.constant(2.0)), axes) + EPSILON)


def layer_norm_by_moments(x, axes):
    variance = f.relu(mean(x * x, axes) - mean(x, axes) * mean(x, axes))
    inverse = elementary.power(variance + EPSILON, b.constant(-0.5))
    return x * inverse - mean(x, axes) * inverse


def layer_norm_of_a_residual(x, axes):
    gain = b.constant(np.linspace(1, 2, x.shape[-1]), x.dtype)
    return layer_norm(x + f.gelu(x), axes) * gain + gain


def rms_norm(x, axes):
    return standardize(x, axes, EPSILON, centre=False).value


def rms_norm_by_expansion(x, axes):
    return x / b.sqrt(b.broadcast_to(mean(x * x, axes), x.shape) + EPSILON)


def rms_norm_by_dot(x, axes):
    last = b.move_axis(x, axes[-1], -1)
    squares = b.squeeze(b.matmul(b.unsqueeze(last, -2), b.unsqueeze(last, -1)), -1)
    return b.move_axis(last / b.sqrt(squares + EPSILON), -1, axes[-1])


def unit_length(x, axes):
    return x / b.maximum(lp_norm(x, axes, 2, keep=True).cast(x.dtype), EPSILON)


def through_a_transpose(x, axes):
    return b.move_axis(b.softmax(b.move_axis(x, axes[0], -1), -1), -1, axes[0])


SPELLINGS = [
    *(b.softmax, b.log_softmax, softmax_unshifted, softmax_by_log_sum_exp),
    *(softmax_masked_and_guarded, through_a_transpose, layer_norm, layer_norm_by_power),
    *(layer_norm_by_moments, layer_norm_of_a_residual, rms_norm, rms_norm_by_expansion),
    *(rms_norm_by_dot, unit_length),
]
SHAPES = [
    ((7,), [0]),
    ((3, 5, 37), [2]),
    ((3, 37, 6), [1]),
    ((33, 2, 8), [0]),
    ((2, 9, 20), [1, 2]),
    ((6, 5, 4), [0, 2]),
    ((1, 1, 2880), [2]),
    ((1, 201088), [1]),
    ((8, 2048, 4096), [2]),
    ((2, 12, 348, 348), [3]),
    ((1 << 20, 4), [1]),
    ((8, 3, 512, 512), [1]),
    ((4, 4096, 1021), [1]),
    ((4096, 1000), [0]),
    ((32, 64, 56, 56), [0, 2, 3]),
]


# A GPU gives the statistics of these few long rows launches of their own.
SPREAD = [(1, 201088), (4, 4096, 1021), (4096, 1000), (32, 64, 56, 56), (2, 320, 64, 64)]


def nests(graph, chip, shape):
    apart = (BY_PARTS, SHARED) if chip.lanes > 1 and shape in SPREAD else ()
    return [each for each in groups(graph, chip) if each.reason not in apart]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_one_kernel_along_any_axes_at_any_size(spelling):
    for number, (shape, axes) in enumerate(SHAPES):
        s = Sketch([DType.F32, DType.F16][number % 2])
        graph = s.graph(spelling(s.unfed(*shape), axes))
        for chip in (SM_90, host_cpu()):
            assert len(nests(graph, chip, shape)) == 1, (shape, axes, chip.name)


@pytest.mark.parametrize("number", range(len(SPELLINGS)), ids=[s.__name__ for s in SPELLINGS])
def test_right(number, target):
    for shape, axes in SHAPES[number % 3 : 7 : 3]:
        s = Sketch([DType.F32, DType.F16][number % 2])
        s.check(target, SPELLINGS[number](s.input(*shape), axes))


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_blocks_share_a_long_row(spelling):
    s = Sketch()
    compiled = s.check(replace(SM_90, processors=4), spelling(s.input(1, 16400), [1]))
    assert compiled.plan.launches[-1].kernel.blocks > 4


def group_norm(s, x, count):
    grouped = layer_norm(b.reshape(x, [x.shape[0], count, -1]), [2])
    return f.swish(b.reshape(grouped, x.shape) * s.weights(x.shape[1], 1, 1))


@pytest.mark.parametrize("shape", [(1, 32, 1, 1), (2, 96, 7, 5), (2, 320, 64, 64)], ids=str)
@pytest.mark.parametrize("channels_last", [False, True])
def test_group_norm_is_one_kernel(shape, channels_last):
    s = Sketch(DType.F16)
    x = s.unfed(*shape)
    if channels_last:
        x = b.move_axis(b.reshape(x, [shape[0], *shape[2:], shape[1]]), -1, 1)
    y = group_norm(s, x, 32)
    assert len(nests(s.graph(b.move_axis(y, 1, -1) if channels_last else y), SM_90, shape)) == 1


def test_group_norm_is_right(target):
    s = Sketch()
    s.check(target, b.move_axis(group_norm(s, s.input(2, 12, 7, 5), 4), 1, -1))


@pytest.mark.parametrize(
    ("operator", "weights", "attributes"),
    [
        ("Softmax", [], {"axis": 1}),
        ("Softmax", [], {"axis": 1, "opset": 11}),
        ("LogSoftmax", [], {}),
        ("LayerNormalization", [(24, 40)] * 2, {"axis": -2}),
        ("RMSNormalization", [(40,)], {"opset": 23}),
        ("GroupNormalization", [(64,)] * 2, {"num_groups": 8}),
        ("InstanceNormalization", [(64,)] * 2, {}),
    ],
)
def test_an_operator_is_one_kernel(operator, weights, attributes):
    s = Sketch(DType.F16)
    inputs = [s.normal(*shape) for shape in [(4, 64, 24, 40), *weights]]
    assert len(groups(import_graph(*one_node(operator, *inputs, **attributes)))) == 1
