"""Convolutions and pools on the CPU."""

import pytest

from fusewright import passes
from fusewright.core.dtypes import DType
from fusewright.graph import builder as b
from fusewright.kernel import ir
from fusewright.ops.windows import Window, average_pool, convolve, max_pool
from fusewright.schedule.cpu.matmul import CpuMatmul
from fusewright.schedule.cpu.sliding import Sliding
from tests.support.cpu_chips import AVX512, TARGETS, check
from tests.support.graph_runner import Sketch, configs, only_launch, statements


def windows(space, taps, stride=1, dilation=1, padding=None):
    reach = (taps - 1) * dilation
    padding = reach // 2 if padding is None else padding
    counts = ((extent + 2 * padding - reach - 1) // stride + 1 for extent in space)
    return [Window(taps, stride, dilation, padding, padding, count) for count in counts]


def convolution(s, image, filters, taps, *, groups=1, fed=False, **options):
    shape = (filters, image[1] // groups, *[taps] * len(image[2:]))
    weights = s.input(*shape) if fed else s.weights(*shape)
    result = convolve(s.input(*image), weights, windows(image[2:], taps, **options), groups)
    return b.maximum(result + s.weights(filters, *[1] * len(image[2:])), 0)


CONVOLUTIONS = {
    "small_image": lambda s: convolution(s, (1, 9, 7, 7), 35, 3),
    "batched": lambda s: convolution(s, (2, 3, 5, 19), 18, 3),
    "strided": lambda s: convolution(s, (1, 2, 9, 37), 17, 5, stride=2),
    "strided_1x1": lambda s: convolution(s, (1, 20, 9, 11), 19, 1, stride=2),
    "dilated_fed": lambda s: convolution(s, (1, 3, 8, 9), 20, 3, dilation=2, fed=True),
    "unpadded": lambda s: convolution(s, (1, 4, 8, 21), 5, 3, padding=0),
    "grouped": lambda s: convolution(s, (1, 6, 6, 10), 12, 3, groups=2),
    "long_rows": lambda s: convolution(s, (2, 7, 403), 17, 3),
    "many_taps": lambda s: convolution(s, (1, 2, 90), 18, 15),
    "volume": lambda s: convolution(s, (1, 2, 3, 4, 6), 17, 3),
}
SLIDING = {
    "depthwise": lambda s: convolution(s, (2, 3, 6, 37), 3, 3, groups=3),
    "depthwise_wide": lambda s: convolution(s, (1, 2, 7, 7), 2, 5, groups=2),
    "depthwise_strided": lambda s: convolution(s, (1, 3, 9, 70), 3, 3, groups=3, stride=2),
    "max_pool": lambda s: max_pool(s.input(1, 3, 9, 41), windows((9, 41), 3, stride=2)),
    "average_pool": lambda s: average_pool(s.input(1, 2, 5, 18), windows((5, 18), 3), False),
    "pad": lambda s: b.pad(s.input(3, 45), 1, 3, 18, "reflect"),
    "concat": lambda s: b.concat([s.input(5, 7), s.input(5, 40), s.input(5, 1)], 1),
}


@pytest.mark.parametrize("target", ["cramped", "simulated"])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name, target):
    s = Sketch()
    check(s, CONVOLUTIONS[name](s), TARGETS[target], CpuMatmul)


@pytest.mark.parametrize("target", ["host", "simulated"])
@pytest.mark.parametrize("name", SLIDING)
def test_sliding_windows(name, target):
    s = Sketch()
    check(s, SLIDING[name](s), TARGETS[target], Sliding)


@pytest.mark.parametrize("dtype", [DType.F16, DType.F64], ids=str)
def test_other_floats(dtype):
    for make, schedule in ((CONVOLUTIONS["strided"], CpuMatmul), (SLIDING["depthwise"], Sliding)):
        s = Sketch(dtype)
        check(s, make(s), TARGETS["host"], schedule)


IMAGES = {
    "same": lambda s: convolution(s, (1, 32, 28, 28), 64, 3),
    "stem": lambda s: convolution(s, (1, 3, 64, 64), 32, 7, stride=2),
    "long_rows": lambda s: convolution(s, (1, 64, 3000), 64, 3),
    "depthwise": lambda s: convolution(s, (1, 8, 56, 56), 8, 3, groups=8),
    "max_pool": lambda s: max_pool(s.input(1, 8, 56, 56), windows((56, 56), 3, stride=2)),
}


@pytest.mark.parametrize("name", IMAGES)
def test_an_image_is_read_in_contiguous_vectors(name):
    s = Sketch()
    for launch in passes.plan(s.graph(IMAGES[name](s)), AVX512).launches:
        accesses = statements(launch.kernel.body, ir.Load | ir.Store)
        assert all(access.offset.type.width == 1 for access in accesses)
        assert max(load.result.type.width for load in statements(launch.kernel.body, ir.Load)) >= 16


def test_a_batch_of_images_is_stored_in_contiguous_vectors():
    s = Sketch()
    body = only_launch(s.graph(convolution(s, (3, 32, 14, 14), 64, 1)), AVX512).kernel.body
    assert all(each.offset.type.width == 1 for each in statements(body, ir.Load | ir.Store))


def test_a_small_image_gives_scalars_so_that_vectors_are_full():
    s = Sketch()
    *_, config = configs(s.graph(convolution(s, (1, 128, 7, 7), 256, 3)), AVX512)
    assert config.blocking.streams_vectors and not config.streams_columns
