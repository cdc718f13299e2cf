"""Persistent products, and what keeps their epilogues short."""

import math
from dataclasses import replace

import numpy as np
import pytest

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.graph import builder as b
from fusewright.graph.reference import evaluate
from fusewright.kernel import ir
from fusewright.ops import activations as f
from fusewright.ops.norms import batch_norm
from fusewright.schedule.gpu.matmul import TiledMatmul
from fusewright.target.chips import named_chip
from fusewright.target.compile import generate
from tests.support import ptxas
from tests.support.graph_runner import (
    SM_90,
    SMALL_GPU,
    Sketch,
    check,
    check_config,
    configs,
    only_launch,
    run,
    statements,
)

F16 = DType.F16


def product(s, rows, columns, depth, make):
    return b.matmul(make(rows, depth), b.move_axis(make(columns, depth), 0, 1))


def normalised(s, rows, columns, depth):
    y = product(s, rows, columns, depth, s.input)
    variance = s.fed(abs(s.normal(columns)) + np.float16(depth))
    y = batch_norm(y, s.input(columns), variance, 1e-5, s.input(columns), s.input(columns))
    return s.graph(f.swish(y + s.input(rows, columns)))


def count(kernel, op):
    found = (each for each in statements(kernel.body, ir.Compute) if each.op is op)
    return sum(each.result.type.width for each in found if each.result.type.dtype.is_float)


@pytest.mark.parametrize("depth", [24, 200, 448])
@pytest.mark.parametrize("overlaps", [False, True])
def test_a_persistent_block_takes_tile_after_tile(overlaps, depth):
    s = Sketch(F16)

    def pick(options):
        alike = (x for x in options if x.producers and x.overlaps == overlaps and x.splits == 1)
        return next(x for x in alike if (x.shape.rows, x.shape.columns) == (64, 96))

    kernel, _ = check_config(normalised(s, 150, 136, depth), s.feeds, SMALL_GPU, pick)
    assert kernel.blocks < 6


def test_a_large_product_s_epilogue_runs_between_the_next_tile_s_steps():
    s = Sketch(F16)
    graph = s.graph(f.gelu(product(s, 16384, 768, 768, s.unfed) + s.unfed(768)))
    (config,) = configs(graph)
    assert config.is_persistent and config.producers and config.overlaps
    kernel = only_launch(graph).kernel
    kinds = [type(x) for x in statements(kernel.body, ir.WgmmaBatch | ir.Store)]
    assert ir.Store in kinds[kinds.index(ir.WgmmaBatch) : -kinds[::-1].index(ir.WgmmaBatch)]
    # It fails if ptxas has to serialise the products.
    assert ptxas.assemble(generate([kernel], SM_90)[0].assembly, "sm_90").spills == 0


@pytest.mark.parametrize("chip", ["sm_90", "sm_80", "gfx942", "gfx1100"])
def test_a_batch_norm_s_factors_are_worked_out_once_for_a_tile(chip):
    s, small = Sketch(F16), replace(named_chip(chip), processors=2)
    graph = normalised(s, 256, 72, 64)
    assert 0 < count(only_launch(graph, small).kernel, Op.SQRT) <= 2
    check(graph, s.feeds, small)


@pytest.mark.parametrize("depth", [4, 10, 16])
def test_a_shallow_product_with_many_results_gets_tiles(depth):
    s = Sketch(F16)
    graph = s.graph(product(s, 2100, 128, depth, s.input))
    assert isinstance(*configs(graph), TiledMatmul)
    check(graph, s.feeds, SM_90)


def every_half():
    return np.arange(1 << 16, dtype=np.uint16).view(np.float16)


ACTIVATIONS = {
    "gelu": (f.gelu, lambda x: x / 2 * np.vectorize(math.erfc)(-x / math.sqrt(2))),
    "gelu_tanh": (f.gelu_tanh, lambda x: x / (1 + np.exp(-(x + 0.044715 * x**3) * 1.5957691216))),
    "swish": (f.swish, lambda x: x / (1 + np.exp(-x))),
    "sixth": (lambda x: x / 6, lambda x: x / 6),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_shorter_activation_is_within_an_ulp_for_every_half(name, target):
    s, (ours, exact) = Sketch(F16), ACTIVATIONS[name]
    got = run(s.graph(ours(s.fed(every_half()))), s.feeds, target)["y0"]
    with np.errstate(all="ignore"):
        want = exact(every_half().astype(np.float64))
        finite = np.isfinite(want)
        # float32's own 1 + tanh(x) is no nearer than this.
        room = np.maximum(np.spacing(abs(want).astype(np.float16)), 2e-7)
        assert (abs(got - want) <= room)[finite].all()
    np.testing.assert_array_equal(got[~finite], want[~finite])


def test_gelu_needs_no_error_function():
    s = Sketch()
    x = np.linspace(-12, 12, 100001, dtype=np.float32)
    graph = s.graph(b.apply(Op.ERF, s.fed(x)) + 1)
    assert count(only_launch(graph).kernel, Op.ERF) == 0
    got = run(graph, s.feeds, {"target": "cpu"})["y0"]
    np.testing.assert_allclose(got, np.vectorize(math.erfc)(-x.astype(float)), 0, 2e-7)


@pytest.mark.parametrize("op", [Op.ERF, Op.TANH])
def test_a_cast_before_the_sum_still_rounds(op):
    s = Sketch(F16)
    x = s.fed(np.linspace(-4, -2, 512, dtype=np.float16))
    graph = s.graph(b.apply(op, x.widened()).cast(F16) + 1)
    assert count(only_launch(graph).kernel, op) == 0
    np.testing.assert_array_equal(run(graph, s.feeds, SM_90)["y0"], evaluate(graph, s.feeds)["y0"])


@pytest.mark.parametrize(
    ("dtype", "after", "divides"),
    [(F16, lambda x: x, False), (DType.F32, lambda x: x, True), (F16, b.floor, True)],
)
def test_only_a_smooth_result_in_16_bits_takes_a_reciprocal(dtype, after, divides):
    s = Sketch(dtype)
    graph = s.graph(after(s.unfed(4096).widened() / 41).cast(dtype))
    assert bool(count(only_launch(graph).kernel, Op.DIV)) == divides


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(9000, 520, 24), (5000, 1000, 328)])
def test_at_real_sizes(sizes):
    s = Sketch(F16)
    check(normalised(s, *sizes), s.feeds, {"target": "cuda"})
