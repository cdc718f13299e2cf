import random

import numpy as np
import pytest

import fusewright as fw
from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.attention import find_attention
from fusewright.graph import builder as b
from fusewright.graph.builder.tensor import positions
from fusewright.schedule.gpu.attention import TiledAttention
from fusewright.target.chips import named_chip
from fusewright.target.compile import generate
from tests.support import oracle, ptxas
from tests.support.graph_runner import (
    SM_80,
    SM_90,
    Sketch,
    check,
    check_config,
    configs,
    groups,
    only_launch,
    run,
)
from tests.support.onnx_runner import one_node

F16, BF16, F32 = DType.F16, DType.BF16, DType.F32


def scores_of(q, k):
    return b.matmul(q, b.move_axis(k, -1, -2))


def additive(s, keep, low=-np.inf):
    return b.constant(np.where(keep, 0, low).astype(s.dtype.numpy))


def causal(scores):
    rows, keys = scores.shape[-2:]
    return np.tri(rows, keys, keys - rows, dtype=bool)


def guarded(shares):
    return b.where(b.apply(Op.NE, shares, shares), 0, shares)


def window(x):
    return causal(x) & ~np.tri(*x.shape[-2:], x.shape[-1] - x.shape[-2] - 70, dtype=bool)


SPELLINGS = {
    "plain": lambda s, q, k: b.softmax(scores_of(q, k) * 0.125, -1),
    "divided": lambda s, q, k: b.softmax(scores_of(q, k) / 8, -1),
    "odd temperature": lambda s, q, k: b.softmax(
        (x := scores_of(q, k).cast(F32) / 7.3) + s.input(x.shape[-1]).cast(F32), -1
    ).cast(s.dtype),
    "split scale": lambda s, q, k: b.softmax(scores_of(q * 0.35, k * 0.35), -1),
    "float32 softmax": lambda s, q, k: b.softmax(scores_of(q, k).cast(F32) / 8, -1).cast(s.dtype),
    "softcap": lambda s, q, k: b.softmax(b.apply(Op.TANH, scores_of(q, k) / 40) * 5, -1),
    "fed bias": lambda s, q, k: b.softmax((x := scores_of(q, k) / 8) + s.input(*x.shape[1:]), -1),
    "padding": lambda s, q, k: b.softmax(
        b.where(s.fed(np.arange(k.shape[-2]) % 3 > 0), scores_of(q, k) / 8, -np.inf), -1
    ),
    "dense causal": lambda s, q, k: guarded(
        b.softmax((x := scores_of(q, k) / 8) + additive(s, causal(x), -65504), -1)
    ),
    "selected causal": lambda s, q, k: b.softmax(
        b.where(b.constant(causal(x := scores_of(q, k) / 8)), x, -np.inf), -1
    ),
    "window": lambda s, q, k: b.softmax((x := scores_of(q, k) / 8) + additive(s, window(x)), -1),
}


def attention(spelling, rows=70, keys=150, depth=64, width=64, dtype=F16, heads=2):
    s = Sketch(dtype)
    q, k, v = (s.input(1, heads, *each) for each in [(rows, depth), (keys, depth), (keys, width)])
    return s.graph(b.matmul(SPELLINGS[spelling](s, q, k), v)), s.feeds


def only_attention(graph):
    (group,) = groups(graph)
    return find_attention(group.nest)


@pytest.mark.each_once
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_is_one_kernel(spelling, target):
    graph, feeds = attention(spelling)
    assert len(check(graph, feeds, target).plan.launches) == 1
    assert isinstance(configs(graph)[0], TiledAttention)


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize("sizes", [(1, 300, 128, 128), (33, 37, 20, 37), (130, 130, 80, 256)])
def test_any_size_and_type(sizes, dtype, target):
    assert len(check(*attention("selected causal", *sizes, dtype), target).plan.launches) == 1


@pytest.mark.parametrize("chip", [SM_90, SM_80], ids=lambda chip: chip.name)
@pytest.mark.parametrize("seed", range(6))
def test_every_config_is_right(seed, chip):
    rng = random.Random(seed)
    spelling = rng.choice(["plain", "window", "dense causal"])
    graph, feeds = attention(spelling, rng.choice([40, 200]), 400, heads=1)
    _, report = check_config(graph, feeds, chip, rng.choice)
    assert report.bank_conflicts == {}


@pytest.mark.parametrize(
    ("spelling", "band"),
    [("dense causal", (None, 80)), ("selected causal", (None, 80)), ("window", (11, 80))],
)
def test_a_constant_mask_is_seen_to_be_a_band(spelling, band):
    found = only_attention(attention(spelling)[0]).band
    edges = (found.firsts, found.lasts)
    assert tuple(int(each[0].base) if each else None for each in edges) == band
    assert all(edge.slope == 1 for each in edges for edge in each)


