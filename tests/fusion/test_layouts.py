"""Tensors between convolutions lie channels last, whichever way a model's own do."""

from dataclasses import replace

import numpy as np
import pytest

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.fusion import expr as e
from fusewright.fusion.buffer import Role
from fusewright.graph import builder as b
from fusewright.ops import activations as f
from fusewright.ops.norms import group_norm, standardize
from fusewright.ops.resampling import LINEAR, interpolate
from fusewright.ops.transposed import Spread, convolve_transposed
from fusewright.ops.windows import average_pool, convolve, max_pool
from fusewright.schedule.gpu.matmul import TiledMatmul
from fusewright.target.chips import named_chip
from tests.models.building import ModelBuilder
from tests.support import oracle
from tests.support.graph_runner import SM_90, Sketch, check, configs, groups
from tests.support.one_plan import OnePlan
from tests.support.windows import channels_first, windows

F16, LAST = DType.F16, (0, 2, 3, 1)
COPY = "a convolution wants its channels together"
# With one processor, small convolutions are worth what large ones are on a real chip.
TINY = replace(SM_90, processors=1)


def conv(s, x, filters, taps=3, *, groups=1, given=False, **options):
    shape = filters, x.shape[1] // groups, taps, taps
    weights = s.normal(*shape, scale=np.prod(shape[1:]) ** -0.5)
    weights = s.fed(weights) if given else b.constant(weights)
    return convolve(x, weights, windows(x.shape[2:], taps, **options), groups)


def residual(s, x):
    x = max_pool(f.relu(conv(s, x, 32, stride=2)), windows((8, 8), 3))
    inner = f.relu(conv(s, f.relu(conv(s, x, 24, 1)), 24))
    return conv(s, f.relu(conv(s, inner, 32, 1) + x), 24)


def inverted(s, x):
    x = conv(s, f.swish(conv(s, x, 24, stride=2)), 48, 1)
    x = f.swish(conv(s, x, 48, groups=48))
    gate = f.sigmoid(conv(s, f.swish(conv(s, b.mean(x, [2, 3], keep=True), 12, 1)), 48, 1))
    return conv(s, conv(s, x * gate, 24, 1), 24)


def skipping(s, x):
    top = conv(s, x, 24)
    low = conv(s, f.swish(group_norm(top, 4, 1e-5, None, None).value), 24, stride=2)
    return conv(s, b.concat([top, b.repeat(b.repeat(low, 2, 2, 16), 3, 2, 16)], 1), 24)


def resizing(s, x):
    x = conv(s, conv(s, x, 24), 24, stride=2)
    for axis in (2, 3):
        x = interpolate(x, axis, b.arange(16, DType.F32, -0.25, 0.5), LINEAR)
    return conv(s, conv(s, x, 24), 24)


NETWORKS = [residual, inverted, skipping, resizing]


def images(graph, chip=TINY):
    """The groups that store one between kernels."""
    found = (each for each in groups(graph, chip) if each.buffer.role is Role.TEMPORARY)
    return [each for each in found if each.holds and {*each.holds.shape[2:]} & {8, 16}]


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("is_last", [False, True])
def test_channels_stay_last_from_the_first_convolution_to_the_last(network, is_last):
    s = Sketch(F16)
    x = channels_first(s.input(2, 16, 16, 8)) if is_last else s.input(2, 8, 16, 16)
    found = images(s.graph(network(s, x)))
    assert len(found) >= 4 and {each.order.places for each in found} == {LAST}
    assert sum(each.reason == COPY for each in found) == (not is_last)


@pytest.mark.each_once
@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("chip", ["cpu", "sm_90", "gfx942", "gfx1100"])
def test_results(network, chip):
    s = Sketch(F16)
    on = {"target": chip} if chip == "cpu" else replace(named_chip(chip), processors=1)
    s.check(on, network(s, s.input(1, 3, 16, 16)))


@pytest.mark.parametrize("given", [False, True])
def test_a_stem_s_three_channels_become_four(given):
    s = Sketch(F16)
    graph = s.graph(conv(s, s.input(1, 3, 32, 32), 32, 7, stride=2, given=given))
    assert [each.order.zeros for each in groups(graph, TINY)[:-1]] == [1] * (1 + given)
    stem = configs(graph, TINY)[-1]
    assert stem.product.matmul.depth.size == 7 * 7 * 4
    assert all(each.is_direct for each in stem.stagings.values())
    check(graph, s.feeds, TINY)


def test_channels_that_a_slice_leaves_out_are_not_taken_for_padding():
    s = Sketch(F16)
    x, w = s.input(1, 3, 24, 24), s.input(32, 3, 3, 3)
    whole = convolve(x, w, windows((24, 24), 3))
    part = convolve(*(b.slice_axis(each, 1, 0, 2) for each in (x, w)), windows((24, 24), 3))
    s.check(TINY, whole, part)


def test_patches_that_lie_in_whole_rows_are_read_in_place():
    s = Sketch(F16)
    y = conv(s, s.input(8, 3, 224, 224), 96, 16, stride=16, padding=0, given=True)
    assert len(groups(s.graph(y))) == 1


@pytest.mark.parametrize(("side", "copies"), [(6, 0), (56, 2)])
def test_inputs_and_weights_are_copied_only_where_that_pays(side, copies):
    s = Sketch(F16)
    found = groups(s.graph(conv(s, s.input(2, 64, side, side), 64, given=True)))
    assert [each.reason for each in found[:-1]] == [COPY] * copies


