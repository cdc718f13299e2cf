"""Tokens grouped by expert, which makes each projection one batched matrix product."""

import numpy as np
import pytest

from fusewright.core.dtypes import DType
from fusewright.graph import builder as b
from fusewright.graph.grouping import tiles_by_group
from fusewright.graph.reference import evaluate
from fusewright.lang import CopyAtom
from fusewright.ops.experts import Experts, PackedExperts, Projection, swiglu
from fusewright.runtime.targets import find_target
from fusewright.schedule.cpu.matmul import CpuMatmul
from fusewright.schedule.gpu.matmul import TiledMatmul
from fusewright.tools.tolerance import mismatch
from tests.support.graph_runner import SM_90, Sketch, configs, groups, run

RNG = np.random.default_rng(0)
CHOICES = {
    "spread": RNG.integers(0, 20, (150, 3)),
    "all the last": np.full((64, 2), 19),
    "most tiles": np.repeat(np.arange(20), 9)[:, None],
}


@pytest.mark.parametrize("name", CHOICES)
def test_every_choice_gets_a_slot_of_its_own_in_order(name, target):
    s, chosen, height = Sketch(), CHOICES[name], 8
    tiling = tiles_by_group(s.fed(chosen), 20, height)
    graph = s.graph(tiling.tile_group, tiling.slot_row, tiling.slot)
    tile_group, slot_row, slot = run(graph, s.feeds, target).values()
    assert (tile_group[slot // height] == chosen).all()
    assert (slot_row.ravel()[slot] == np.arange(len(chosen))[:, None]).all()
    assert (np.diff(slot.ravel()[np.argsort(chosen, None, "stable")]) > 0).all()
    assert 0 <= tile_group.min() <= tile_group.max() < 20


def interleaved_swiglu(both):
    return swiglu(*(b.slice_axis(both, -1, first, None, 2) for first in (0, 1)), 1.702, 1, 7)


def int4_experts(s, count, hidden, inner):
    def projection(rows, columns):
        packed = np.empty((count, rows, columns // 2), np.uint8)
        scales = np.empty((count, rows, columns // 32), s.dtype.numpy)
        filled = min(rows, 256)  # experts of real sizes are only planned
        packed[:, :filled] = s.rng.integers(0, 256, packed[:, :filled].shape, np.uint8)
        scales[:, :filled] = s.normal(*scales[:, :filled].shape, scale=0.02)
        scales[:, filled:] = 0
        weights = PackedExperts(b.constant(packed), 4, columns, 32, b.constant(scales), None)
        return Projection(weights, s.weights(count, rows))

    return Experts([projection(2 * inner, hidden)], interleaved_swiglu, projection(hidden, inner))


def dense_experts(s, count, hidden, inner):
    shapes = (inner, hidden), (inner, hidden), (hidden, inner)
    *first, down = (Projection(s.weights(count, *shape, scale=0.1), None) for shape in shapes)
    return Experts(first, swiglu, down)


def routed(logits, top):
    scores, chosen = b.top_k(logits, top)
    return chosen, b.softmax(scores, -1)


@pytest.mark.parametrize(
    ("make", "dtype", "height"),
    [
        (int4_experts, DType.F16, 64),
        (int4_experts, DType.BF16, 128),
        (dense_experts, DType.F32, 32),
    ],
)
def test_grouping_changes_no_result(make, dtype, height, target):
    s = Sketch(dtype)
    experts, arguments = make(s, 3, 256, 128), (s.input(70, 256), *routed(s.input(70, 3), 2))
    graph = s.graph(experts.grouped(*arguments, height))
    want = evaluate(s.graph(experts.per_token(*arguments)), s.feeds)
    assert mismatch(run(graph, s.feeds, target), want) is None
    assert sum(isinstance(config, TiledMatmul) for config in configs(graph)) == 2


def layer(tokens, hidden):
    s = Sketch(DType.F16)
    experts, x = int4_experts(s, 32, hidden, hidden), s.unfed(tokens, hidden)
    return s.graph(experts(x, *routed(s.unfed(tokens, 32), 4)))


@pytest.mark.parametrize("tokens", [48, 2048])
def test_many_tokens_through_large_experts_make_two_matrix_products(tokens):
    graph = layer(tokens, 2880)
    products = [config for config in configs(graph) if isinstance(config, TiledMatmul)]
    assert len(products) == 2
    for product in products:
        for (side, _), staging in product.stagings.items():
            assert staging.atom is not CopyAtom.VECTOR
            assert [leaf.fetch.dtype for leaf in staging.leaves] == [(DType.U8, DType.F16)[side]]
    on_cpu = configs(graph, find_target("cpu").chip)
    assert sum(isinstance(config, CpuMatmul) for config in on_cpu) == 2
    slots = products[0].product.matmul.batch.size * products[0].product.matmul.column.size
    assert max(group.buffer.size for group in groups(graph, SM_90)) == slots * 2880


@pytest.mark.parametrize(("tokens", "hidden"), [(47, 2880), (256, 128)])
def test_few_tokens_or_small_experts_are_not_grouped(tokens, hidden):
    graph = layer(tokens, hidden)
    assert len(groups(graph)) <= 3
    assert not any(isinstance(config, TiledMatmul) for config in configs(graph))