@pytest.mark.parametrize(("rows", "keys"), [(1, 5), (8, 8)])
def test_a_few_keys_are_one_kernel_too(rows, keys, target):
    assert len(check(*attention("plain", rows, keys), target).plan.launches) == 1


def _divisions(graph):
    score = only_attention(graph).score
    return sum(isinstance(node, e.Apply) and node.op is Op.DIV for node in e.walk(score))


@pytest.mark.parametrize("dtype", [F32, F16])
@pytest.mark.parametrize("spelling", ["odd temperature", "softcap", "fed bias"])
def test_a_temperature_is_a_factor(spelling, dtype):
    assert _divisions(attention(spelling, dtype=dtype)[0]) == 0


def test_a_division_under_a_floor_stays_exact(target):
    s = Sketch(F32)
    q, k, v = (s.input(1, 2, 70, 64) for _ in range(3))
    steps = s.fed(np.arange(70, dtype=np.float32) % 3 * 41)  # 41 * (1 / 41) is below 1
    graph = s.graph(b.matmul(b.softmax(scores_of(q, k) / 7 + b.floor(steps / 41), -1), v))
    assert _divisions(graph) == 1
    check(graph, s.feeds, target)


def test_rows_that_a_mask_hides_may_be_zeroed_as_in_onnxs_function(target):
    s = Sketch(F16)
    q, k, v = (s.input(2, 40, 32) for _ in range(3))
    bias = s.fed(np.where(np.tri(40, k=-3), 0, -np.inf).astype(np.float16))
    is_hidden = b.reduce(Op.MAX, bias, -1, keep=True).equals(-np.inf)
    shares = b.where(is_hidden, 0, b.softmax(scores_of(q, k) / 6 + bias, -1))
    graph = s.graph(b.matmul(shares, v))
    hidden, attending = groups(graph)
    assert hidden.buffer.size == 40 and find_attention(attending.nest)
    check(graph, s.feeds, target)


def test_the_division_may_follow_the_product(target):
    s = Sketch(F16)
    q, k, v = (s.input(2, 40, 32) for _ in range(3))
    scores = scores_of(q, k) / 6
    weights = b.apply(Op.EXP, scores - b.reduce(Op.MAX, scores, -1, keep=True))
    graph = s.graph(b.matmul(weights, v) / b.reduce(Op.ADD, weights, -1, keep=True))
    assert only_attention(graph)
    check(graph, s.feeds, target)


def test_a_sink_may_be_appended_to_the_scores(target):
    """As transformers spells it. The sink takes all of a row that has no key."""
    s = Sketch(F32)
    q, k, v = (s.input(2, 40, 32) for _ in range(3))
    keep, sinks = np.tri(40, k=-1, dtype=bool), s.normal(2, 1, 1, scale=3).repeat(40, 1)
    joined = b.concat([b.where(s.fed(keep), scores_of(q, k) / 6, -np.inf), s.fed(sinks)], -1)
    shares = b.softmax(joined - b.reduce(Op.MAX, joined, -1, keep=True), -1)
    graph = s.graph(b.matmul(b.slice_axis(shares, -1, 0, -1), v))
    scores = np.where(keep, s.feeds["x0"] @ s.feeds["x1"].swapaxes(1, 2) / 6, -np.inf)
    powers = np.exp(np.concatenate([scores, sinks], -1))
    want = powers / powers.sum(-1, keepdims=True)
    assert only_attention(graph)
    assert not oracle.mismatch(run(graph, s.feeds, target), {"y0": want[..., :-1] @ s.feeds["x2"]})
    assert not oracle.mismatch(run(s.graph(shares), s.feeds, target), {"y0": want})


def test_a_wide_head_fits_a_small_shared_memory():
    chip, (graph, feeds) = named_chip("gfx942"), attention("plain", 20, 70, 256, 256, heads=1)
    assert isinstance(configs(graph, chip)[0], TiledAttention)
    check(graph, feeds, chip)


def test_masked_tiles_are_not_read(target):
    graph, feeds = attention("selected causal", 512, 512, heads=1)
    feeds["x2"][:, :, 384:] = np.nan
    assert np.isfinite(run(graph, feeds, target)["y0"][:, :, :192]).all()


def over_a_cache(s, rows, capacity, start, window=None):
    """Queries at a position that arrives at run time, over a cache that is NaN far past it."""
    q, k, v = s.input(2, rows, 64), s.input(2, capacity, 64), s.input(2, capacity, 64)
    at = b.position(s.fed(np.array(start, np.int32)), capacity - rows + 1)
    behind = positions([rows, capacity], 0) + at - positions([rows, capacity], 1)
    keep = behind >= 0 if window is None else (behind >= 0) & (behind < window)
    return b.matmul(b.softmax(b.where(keep, scores_of(q, k) / 8, -np.inf), -1), v)


