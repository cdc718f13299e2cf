"""Results that share axes and a load are one kernel."""

import numpy as np
import pytest

import fusewright as fw
from fusewright import passes
from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.graph import builder as b
from fusewright.graph.builder.functions import exp
from fusewright.ops import attention
from fusewright.ops.norms import rms_norm
from fusewright.target.chips import named_chip
from tests.models.building import parsed
from tests.support import oracle
from tests.support.graph_runner import SM_90, Sketch, check, groups, run

F16 = DType.F16


def residual_and_norm(s, rows, width):
    h = s.input(rows, width) + s.input(rows, width)
    return h, rms_norm(h, s.weights(width), 1e-5)


def codes_and_scale(s, rows, width):
    x = s.input(rows, width)
    scale = b.reduce(Op.MAX, abs(x), -1, keep=True) / 128
    return x / scale, scale


def all_four(s, rows, width):
    h, normed = residual_and_norm(s, rows, width)
    scale = b.reduce(Op.MAX, abs(normed), -1, keep=True)
    return h, normed / scale, scale, b.mean(h, -1)


def two_statistics(s, rows, width):
    x = s.input(rows, width)
    return b.reduce(Op.MAX, x, -1), b.mean(x * x, -1)


def two_maps(s, rows, width):
    x = s.input(rows, width)
    return exp(x), (x > 0).cast(DType.U8)


def a_row_of_a_map(s, rows, width):
    y = abs(s.input(rows, width))
    return b.mean(y, -1), y


def a_map_of_a_row(s, rows, width):
    gain = exp(s.input(rows, 1))
    return gain, s.input(rows, width) * gain


def two_epilogues(s, rows, width):
    h = b.matmul(s.input(rows, 64), s.weights(64, width)) + s.weights(width)
    return h, b.maximum(h, 0)


FAMILIES = [
    *(residual_and_norm, codes_and_scale, all_four, two_statistics, two_maps),
    *(a_row_of_a_map, a_map_of_a_row, two_epilogues),
]


@pytest.mark.parametrize("size", [(70, 96), (1, 1000), (33, 3)], ids=str)
@pytest.mark.parametrize("make", FAMILIES)
def test_siblings_are_one_kernel(make, size, target):
    s = Sketch(F16)
    assert len(s.check(target, *make(s, *size)).plan.launches) == 1


@pytest.mark.parametrize("make", FAMILIES)
def test_at_real_sizes_too(make):
    s = Sketch(F16)
    assert len(groups(s.graph(*make(s, 2048, 2880)))) == 1


def test_a_sibling_reads_what_is_stored(target):
    """Codes must match the scale that their reader will get, and not a finer one."""
    s = Sketch(F16)
    x = s.input(40, 64)
    scale = b.reduce(Op.MAX, abs(x), -1, keep=True) / 7
    got = run(s.graph(x.widened() / scale.widened(), scale), s.feeds, target)
    assert np.array_equal(got["y0"], s.feeds["x0"] / np.asarray(got["y1"], np.float32))


def test_an_operand_of_a_product_is_not_computed_in_it():
    s = Sketch(F16)
    h = s.unfed(256, 256) + s.unfed(256, 256)
    assert len(groups(s.graph(h, h + b.matmul(h, s.weights(256, 256))))) == 2


def test_a_very_long_row_is_still_shared_among_blocks():
    s = Sketch()
    x = s.unfed(1 << 20)
    assert len(groups(s.graph(exp(x), b.reduce(Op.ADD, x, 0)))) == 2


def test_siblings_keep_their_place_around_an_update():
    s = Sketch()
    cache = b.state("cache", DType.F32, (4, 8))
    x, start = s.input(1, 8), s.fed(np.array(2, np.int32))
    written = b.update(cache, x, 0, start)
    graph = b.finish([*s.inputs, cache], {"a": exp(x), "b": written + x}, [written])
    got = run(graph, s.feeds | {"cache": np.zeros((4, 8), np.float32)}, {"target": "cpu"})
    assert np.array_equal(got["b"][2:3], 2 * s.feeds["x0"])


def test_rows_may_vary(target):
    text = """(float[n,64] x, float[n,64] r) => (float h, float y, float m) {
        h = Add(x, r)  y = Softmax(h)  m = ReduceMax<axes=[1]>(h) }"""
    program = fw.compile(model := parsed(text, opset=17), **target)
    for rows in (3, 40, 17, 0, 33):
        feeds = {name: Sketch(seed=n).normal(rows, 64) for n, name in enumerate("xr")}
        got = program.run(feeds)
        assert oracle.mismatch(got, oracle.expected(model, feeds)) is None
    assert len(program.kernels) == 1


def projections(s, tokens, fed):
    x = rms_norm(s.input(1, tokens, 128), s.weights(128), 1e-5)
    held = (s.input if fed else s.weights for _ in range(3))
    q, k, v = (
        attention.split_heads(b.matmul(x, b.transpose(make(32 * n, 128), [1, 0])), n)
        for make, n in zip(held, (8, 2, 2), strict=True)
    )
    cos, sin = s.input(tokens, 16), s.input(tokens, 16)
    return s.graph(attention.rotary(q, cos, sin), attention.rotary(k, cos, sin), v)


@pytest.mark.parametrize("fed", [False, True])
@pytest.mark.parametrize("tokens", [1, 3])
def test_q_k_and_v_share_a_launch(tokens, fed, target):
    s = Sketch(F16)
    check(graph := projections(s, tokens, fed), s.feeds, target)
    assert len(passes.plan(graph, SM_90).launches) == 1


@pytest.mark.parametrize("chip", ["sm_90", "sm_80", "gfx942"])
def test_products_side_by_side_share_their_shared_memory(chip):
    s, chip = Sketch(F16), named_chip(chip)
    x = s.input(70, 128)
    graph = s.graph(*(b.matmul(x, s.weights(128, n)) for n in (256, 64, 64)))
    (launch,) = check(graph, s.feeds, chip).plan.launches
    apart = sum(each.size * each.dtype.bytes for each in launch.kernel.shared)
    assert launch.kernel.shared_bytes < apart / 2


@pytest.mark.parametrize(("rows", "width"), [(348, 768), (1024, 512), (1500, 384)])
def test_products_side_by_side_fill_the_chip_once_between_them(rows, width):
    s = Sketch(DType.F16)
    x = s.unfed(rows, width)
    graph = s.graph(*(b.matmul(x, s.unfed(width, width)) for _ in range(3)))
    (launch,) = passes.plan(graph, SM_90).launches
    assert SM_90.processors / 2 < launch.kernel.blocks <= SM_90.processors
