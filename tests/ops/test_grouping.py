"""Tokens grouped by expert, which makes each projection one batched matrix product."""

from dataclasses import replace

import numpy as np
import pytest

import fusewright as fw
from fusewright import passes
from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.frontend.onnx.model import OnnxModel
from fusewright.fusion import matmul
from fusewright.graph import builder as b
from fusewright.graph.reference import evaluate
from fusewright.kernel import ir
from fusewright.lang import CopyAtom
from fusewright.ops import grouping
from fusewright.ops.experts import PackedExperts, Projection, swiglu, through_experts
from fusewright.ops.grouping import group_by_index
from fusewright.ops.routines.counting_sort import tiles_by_group
from fusewright.runtime.targets import find_target
from fusewright.schedule.cpu.matmul import CpuMatmul
from fusewright.schedule.gpu import products
from fusewright.schedule.gpu.matmul import TiledMatmul
from fusewright.target.chips import named_chip
from fusewright.tools.tolerance import mismatch
from tests.models import workloads
from tests.support import oracle
from tests.support.graph_runner import SM_90, SMALL_GPU, Sketch, configs, groups, run
from tests.support.sweeps import simulator_is_slow

RNG = np.random.default_rng(0)
CHOICES = {
    "spread": RNG.integers(0, 20, (150, 3)),
    "all the last": np.full((64, 2), 19),
    "one": np.array([7]),
    "more than a block's threads": RNG.integers(0, 20, 2500),
    "most tiles": np.repeat(np.arange(20), 9)[:, None],
}


