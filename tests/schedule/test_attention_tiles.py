"""Attention's persistent blocks, its masks and biases, and the arithmetic of its softmax."""

import itertools
import re
from dataclasses import replace

import numpy as np
import pytest

from fusewright import language as lang
from fusewright import passes
from fusewright.core.dtypes import DType
from fusewright.core.extents import Assumptions, assuming
from fusewright.core.scalar import Op
from fusewright.graph import builder as b
from fusewright.graph.builder.tensor import positions
from fusewright.graph.reference import evaluate
from fusewright.kernel import ir
from fusewright.ops.attention import CausalAttention, from_pages
from fusewright.runtime.device import CompiledPlan
from fusewright.runtime.targets import Target
from fusewright.target.chips import named_chip
from fusewright.target.compile import generate
from fusewright.tools.tolerance import mismatch
from tests.support import ptxas
from tests.support.graph_runner import (
    SM_80,
    SM_90,
    SMALL_GPU,
    Sketch,
    check,
    check_config,
    configs,
    loads_from,
    only_launch,
    statements,
)
from tests.support.sweeps import sweep

F16, BF16, F32 = DType.F16, DType.BF16, DType.F32
CHIPS = [SM_90, SM_80, named_chip("gfx942"), named_chip("gfx1100")]
on_each_chip = pytest.mark.parametrize("chip", CHIPS, ids=lambda chip: chip.name)


def distance(x):
    return positions(x.shape[1:], 1) - positions(x.shape[1:], 0)


def by_bucket(s, x):
    """Each row has a value for each of some distances, as in DeBERTa."""
    bucket = b.apply(Op.MIN, abs(distance(x)).cast(F32) * 0.3, 15).cast(DType.I64) - 8
    return b.gather_elements(s.input(*x.shape[:2], 16), b.broadcast_to(bucket, x.shape), 2)


def kept(s, *shape):
    return s.fed(s.rng.random(shape) < 0.8)


MASKS = {
    "none": lambda s, x: x,
    "causal": lambda s, x: b.where(distance(x) <= 0, x, -np.inf),
    "window": lambda s, x: b.where((distance(x) <= 0) & (distance(x) > -70), x, -np.inf),
    "bias": lambda s, x: x + s.input(*x.shape),
    "float32 bias": lambda s, x: x + s.fed(s.normal(*x.shape[1:]).astype("f4")).cast(x.dtype),
    "turned bias": lambda s, x: x + b.transpose(s.input(*x.shape[:0:-1]), [1, 0]),
    "bool": lambda s, x: b.where(kept(s, *x.shape[1:]), x, -np.inf),
    "padding": lambda s, x: b.where(kept(s, x.shape[0], 1, x.shape[2]), x, -np.inf),
    "right padding": lambda s, x: (
        x + s.fed(np.where(np.arange(x.shape[2]) < 135, 0, -6e4).astype("f2"))
    ),
    "int64 padding": lambda s, x: (
        x + (1 - s.fed(s.rng.integers(0, 2, x.shape[2])).cast(x.dtype)) * -1e4
    ),
    "buckets": lambda s, x: x + by_bucket(s, x) / 3,
    "alibi": lambda s, x: x - abs(distance(x)).cast(x.dtype) * s.input(x.shape[0], 1, 1) * 0.1,
}


def attention(mask, heads, rows, keys, width=64, dtype=F16, fed=True):
    s = Sketch(dtype)
    q, k, v = ((s.input if fed else s.unfed)(heads, n, width) for n in (rows, keys, keys))
    scores = b.matmul(q, b.move_axis(k, -1, -2)) * width**-0.5
    return s.graph(b.matmul(b.softmax(MASKS[mask](s, scores), -1), v)), s.feeds


def persistent(warps):
    return lambda every: next(x for x in every if x.is_persistent and x.warps == warps)


@pytest.mark.parametrize(
    ("mask", "warps", "sizes"),
    [
        ("causal", 8, (3, 300, 300)),
        ("window", 12, (2, 400, 400)),
        ("none", 8, (3, 197, 197, 72)),
        ("bias", 8, (2, 150, 400)),
        ("padding", 12, (3, 150, 300)),
    ],
)
def test_persistent_blocks_take_several_tiles(mask, warps, sizes):
    kernel, report = check_config(*attention(mask, *sizes), SMALL_GPU, persistent(warps))
    assert statements(kernel.body, ir.Roles) and report.bank_conflicts == {}