@pytest.mark.parametrize("window", [None, 128])
@pytest.mark.parametrize(("rows", "start"), [(1, 0), (1, 700), (1, 2047), (70, 130)])
def test_a_position_from_data_bounds_the_keys_that_are_read(rows, start, window, target):
    s = Sketch(F16)
    graph = s.graph(over_a_cache(s, rows, 2048, start, window))
    want = check(graph, s.feeds, target)
    before = fw.Program(want).run(s.feeds)["y0"]
    s.feeds["x2"][:, start + rows + 320 :] = np.nan
    s.feeds["x2"][:, : max(0, start - (window or start) - 128)] = np.nan
    assert fw.Program(want).run(s.feeds)["y0"].tobytes() == before.tobytes()


def test_few_queries_split_a_long_cache_but_not_a_window():
    for window, is_split in ((None, True), (128, False)):
        s = Sketch(F16)
        (config,) = configs(s.graph(over_a_cache(s, 1, 4096, 0, window)))
        assert (config.splits > 1) == is_split


def test_a_finite_mask_is_no_band_beside_a_mask_from_data():
    s = Sketch(F16)
    q, k, v = (s.input(2, 70, 64) for _ in range(3))
    scores = scores_of(q, k)
    shares = b.softmax(scores + additive(s, causal(scores), -65504) + s.input(70), -1)
    assert not only_attention(s.graph(b.matmul(shares, v))).band


@pytest.mark.parametrize("guard", [False, True])
def test_a_row_with_no_key_is_nan_unless_the_model_guards_it(guard, target):
    s = Sketch(F16)
    q, k, v = (s.input(2, 200, 32) for _ in range(3))
    keep = s.rng.random((200, 200)) < 0.5
    keep[3], keep[5, :150] = False, False
    shares = b.softmax(b.where(s.fed(keep), scores_of(q, k) / 8, -np.inf), -1)
    result = b.matmul(guarded(shares) if guard else shares, v)
    assert len(s.check(target, result).plan.launches) == 1


@pytest.mark.parametrize("rows", [1, 40])
def test_grouped_heads_and_views_around_it(rows, target):
    s = Sketch(F16)
    q = b.transpose(b.reshape(s.input(rows, 256), [rows, 8, 32]), [1, 0, 2])
    k, v = (b.repeat(s.input(2, 90, 32), 0, 4, 8) for _ in range(2))
    mixed = b.matmul(b.softmax(scores_of(q, k) / 6, -1), v)
    merged = b.reshape(b.transpose(mixed, [1, 0, 2]), [rows, 256]) + s.weights(256)
    assert len(s.check(target, merged).plan.launches) == 1


def test_projections_before_and_after_are_kernels_of_their_own(target):
    """On a GPU, the three before it share a launch."""
    s = Sketch(F16)
    x = s.input(70, 64)
    q, k, v = (b.matmul(x, s.weights(64, 64, scale=0.1)) for _ in range(3))
    result = b.matmul(b.matmul(b.softmax(scores_of(q, k), -1), v), s.weights(64, 64))
    assert len(s.check(target, result).plan.launches) == 3 + 2 * (target["target"] == "cpu")


def test_shares_that_are_an_output_are_stored(target):
    s = Sketch(F16)
    q, k, v = (s.input(2, 70, 32) for _ in range(3))
    shares = b.softmax(scores_of(q, k) / 6, -1)
    assert len(s.check(target, b.matmul(shares, v), shares).plan.launches) == 3


def test_a_softmax_that_is_changed_before_its_product_is_no_attention(target):
    s = Sketch(F16)
    q, k, v = (s.input(2, 70, 32) for _ in range(3))
    shares = b.apply(Op.SQRT, b.softmax(scores_of(q, k) / 6, -1))
    result = b.matmul(shares, v)
    s.check(target, result)
    assert not any(find_attention(group.nest) for group in groups(s.graph(result)))


@pytest.mark.parametrize("is_causal", [0, 1])
def test_the_operator(is_causal, target):
    s = Sketch(F16)
    inputs = (s.normal(1, heads, 70, 64) for heads in (4, 2, 2))
    model, feeds = one_node("Attention", *inputs, opset=23, fed=3, is_causal=is_causal)
    program = fw.compile(model, **target)
    assert oracle.mismatch(program.run(feeds), oracle.expected(model, feeds)) is None
    assert len(program.kernels) == 1


def test_a_long_head_runs_on_group_products_without_spills():
    s = Sketch(BF16)
    q, k, v = (s.unfed(64, 8192, 128) for _ in range(3))
    kernel = only_launch(s.graph(b.matmul(b.softmax(scores_of(q, k) / 11, -1), v))).kernel
    text = generate([kernel], SM_90)[0].assembly
    assert "wgmma" in text and ptxas.assemble(text, "sm_90").spills == 0


@pytest.mark.parametrize(("depth", "operand"), [(8, F32), (16, F16)])
def test_a_head_that_fills_no_instruction_keeps_its_weights_in_float32(depth, operand):
    (config,) = configs(attention("plain", depth=depth)[0])
    assert config.atom.warp.operand is operand