@pytest.mark.parametrize("name", CHOICES)
def test_every_choice_gets_a_slot_of_its_own_in_order(name, target):
    s, chosen, height = Sketch(), CHOICES[name].ravel(), 8
    tiling = tiles_by_group(s.fed(chosen.astype(np.int32)), 20, height)
    got = run(graph := s.graph(*tiling), s.feeds, target)
    assert mismatch(got, evaluate(graph, s.feeds)) is None
    tile_group, slot_choice, slot, used = got.values()
    assert used == sum(-(-np.bincount(chosen) // height)) == slot.max() // height + 1
    assert (tile_group[slot // height] == chosen).all()
    assert (slot_choice.ravel()[slot] == np.arange(len(chosen))).all()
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

    return [projection(2 * inner, hidden)], interleaved_swiglu, projection(hidden, inner)


def dense_experts(s, count, hidden, inner):
    shapes = (inner, hidden), (inner, hidden), (hidden, inner)
    *first, down = (Projection(s.weights(count, *shape, scale=0.1), None) for shape in shapes)
    return first, swiglu, down


def routed(logits, top):
    scores, chosen = b.top_k(logits, top)
    return chosen, b.softmax(scores, -1)


@pytest.fixture
def small_matrices_pay(monkeypatch):
    monkeypatch.setattr(grouping, "_FEWEST_REPEATED_BYTES", 0)


def check_grouped(s, result, target, products):
    graph = group_by_index(plain := s.graph(result))
    assert mismatch(run(graph, s.feeds, target), evaluate(plain, s.feeds)) is None
    assert sum(isinstance(config, TiledMatmul) for config in configs(graph, SMALL_GPU)) == products
    return graph


@pytest.mark.each_once
@pytest.mark.usefixtures("small_matrices_pay")
@pytest.mark.parametrize(
    ("make", "dtype", "tokens"),
    [
        (int4_experts, DType.F16, 70),
        (int4_experts, DType.BF16, 200),
        (dense_experts, DType.F32, 48),
    ],
)
def test_grouping_changes_no_result(make, dtype, tokens, target):
    s = Sketch(dtype)
    experts, x = make(s, 3, 256, 128), s.input(tokens, 256)
    check_grouped(s, through_experts(x, *routed(s.input(tokens, 3), 2), *experts), target, 2)


@pytest.mark.usefixtures("small_matrices_pay")
def test_an_adapter_for_each_token_is_grouped_too(target):
    s = Sketch(DType.F16)
    x, chosen = s.input(2, 60, 1, 128), s.fed(s.rng.integers(-3, 3, (2, 60)))
    down, up = s.input(3, 128, 32) * 0.1, s.input(3, 32, 128)
    change = b.matmul(b.matmul(x, b.gather(down, chosen)), b.gather(up, chosen))
    graph = check_grouped(s, x + change, target, 2)
    s.feeds["x1"][1, 7] = 3
    with pytest.raises(fw.FusewrightError, match="out of range"):
        np.asarray(run(graph, s.feeds, target)["y0"])


@pytest.mark.usefixtures("small_matrices_pay")
def test_one_sum_over_choices_and_columns_is_grouped(target):
    s = Sketch(DType.F16)
    x, chosen = s.input(60, 2, 64), s.fed(s.rng.integers(0, 4, (60, 2)))
    result = b.einsum("tkri,tki->tr", b.gather(s.weights(4, 96, 64), chosen), x)
    check_grouped(s, result, target, 1)


@pytest.mark.usefixtures("small_matrices_pay")
def test_a_matrix_that_many_vectors_share_already_is_left_alone():
    s = Sketch(DType.F16)
    matrices = b.gather(s.weights(2, 64, 64), s.unfed(100, dtype=DType.I32))
    graph = s.graph(b.matmul(s.unfed(100, 32, 64), matrices))
    assert group_by_index(graph) is graph


@pytest.mark.usefixtures("small_matrices_pay")
@pytest.mark.parametrize("spelling", ["qmoe", "standard"])
def test_the_number_of_tokens_may_vary(spelling):
    sizes = {"experts": 4, "top": 2, "hidden": 128, "inner": 64, "dtype": np.float32}
    fixed, _ = workloads.moe(spelling, tokens=60, **sizes)
    if spelling == "qmoe":
        for value in (*fixed.graph.input, *fixed.graph.output):
            value.type.tensor_type.shape.dim[0].dim_param = "tokens"
    program = fw.compile(fixed, "cpu")
    for tokens in (60, 70, 50, 3, 100) if spelling == "qmoe" else (60,):
        feeds = {"x": RNG.standard_normal((tokens, 128), np.float32)}
        assert oracle.mismatch(program.run(feeds), oracle.expected(fixed, feeds)) is None
        assert (len(program.kernels) > 4) == (tokens > 3)


@pytest.fixture
def small_experts_stream(monkeypatch):
    monkeypatch.setattr(grouping, "_FEWEST_STREAMED_BYTES", 0)
    for module in (matmul, products):
        monkeypatch.setattr(module, "LARGE_MATRIX", 1 << 14)


def small_layer(tokens, make=int4_experts):
    """Its router has ties, zeros of both signs and an infinity."""
    s = Sketch(DType.F16)
    logits = s.rng.integers(-2, 3, (tokens, 6)).astype(np.float16) * s.rng.choice([-1, 1], 6)
    logits[0, 0] = -np.inf
    routes = routed(s.fed(logits.astype(np.float16)), 2)
    return s, through_experts(s.input(tokens, 256), *routes, *make(s, 6, 256, 128))


@pytest.mark.each_once
@pytest.mark.usefixtures("small_experts_stream")
@pytest.mark.parametrize("make", [int4_experts, dense_experts])
@pytest.mark.parametrize("tokens", [3, 5, 40])
def test_a_gpu_groups_few_tokens_too(tokens, make, target):
    s, result = small_layer(tokens, make)
    s.check(target, result)
    launches = passes.plan(s.graph(result), SM_90).launches
    assert [each.kernel.name for each in launches].count("rank_and_sort") == 1
    assert sum("is_persistent=True" in each.config for each in launches) == 2


@pytest.mark.usefixtures("small_experts_stream")
@pytest.mark.parametrize("chip", ["sm_80", "gfx942", "gfx1201"])
def test_chips_without_warp_roles_group_too(chip):
    s, result = small_layer(9)
    s.check(replace(named_chip(chip), processors=2), result)


def layer(tokens, hidden):
    s = Sketch(DType.F16)
    experts, x = int4_experts(s, 32, hidden, hidden), s.unfed(tokens, hidden)
    return group_by_index(s.graph(through_experts(x, *routed(s.unfed(tokens, 32), 4), *experts)))


@pytest.mark.parametrize("tokens", [2, 32, 2048])
def test_tokens_through_large_experts_make_two_products_of_narrow_weights(tokens):
    graph = layer(tokens, 2880)
    products = [config for config in configs(graph) if isinstance(config, TiledMatmul)]
    assert len(products) == 2
    for each in products:
        assert each.product.is_narrow and each.product.matmul.is_needed and each.producers
        assert all(x.atom is not CopyAtom.VECTOR for x in each.stagings.values())
    on_cpu = configs(graph, find_target("cpu").chip)
    assert sum(isinstance(config, CpuMatmul) for config in on_cpu) == 2 * (tokens > 2)
    slots = products[0].product.matmul.batch.size * products[0].product.matmul.column.size
    sizes = (group.buffer.size for group in groups(graph, SM_90) if hasattr(group, "buffer"))
    assert max(sizes) == slots * 2880


def test_the_weighted_sum_finds_its_slots_before_the_wait():
    *_, last = passes.plan(layer(4, 2880), SM_90).launches
    kinds = [type(each) for each in ir.walk(last.kernel.body)]
    wait = kinds.index(ir.GridDependencyWait)
    assert ir.Load in kinds[:wait] and kinds[wait:].count(ir.Load) <= 2 * 4


@pytest.mark.parametrize("is_attention", [False, True])
def test_pages_of_keys_are_not_taken_for_experts(is_attention):
    s = Sketch(DType.F16)
    keys = b.gather(s.unfed(256, 64, 128), s.unfed(64, 32, dtype=DType.I32), 0)
    scores = b.matmul(s.unfed(64, 8, 128), b.transpose(b.reshape(keys, (64, -1, 128)), [0, 2, 1]))
    graph = s.graph(b.softmax(scores, -1) if is_attention else scores)
    assert (group_by_index(graph, SM_90) is graph) == is_attention


@pytest.mark.parametrize(("tokens", "hidden"), [(1, 2880), (256, 128)])
def test_one_token_or_small_experts_are_not_grouped(tokens, hidden):
    graph = layer(tokens, hidden)
    assert len(groups(graph)) <= 3
    assert not any(isinstance(config, TiledMatmul) for config in configs(graph))


@simulator_is_slow
@pytest.mark.usefixtures("small_experts_stream")
def test_one_saved_plan_groups_any_number_of_tokens_on_a_gpu(target, tmp_path):
    model, _ = workloads.moe(tokens=9, experts=6, top=2, hidden=256, inner=128)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "tokens"
    fw.compile(model, **target, shapes={"x": ((2, 39), 256)}).save(tmp_path / "experts.fw")
    program = fw.load(tmp_path / "experts.fw")
    for tokens in (2, 7, 39):
        feeds = {"x": np.random.default_rng(tokens).standard_normal((tokens, 256), np.float32)}
        feeds = {"x": feeds["x"].astype(np.float16)}
        want = evaluate(OnnxModel(model).graph({"x": (tokens, 256)}), feeds)
        assert mismatch(program.run(feeds), want) is None
    is_sorted = any(each.name == "sort_by_group" for each in program.kernels)
    assert is_sorted == (target["target"] != "cpu")


def test_the_variance_of_rolled_rows_is_no_product_to_group():
    s = Sketch(DType.F16)
    rolled = b.gather(s.unfed(8, 56, 56, 96), s.unfed(56, dtype=DType.I64), 2)
    rows = b.reshape(rolled, (8, 56 * 56, 96))
    graph = s.graph(b.reduce(Op.ADD, rows * rows, -1))
    assert group_by_index(graph) is graph
