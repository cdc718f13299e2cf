"""What is stored, and why."""

import numpy as np
import pytest

from fusewright import passes
from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.placement import fuse
from fusewright.graph import builder as b
from fusewright.ops import activations as f
from fusewright.ops.windows import convolve, max_pool
from tests.support.cpu_chips import AVX512
from tests.support.graph_runner import SM_90, Sketch, groups
from tests.support.windows import windows

OUTPUT = "it is an output"


def stored(graph):
    return [(group.buffer.shape, group.reason) for group in groups(graph)]


def costly(x):
    for _ in range(10):
        x = b.tanh(x)
    return x


def test_views_and_arithmetic_are_one_kernel():
    s = Sketch()
    x = b.transpose(b.reshape(s.unfed(6, 35), [10, 21]), [1, 0])
    x = b.concat([b.exp(b.pad(x, 0, 2, 1)), b.slice_axis(x, 0, step=-2)], 0)
    y = b.gather(x, s.unfed(7, dtype=DType.I32)) + s.weights(10)
    assert stored(s.graph(y)) == [((7, 10), OUTPUT)]


def test_an_epilogue_stays_with_its_dot_through_a_reshape_with_no_common_split():
    s = Sketch()
    dot = b.matmul(s.unfed(60, 512), s.unfed(512, 350))
    assert stored(s.graph(f.gelu(b.reshape(dot, [100, 210]) + s.weights(210)))) == [
        ((100, 210), OUTPUT)
    ]


def test_a_dot_is_stored_after_its_epilogue_and_before_the_next_dot():
    s = Sketch()
    hidden = f.relu(b.matmul(s.unfed(4, 64), s.weights(64, 96)) + s.weights(96))
    graph = s.graph(b.matmul(hidden, s.weights(96, 32)))
    assert stored(graph) == [((4, 96), "its loop would run inside another"), ((4, 32), OUTPUT)]
    assert groups(graph)[0].nest.value.op is Op.MAX


def test_disjoint_slices_of_a_dot_inline_for_free():
    s = Sketch()
    dot = b.matmul(s.unfed(1, 4096), s.unfed(4096, 8192))
    gate, up = (b.slice_axis(dot, 1, start, step=2) for start in (0, 1))
    assert stored(s.graph(f.swish(gate) * up)) == [((1, 4096), OUTPUT)]


def test_overlapping_slices_of_a_dot_store_it():
    s = Sketch()
    dot = b.matmul(s.unfed(1, 4096), s.unfed(4096, 8192))
    y = b.slice_axis(dot, 1, 2) + b.slice_axis(dot, 1, 1, -1) + b.slice_axis(dot, 1, 0, -2)
    first, last = stored(s.graph(y))
    assert first == ((1, 8192), "inlining would repeat its loop")
    assert last == ((1, 8190), OUTPUT)


def test_a_broadcast_repeats_cheap_arithmetic_but_not_costly():
    s = Sketch()
    row, table = s.unfed(1024), s.unfed(1024, 1024)
    assert len(stored(s.graph(b.exp(row) + table))) == 1
    assert stored(s.graph(costly(row) + table))[0] == (
        (1024,),
        "a broadcast would repeat its arithmetic",
    )


def test_a_broadcast_does_not_repeat_a_division_of_integers():
    s = Sketch()
    row, other, table = (s.unfed(*x).cast(DType.I64) for x in ((1024,), (1024,), (1024, 1024)))
    assert len(stored(s.graph(b.apply(Op.REM, row, 7) + table))) == 1
    assert stored(s.graph(b.apply(Op.REM, row, other) + table))[0][0] == (1024,)


def test_two_outputs_share_a_costly_dot_and_repeat_a_cheap_sum():
    s = Sketch()
    dot = b.matmul(s.unfed(8, 1024), s.unfed(1024, 1024))
    assert stored(s.graph(b.slice_axis(dot + 1, 0, 1), b.slice_axis(dot * 2, 1, 9)))[0] == (
        (8, 1024),
        "several kernels need it, and it is costly",
    )
    total = b.reduce(Op.ADD, s.unfed(8, 64), -1)
    assert len(stored(s.graph(total + 1, b.slice_axis(total, 0, 3)))) == 2


@pytest.mark.parametrize(("candidates", "count", "kept"), [(32, 4, 0), (5000, 4, 1), (64, 20, 1)])
def test_only_a_short_ranking_is_repeated(candidates, count, kept):
    s = Sketch()
    chosen = b.top_k(s.unfed(candidates), count)[1]
    found = stored(s.graph(b.gather(s.unfed(candidates, 256), chosen)))
    assert found[:-1] == [((count,), "the ranking is too long to repeat")] * kept