@pytest.mark.parametrize("is_paired", [False, True])
def test_each_order_takes_every_tile_at_any_size(is_paired):
    chip = replace(SM_90, processors=4)
    with assuming(assumptions := Assumptions({"n": 300})):
        shape = 3, assumptions.dimension("n", 1, 1024), 64

        def pick(options):
            return {x: replace(persistent(8)(options[x]), is_paired=is_paired) for x in options}

        plan = passes.plan(attention("causal", 3, shape[1], shape[1], fed=False)[0], chip, pick)
        compiled = CompiledPlan(plan, chip)
    loaded = Target(chip, simulate=True).open().load(compiled)
    for size in (1, 130, 300, 520):  # 3, 6, 9 and 15 tiles
        graph, feeds = attention("causal", 3, size, size)
        assert not mismatch(loaded.run(feeds, compiled.at({"n": size})), evaluate(graph, feeds))


def test_heads_that_outgrow_the_cache_are_taken_a_few_at_a_time():
    for heads, is_paired in ((8, False), (64, True)):
        (config,) = configs(attention("causal", heads, 4096, 4096, 128, fed=False)[0])
        assert config.is_persistent and config.is_paired == is_paired


def test_a_prompt_over_pages_may_be_persistent():
    s = Sketch(F16)
    q, table = s.input(2, 2, 150, 64), s.fed(np.int32([[3, 0, 5], [1, 4, 2]]))
    k, v = (from_pages(s.input(1, 768, 64), table, 128) for _ in range(2))
    causal = CausalAttention(0.125, 200, s.fed(np.float32([0.5, 3])))
    graph = s.graph(causal.over_caches(q, k, v, s.fed(np.int32([0, 230]))))
    check_config(graph, s.feeds, SMALL_GPU, persistent(8))


