"""Convolutions and pools on the CPU, on images whose channels lie last."""

from dataclasses import replace

import numpy as np
import pytest

import fusewright as fw
from fusewright import passes
from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.graph import builder as b
from fusewright.kernel import ir
from fusewright.ops.activations import gelu
from fusewright.ops.windows import Window, average_pool, convolve, max_pool
from fusewright.schedule.cpu.matmul import CpuMatmul
from fusewright.schedule.cpu.pixels import Pixels
from fusewright.session.program import executable_of
from fusewright.target.compile import generate
from tests.models.building import model_of
from tests.support import oracle
from tests.support.cpu_chips import AVX2, AVX512, NEON, TARGETS, check
from tests.support.graph_runner import Sketch, configs, only_launch, statements
from tests.support.onnx_runner import run
from tests.support.windows import channels_first, channels_last, windows


def image(s, *shape):
    return channels_first(s.input(*shape))


def convolution(s, x, filters, taps, *, groups=1, fed=False, **options):
    each = windows(x.shape[2:], taps, **options)
    shape = (filters, x.shape[1] // groups, *(window.taps for window in each))
    y = convolve(x, s.input(*shape) if fed else s.weights(*shape), each, groups)
    return b.maximum(channels_last(y) + s.weights(filters), 0)


def depthwise(s, x, taps, **options):
    return convolution(s, x, x.shape[1], taps, groups=x.shape[1], **options)


def pooled(pool, x, taps, *more, **options):
    return channels_last(pool(x, windows(x.shape[2:], taps, **options), *more))


def joined(s, *channels):
    return b.concat([image(s, 1, 7, 9, count) for count in channels], 1)


CONVOLUTIONS = {
    "padded": lambda s: convolution(s, image(s, 2, 7, 7, 12), 20, 3),
    "unpadded": lambda s: convolution(s, image(s, 1, 8, 9, 8), 19, 3, padding=0),
    "strided": lambda s: convolution(s, image(s, 1, 9, 14, 8), 17, 3, stride=2),
    "dilated": lambda s: convolution(s, image(s, 1, 8, 9, 8), 17, 3, dilation=2),
    "stem": lambda s: convolution(s, s.input(1, 3, 9, 37), 17, 5, stride=2),
    "three_channels": lambda s: convolution(s, image(s, 1, 5, 23, 3), 18, 3),
    "concatenated": lambda s: convolution(s, joined(s, 12, 9), 17, 3),
    "long_rows": lambda s: convolution(s, image(s, 1, 203, 9), 17, 3),
    "deep": lambda s: convolution(s, image(s, 1, 5, 5, 40), 17, 3),
    "grouped": lambda s: convolution(s, image(s, 1, 6, 7, 16), 20, 3, groups=2),
    "fed": lambda s: convolution(s, image(s, 1, 6, 7, 8), 20, 3, fed=True),
    "shallow": lambda s: convolution(s, image(s, 1, 15, 15, 8), 20, 1),
}
PIXELS = {
    "depthwise": lambda s: depthwise(s, image(s, 2, 4, 35, 11), 3),
    "wide": lambda s: depthwise(s, image(s, 1, 7, 7, 8), 7),
    "strided": lambda s: depthwise(s, image(s, 1, 6, 25, 8), 3, stride=2),
    "dilated": lambda s: depthwise(s, image(s, 1, 80, 8), 3, dilation=25),
    "many_taps": lambda s: depthwise(s, image(s, 1, 40, 8), 19),
    "many_channels": lambda s: depthwise(s, image(s, 1, 3, 4, 268), 3),
    "fed": lambda s: depthwise(s, image(s, 1, 4, 6, 268), 3, fed=True),
    "concatenated": lambda s: depthwise(s, joined(s, 12, 9), 3),
    "multiplier": lambda s: convolution(s, image(s, 1, 4, 6, 8), 16, 3, groups=8),
    "max_pool": lambda s: pooled(max_pool, image(s, 1, 7, 21, 12), 3, stride=2),
    "average_pool": lambda s: pooled(average_pool, image(s, 1, 5, 9, 8), 3, False),
}


@pytest.mark.each_once
@pytest.mark.parametrize("target", ["cramped", "simulated"])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name, target):
    s = Sketch()
    check(s, CONVOLUTIONS[name](s), TARGETS[target], CpuMatmul)