def test_a_row_too_long_for_one_block_has_its_statistic_stored():
    s = Sketch()
    x = s.unfed(1 << 24)
    assert stored(s.graph(x / b.reduce(Op.ADD, x, 0)))[0] == (
        (),
        "its row is too long for one block",
    )


def test_an_outer_product_is_never_stored():
    s = Sketch()
    left = b.matmul(s.unfed(64, 128), s.unfed(128, 96))
    right = b.softmax(b.matmul(s.unfed(96, 128), s.unfed(128, 80)), -1)
    assert max(group.buffer.size for group in groups(s.graph(b.matmul(left, right)))) <= 96 * 80


def test_unused_work_and_reshaped_outputs_need_no_kernel():
    s = Sketch()
    x = s.unfed(4, 64)
    dropped = b.matmul(b.matmul(x, s.weights(64, 64)), s.weights(64, 64))
    y = b.slice_axis(b.concat([dropped, x + 1], 0), 0, 4)
    assert stored(s.graph(b.reshape(y, [16, 16]))) == [((16, 16), OUTPUT)]


def test_regular_constants_are_not_loaded():
    s = Sketch()
    ramp = b.constant(np.arange(12).reshape(3, 4) * 2 + 5)
    y = b.where(ramp < 11, s.unfed(3, 4), b.constant(np.full((3, 4), 0.5, np.float32)))
    (group,) = groups(s.graph(y))
    assert [tensor.name for tensor in e.tensors(group.nest.value)] == ["x0"]


def test_identical_layers_compile_once():
    s = Sketch(DType.F16)
    x = s.unfed(1, 128)
    for _ in range(6):
        x = x + b.matmul(f.gelu(b.matmul(x, s.weights(128, 256))), s.weights(256, 128))
    plan = passes.plan(s.graph(x), SM_90)
    assert (len(plan.launches), len(plan.setup)) == (12, 12)
    assert len({launch.kernel for launch in plan.launches}) == 2
    assert len({launch.kernel for launch in plan.setup}) == 2


def test_fused_groups_print_with_their_reasons():
    s = Sketch()
    y = b.reduce(Op.MAX, b.slice_axis(s.unfed(3, 40), 1, 1, step=2), 1) * 2
    assert str(fuse(s.graph(y), 0)) == (
        "y0: out[i0 < 3] = mul(max[k0 < 20](x0[40*i0 + 2*k0 + 1]), 2)  # it is an output"
    )


@pytest.mark.parametrize("is_output", [False, True])
def test_a_large_window_does_not_run_inside_a_mean(is_output):
    s = Sketch()
    y = max_pool(s.unfed(32, 64, 56, 56), windows((56, 56), 3))
    total = b.reduce(Op.ADD, b.reshape(y, (32, 64, 56 * 56)), -1)
    pool, mean = groups(s.graph(total, *[y] * is_output))
    assert pool.algorithm.windows and len(mean.algorithm.nest.loops) == 1
    assert e.tensors(mean.nest.value) == [pool.buffer]


def test_only_a_cpu_stores_the_activation_before_a_depthwise_convolution():
    s = Sketch()
    x, weights = s.unfed(32, 64, 56, 56), s.unfed(64, 1, 3, 3)
    graph = s.graph(convolve(f.swish(x), weights, windows((56, 56), 3), 64))
    assert [len(groups(graph, chip)) for chip in (SM_90, AVX512)] == [1, 2]


def test_a_large_matvec_shares_no_kernel_with_a_norm_of_its_rows():
    s = Sketch(DType.BF16)
    heads, gates = s.unfed(8, 128), b.matmul(s.unfed(1, 1024), s.weights(1024, 1024))
    normed = heads / b.reduce(Op.ADD, heads * heads, -1, keep=True)
    (_, reason), _ = stored(s.graph(b.reshape(gates, [8, 128]) * normed))
    assert reason == "a matrix product needs a kernel of its own"


@pytest.mark.parametrize(("tokens", "kernels"), [(1, 1), (2, 2)])
def test_a_gate_for_each_of_a_matvec_s_vectors_is_stored(tokens, kernels):
    s = Sketch(DType.BF16)
    gates = f.sigmoid(b.matmul(s.unfed(tokens, 1024), s.weights(1024, 1)))
    y = b.matmul(s.unfed(tokens, 64), s.weights(64, 1024)) * gates
    assert len(stored(s.graph(y))) == kernels