def wide_heads(rows, pages, dtype=F16):
    s = Sketch(dtype)
    table = s.fed(np.int32([[2, 0], [1, 3]]).repeat(pages // 2, 1))
    k, v = (from_pages(s.input(1, 256, 512), table, 64) for _ in range(2))
    q, starts = s.input(2, 2, rows, 512), s.fed(np.int32([0, 70]))
    return s.graph(CausalAttention(0.04).over_caches(q, k, v, starts)), s.feeds


@pytest.mark.parametrize(
    "name",
    sweep(
        ["sm_90", "sm_80", "gfx942", "gfx1100", "x86-64-v3"],
        quick=["sm_90", "gfx1100", "x86-64-v3"],
    ),
)
def test_a_head_of_512_over_pages_stores_no_scores(name):
    chip = named_chip(name)
    for rows in (1, 64):
        launch = only_launch(wide_heads(rows, 2048)[0], chip)
        assert launch.kernel.name.startswith("attention")
    check(*wide_heads(3, 2), chip)


def test_gates_several_dots_and_the_row_state_may_be_persistent_too():
    s = Sketch(F16)
    q, k, v, other_q, other_k = (s.input(3, 144, 64) for _ in range(5))
    scores = sum(b.matmul(x, b.move_axis(y, -1, -2)) for x, y in ((q, k), (other_q, other_k))) / 11
    top = b.reduce(Op.MAX, scores, -1, keep=True)
    total = b.reduce(Op.ADD, powers := b.exp(scores - top), -1, keep=True)
    graph = s.graph(b.matmul(powers / total * s.input(144, 144), v), top, total)
    check_config(graph, s.feeds, SMALL_GPU, persistent(8))


@pytest.mark.each_once
@on_each_chip
@pytest.mark.parametrize("mask", list(MASKS)[3:])
def test_masks_and_biases_are_right(mask, chip):
    check(*attention(mask, 2, 40, 144, 32), chip)


@pytest.mark.parametrize("chip", [SM_90, SM_80], ids=lambda chip: chip.name)
@pytest.mark.parametrize("mask", ["bias", "float32 bias", "turned bias", "bool"])
def test_a_dense_mask_is_staged(mask, chip):
    launch = only_launch(attention(mask, 2, 512, 512)[0], chip)
    assert not loads_from(launch, "x3")


@on_each_chip
def test_a_mask_of_keys_is_loaded_once_by_each_warp(chip):
    graph, _ = attention("padding", 2, 512, 512)
    (config,), loads = configs(graph, chip), loads_from(only_launch(graph, chip), "x3")
    # The first tile's are loaded apart, and the next tile's in the first step and in the loop.
    assert 0 < sum(x.result.type.width for x in loads) <= 3 * lang.cdiv(config.keys, chip.lanes)


def test_a_bias_by_distance_is_worked_out_for_each_diagonal():
    (config,) = configs(attention("alibi", 2, 512, 512)[0])
    assert list(config.staged.parts.lines.values()) == [1]


def test_places_that_follow_the_distance_are_checked_for_each_diagonal():
    launch = only_launch(attention("buckets", 2, 512, 512)[0])
    stores = statements(launch.kernel.body, ir.Store)
    assert 0 < sum(each.memory.name == "fault" for each in stores) <= 27  # 9 in each of 3 places


def unconditional(body):
    """The float32 operations of a loop's every trip, counted by element."""
    counts = dict.fromkeys(Op, 0)
    for each in body:
        if isinstance(each, ir.Compute) and each.result.type.dtype is F32:
            counts[each.op] += each.result.type.width
    return counts


@on_each_chip
@pytest.mark.parametrize("mask", ["none", "causal", "window", "padding", "right padding"])
def test_most_tiles_neither_test_nor_scale_their_scores(mask, chip):
    kernel = passes.plan(attention(mask, 64, 2000, 2000, fed=False)[0], chip).launches[-1].kernel
    loops = (unconditional(each.body) for each in statements(kernel.body, ir.For))
    (counts,) = (each for each in loops if each[Op.EXP2])
    assert counts[Op.FMA] == counts[Op.EXP2] >= 8  # AMD takes a narrow window by 16 keys
    others = counts[Op.MUL] + counts[Op.SUB] + counts[Op.SELECT]  # for rows, and lines
    assert others <= 8 and others < counts[Op.EXP2]


@pytest.mark.parametrize("chip", CHIPS[:3], ids=lambda chip: chip.name)
@pytest.mark.parametrize(
    ("dtype", "first", "last"), [(F16, 0, 60), (BF16, 1e9, 2e9), (F32, -1e3, 1e3)]
)
def test_scores_may_keep_growing_and_be_huge(dtype, first, last, chip):
    graph, feeds = attention("none", 1, 20, 400, 16, dtype)
    feeds["x0"][..., 1:] = 0  # float32 would lose these terms beside the first
    feeds["x0"][..., 0] = np.linspace(-4, 4, 20)
    feeds["x1"][..., 0] = np.linspace(first, last, 400)
    check(graph, feeds, chip)


@pytest.mark.parametrize(("mask", "width"), [("none", 128), ("causal", 128), ("causal", 256)])
def test_long_sequences_have_producers_and_no_spills(mask, width):
    kernel = only_launch(attention(mask, 64, 4096, 4096, width, BF16, fed=False)[0]).kernel
    text = generate([kernel], SM_90)[0].assembly
    assert statements(kernel.body, ir.NamedBarrier)  # the warpgroups take turns
    assert "setmaxnreg" in text and ptxas.assemble(text, "sm_90").spills == 0


@pytest.mark.parametrize("sizes", [(150, 197, 197), (64, 1024, 1024)], ids=["queries", "bias"])
def test_loads_from_a_stage_end_before_it_is_freed(sizes):
    kernel = only_launch(attention("bias", *sizes, fed=False)[0]).kernel
    text = generate([kernel], SM_90)[0].assembly
    order = re.findall(r"ldmatrix|fence\.proxy\.async|mbarrier\.arrive\.", text)
    after_loads = {after for before, after in itertools.pairwise(order) if before == "ldmatrix"}
    assert after_loads == {"ldmatrix", "fence.proxy.async"}


@pytest.mark.gpu
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("sizes", [(40, 640, 640, 64), (36, 500, 500, 128), (150, 197, 197, 64)])
def test_real_sizes_on_the_gpu(mask, sizes):
    check(*attention(mask, *sizes), {"target": "cuda"})