@pytest.mark.parametrize("target", ["host", "simulated"])
@pytest.mark.parametrize("name", PIXELS)
def test_windows_of_single_channels(name, target):
    s = Sketch()
    check(s, PIXELS[name](s), TARGETS[target], Pixels)


@pytest.mark.parametrize("dtype", [DType.F16, DType.F64], ids=str)
def test_other_floats(dtype):
    for make, schedule in ((CONVOLUTIONS["strided"], CpuMatmul), (PIXELS["fed"], Pixels)):
        s = Sketch(dtype)
        check(s, make(s), TARGETS["host"], schedule)


def test_sizes_that_vary():
    body = """
        a = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (x, stem)
        c = Conv <pads = [2, 2, 2, 2], group = 20> (a, each)
        d = Conv <pads = [1, 1, 1, 1]> (c, full)
        y = Conv (d, last)
    """
    random = np.random.default_rng(0)
    shapes = {"stem": (20, 3, 3, 3), "each": (20, 1, 5, 5), "full": (24, 20, 3, 3)}
    shapes |= {"last": (17, 24, 1, 1)}
    weights = {name: random.standard_normal(each, np.float32) / 8 for name, each in shapes.items()}
    model = model_of("(float[n, 3, h, w] x) => (float[?, ?, ?, ?] y)", body, **weights)
    program = fw.compile(model, "cpu")
    for shape in [(1, 3, 12, 50), (2, 3, 11, 53), (2, 3, 9, 18), (2, 3, 20, 7), (3, 3, 6, 70)]:
        feeds = {"x": random.standard_normal(shape, np.float32)}
        assert oracle.mismatch(program.run(feeds), run(model, feeds)) is None, shape
    latest = executable_of(program).latest
    assert latest.coverage.free
    assert any("Pixels" in each.config for each in latest.compiled.plan.launches)


def multiply_adds(body):
    return [each for each in statements(body, ir.Compute) if each.op is Op.FMA]


def main_loop(kernel):
    loops = (each for each in statements(kernel.body, ir.For) if not statements(each.body, ir.For))
    return max(loops, key=lambda loop: len(multiply_adds(loop.body)))


LAYERS = {
    "same": lambda s: convolution(s, image(s, 1, 28, 28, 32), 64, 3),
    "stem": lambda s: convolution(s, s.input(1, 3, 64, 64), 32, 7, stride=2),
    "depthwise": lambda s: depthwise(s, image(s, 1, 28, 28, 64), 7),
    "fed_depthwise": lambda s: depthwise(s, image(s, 1, 56, 56, 64), 3, fed=True),
}


@pytest.mark.parametrize("chip", [AVX512, AVX2, NEON], ids=lambda chip: chip.name)
@pytest.mark.parametrize("name", LAYERS)
def test_loads_are_whole_vectors_that_several_products_share(name, chip):
    s = Sketch()
    kernel = only_launch(s.graph(LAYERS[name](s)), chip).kernel
    assert all(each.offset.type.width == 1 for each in statements(kernel.body, ir.Load | ir.Store))
    body = main_loop(kernel).body
    assert len(statements(body, ir.Load)) < len(multiply_adds(body))
    assert {each.result.type.width * 4 for each in multiply_adds(body)} == {chip.vector_bytes}
    assert generate([kernel], chip)


@pytest.mark.parametrize(("name", "copies"), [("same", 0.4), ("stem", 0.35)])
def test_taps_along_a_row_share_one_copy(name, copies):
    s = Sketch()
    (config,) = configs(s.graph(LAYERS[name](s)), AVX2)
    assert config.blocking.streams_vectors and config.strips[0].copies < copies


def test_an_unpadded_image_is_read_where_it_lies():
    s = Sketch()
    y = convolution(s, image(s, 1, 28, 28, 32), 64, 2, stride=2, padding=0)
    kernel = only_launch(s.graph(y), AVX2).kernel
    assert "panel" not in {array.name for array in kernel.shared}
    divisions = (x for x in statements(main_loop(kernel).body, ir.Compute) if x.op is Op.DIV)
    assert not any(x.result.type.width > 1 for x in divisions)