def test_weights_whose_channels_lie_last_are_read_in_place():
    s = Sketch(F16)
    x, w = (channels_first(s.unfed(*shape)) for shape in [(8, 28, 28, 128), (128, 3, 3, 128)])
    (config,) = configs(s.graph(convolve(x, w, windows((28, 28), 3))))
    assert {each.atom for each in config.stagings.values()} == {lang.CopyAtom.TILE}


def test_a_product_over_a_flattened_image_keeps_it_as_it_is():
    s = Sketch(F16)
    y = conv(s, conv(s, s.input(32, 8, 8, 8), 24), 24)
    first, second = images(s.graph(b.matmul(b.reshape(y, (32, -1)), s.weights(24 * 64, 64))))[-2:]
    assert first.order.places == LAST and second.order is None


@pytest.mark.parametrize("chip", [TINY, {"target": "cpu"}], ids=["sm_90", "cpu"])
def test_a_reshape_that_merges_channels_with_pixels_changes_nothing(chip):
    """That is how a group norm is exported."""
    s = Sketch(F16)
    x = conv(s, conv(s, s.input(2, 8, 8, 8), 32), 32)
    y = standardize(f.relu(b.reshape(x, (2, 4, -1))), -1, 1e-5).value
    graph = s.graph(conv(s, f.swish(b.reshape(y, x.shape)), 32))
    products = [each for each in configs(graph, TINY) if isinstance(each, TiledMatmul)]
    assert len(products) == 3
    assert all(x.is_direct for each in products for x in each.stagings.values())
    check(graph, s.feeds, chip)


def test_a_routine_gets_its_argument_in_row_major_order():
    s = Sketch()
    y = conv(s, conv(s, s.input(1, 8, 8, 8), 24), 24)
    s.check(TINY, b.top_k(b.reshape(y, (1, -1)), 1100)[0], conv(s, y, 24))


@pytest.mark.parametrize("network", NETWORKS)
def test_padding_is_never_stored(network):
    s = Sketch(F16)
    found = groups(s.graph(network(s, s.input(2, 8, 16, 16))), TINY)
    assert not any({*each.buffer.shape} & {9, 10, 17, 18} for each in found)


def test_a_gate_is_worked_out_once_for_each_channel():
    s = Sketch(F16)
    graph = s.graph(inverted(s, s.input(8, 8, 16, 16)))
    for each in images(graph):
        loops = [node for node in e.walk(each.nest.value) if isinstance(node, e.Loop)]
        assert all(loop.free == set(each.nest.axes) for loop in loops)
    products = [each for each in configs(graph, TINY) if isinstance(each, TiledMatmul)]
    assert all(x.is_direct for each in products for x in each.stagings.values())


@pytest.mark.parametrize(("taps", "before"), [(4, 1), (3, 1), (2, 0)])
def test_a_transposed_convolution_stages_whole_vectors(taps, before):
    s = Sketch(F16)
    spreads = [Spread(taps, 2, 1, before, 16)] * 2
    w = s.fed(s.normal(64, 32, taps, taps, scale=0.1))
    graph = s.graph(convolve_transposed(s.input(1, 64, 8, 8), w, spreads))
    products = [each for each in configs(graph, TINY) if isinstance(each, TiledMatmul)]
    assert products and all(x.is_direct for each in products for x in each.stagings.values())
    assert all(each.product.matmul.batch.size == 1 for each in products)
    check(graph, s.feeds, TINY)


@pytest.mark.parametrize("simulate", [False, True])
def test_an_image_s_extents_may_vary(simulate):
    m = ModelBuilder(np.float16, 0)
    y = m.op("Conv", m.input("x", 1, 3, 9, 9), m.normal(64, 3, 3, 3) / 4, pads=[1] * 4)
    y = m.op("Conv", m.op("Relu", y), m.normal(24, 64, 3, 3) / 16, pads=[1] * 4, strides=[2, 2])
    model, _ = m.finish(y, None, None, None, None)
    for dimension, name in zip(
        model.graph.input[0].type.tensor_type.shape.dim, "nchw", strict=True
    ):
        if name != "c":
            dimension.dim_param = name
    likely = {"n": 4, "h": 96, "w": 96}
    plan = OnePlan(model, likely, "sm_90" if simulate else "cpu", simulate)
    stored = (x for each in plan.compiled.plan.launches for x in each.arguments)
    assert any(each.role is Role.TEMPORARY and each.shape[3:] == (64,) for each in stored)
    feeds = {"x": m.normal(2, 3, 7, 10)}
    got = plan.run(feeds, {"n": 2, "h": 7, "w": 10})
    assert oracle.mismatch(got, oracle.expected(model, feeds)) is None


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F16, DType.BF16, DType.F32])
def test_at_a_real_size(dtype):
    s = Sketch(dtype)
    x = f.relu(conv(s, s.input(2, 3, 97, 131), 96, 7, stride=2, given=True))
    s.check({"target": "cuda"}, conv(s, f.relu(conv(s, x, 64, given=True)), 40, dilation=2))


def test_a_pool_is_not_folded_into_a_large_product():
    s = Sketch(F16)
    y = conv(s, s.unfed(16, 256, 14, 14), 128, 1)
    product, _ = configs(s.graph(average_pool(y, windows((14, 14), 2, 2, padding=0), False)))
    assert product.product.matmul.depth.size == 256


def test_a_product_reads_normed_embeddings_as_plain_loads():
    s = Sketch(F16)
    rows = b.gather(s.unfed(1000, 512), s.unfed(1024, dtype=DType.I64))
    normed = standardize(rows, -1, 1e-6, centre=False).value * s.unfed(512)
    *_, product = configs(s.graph(b.matmul(normed, s.unfed(512, 512))))
    assert all(each.is_direct for each in product.stagings.values())