def test_a_shallow_layer_is_stored_in_order_from_registers():
    s = Sketch()
    graph = s.graph(convolution(s, image(s, 1, 56, 56, 16), 96, 1))
    (config,) = configs(graph, AVX2)
    assert config.blocking.sweeps
    stores = statements(only_launch(graph, AVX2).kernel.body, ir.Store)
    assert not any(isinstance(each.memory, ir.Shared) for each in stores)


def test_a_global_pool_leaves_the_product_before_it_whole():
    s = Sketch()
    y = b.mean(b.matmul(s.input(49, 256), s.weights(256, 96)), 0)
    assert isinstance(configs(s.graph(y), AVX2)[0], CpuMatmul)


@pytest.mark.parametrize("cores", [2, 16])
@pytest.mark.parametrize("name", LAYERS)
def test_every_core_gets_a_block(name, cores):
    s = Sketch()
    (launch,) = passes.plan(s.graph(LAYERS[name](s)), replace(AVX2, processors=cores)).launches
    assert launch.kernel.blocks >= cores


def upsampled(x, times):
    shape = [*x.shape[:2], *(times * each for each in x.shape[2:])]
    image, channel, *places = b.indices_of(shape)
    return b.read(x, shape, [image, channel, *(each // times for each in places)])


def test_a_window_reads_a_pyramid_s_sum_from_memory():
    s = Sketch()
    fine, coarse = image(s, 1, 40, 40, 32), image(s, 1, 20, 20, 32)
    y = depthwise(s, fine * s.input(32, 1, 1) + upsampled(coarse, 2), 7)
    assert configs(s.graph(y), AVX2)[-1].pixels > 2


def test_a_small_gate_is_not_worked_out_for_each_upsampled_pixel():
    s = Sketch()
    gate = b.reshape(b.matmul(s.input(1, 6), s.weights(6, 24)), [24, 1, 1])
    y = channels_last(upsampled(image(s, 1, 20, 20, 24) * gate, 8))
    assert not multiply_adds(passes.plan(s.graph(y), AVX2).launches[-1].kernel.body)


def test_an_outsize_pool_visits_only_the_image():
    s = Sketch()
    y = average_pool(image(s, 1, 7, 7, 8), [Window(640, 640, 1, 0, 0, 1)] * 2, False)
    assert only_launch(s.graph(y), AVX2).kernel.name.endswith("k49")


def test_gelu_looks_its_coefficients_up():
    s = Sketch()
    (code,) = generate([only_launch(s.graph(gelu(s.input(64, 64))), AVX2).kernel], AVX2)
    assert "vpermps" in code.assembly


def test_a_pool_in_a_concatenation_runs_only_for_its_own_channels():
    def maxima(*others):
        s = Sketch()
        pool = max_pool(image(s, 1, 9, 9, 8), windows((9, 9), 3))
        y = channels_last(b.concat([pool, *(image(s, 1, 9, 9, count) for count in others)], 1))
        check(s, y, TARGETS["host"], Pixels)
        body = only_launch(s.graph(y), AVX2).kernel.body
        return sum(each.op is Op.MAX for each in statements(body, ir.Compute))

    assert maxima(8) == maxima()


def test_weights_that_arrive_at_run_time_are_turned_in_place_of_the_image():
    s = Sketch()
    y = convolution(s, image(s, 1, 7, 7, 512), 512, 3, fed=True)
    assert configs(s.graph(y), AVX2)[-1].blocking.streams_vectors


def head(s):
    """Each pixel gives a square of four."""
    y = b.reshape(b.matmul(s.input(9 * 31, 24), s.weights(24, 4)) + s.weights(4), [9, 31, 2, 2])
    return b.tanh(b.transpose(y, [0, 2, 1, 3]))


@pytest.mark.parametrize("target", ["host", "simulated"])
def test_few_columns_of_several_rows_share_a_vector(target):
    s = Sketch()
    check(s, y := head(s), TARGETS[target], CpuMatmul)
    body = only_launch(s.graph(y), AVX512).kernel.body
    assert all(x.result.type.width >= 16 for x in statements(body, ir.Compute) if x.op is Op.TANH)
    assert all(each.offset.type.width == 1 for each in statements(body, ir.Store))


def test_a_global_pool_reads_whole_lines_of_the_cache():
    s = Sketch()
    (config,) = configs(s.graph(b.mean(s.unfed(160 * 160, 96), 0)), AVX2)
    assert config.registers >= 16
