"""Pools and depthwise convolutions on a GPU."""

from dataclasses import replace

import numpy as np
import pytest

import fusewright as fw
from fusewright import passes
from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.graph import builder as b
from fusewright.kernel import ir
from fusewright.ops.activations import swish
from fusewright.ops.windows import average_pool, convolve, max_pool, max_pool_with_places
from fusewright.schedule.gpu.sliding.kernel import TiledSliding, written_taps
from fusewright.session.program import executable_of
from fusewright.target.chips import named_chip
from fusewright.target.compile import generate
from fusewright.target.nvidia.chips import GENERATIONS
from tests.models.building import model_of
from tests.support import oracle, ptxas
from tests.support.graph_runner import (
    SM_90,
    Sketch,
    check,
    check_config,
    configs,
    only_launch,
    statements,
)
from tests.support.sweeps import AMD_CHIPS
from tests.support.windows import channels_first, channels_last, depthwise, windows

CHIPS = {name: replace(named_chip(name), processors=2) for name in ("sm_90", "gfx942", "gfx1100")}


def per_channel(s, x):
    return s.input(x.shape[1], *[1] * len(x.shape[2:]))


def normalised(s, x):
    mean, variance, gain, bias = (per_channel(s, x) for _ in range(4))
    return (x - mean) * (gain / b.sqrt(variance * variance + 1)) + bias


def pooled(pool, taps, *more, **options):
    return lambda _, x: pool(x, windows(x.shape[2:], taps, **options), *more)


def convolved(taps, **options):
    return lambda s, x: depthwise(s, x, taps, **options)


def activated(taps, **options):
    return lambda s, x: swish(normalised(s, depthwise(s, x, taps, **options)))


def with_siblings(s, x):
    y = depthwise(s, x, 3)
    return y + x, b.maximum(y, 0)


# The image's shape, channels first, and what is made of it.
CASES = {
    "7x7": ((2, 16, 14, 14), convolved(7)),
    "ragged": ((3, 10, 11, 13), convolved(3)),
    "strided": ((2, 24, 12, 16), activated(5, stride=2)),
    "unpadded": ((1, 8, 9, 12), convolved((3, 5), padding=0)),
    "dilated": ((1, 8, 17, 19), convolved(3, dilation=(3, 4), stride=(2, 1))),
    "large": ((1, 2, 4, 6), convolved(33)),
    "long": ((1, 4, 40), convolved(130)),
    "causal": ((2, 32, 50), convolved(4, padding=(3, 0))),
    "volume": ((1, 8, 4, 5, 6), convolved(3)),
    "multiplier": ((1, 8, 9, 10), convolved(3, multiplier=2)),
    "grouped": ((1, 16, 9, 10), convolved(3, group=4)),
    "computed": ((2, 8, 9, 16), lambda s, x: depthwise(s, swish(x) * s.input(2, 8, 1, 1), 3)),
    "reflected": ((1, 8, 9, 10), lambda s, x: depthwise(s, b.pad(x, 3, 2, 2, "reflect"), 3)),
    "two windows": ((1, 8, 9, 10), lambda s, x: depthwise(s, x, 3) + depthwise(s, x, 5)),
    "pyramid": (
        (1, 8, 9, 10),
        lambda s, x: b.concat([x, pooled(max_pool, 3)(s, x), pooled(max_pool, 5)(s, x)], 1),
    ),
    "siblings": ((1, 8, 9, 10), with_siblings),
    "max pool": ((2, 16, 14, 16), pooled(max_pool, 3, stride=2)),
    "places": ((1, 8, 9, 10), pooled(max_pool_with_places, 3, stride=2)),
    "average": ((1, 8, 9, 10), pooled(average_pool, 5, False)),
    "moving average": ((2, 16, 60), pooled(average_pool, 25, True, padding=0)),
}


# Layers of ConvNeXt, EfficientNet, ResNet, ResNeXt, RepLKNet and Mamba.
LAYERS = {
    "7x7": ((8, 192, 28, 28), convolved(7)),
    "3x3": ((4, 32, 112, 112), activated(3)),
    "strided 5x5": ((4, 144, 56, 56), activated(5, stride=2)),
    "small 5x5": ((32, 1152, 7, 7), activated(5)),
    "max pool": ((8, 64, 112, 112), pooled(max_pool, 3, stride=2)),
    "grouped": ((2, 128, 56, 56), convolved(3, group=4)),
    "31x31": ((1, 64, 28, 28), convolved(31)),
    "causal": ((2, 1024, 2048), convolved(4, padding=(3, 0))),
}
layouts = pytest.mark.parametrize("is_last", [True, False], ids=["last", "first"])


def built(case, is_last=True, dtype=DType.F16):
    s, ((images, channels, *space), make) = Sketch(dtype), case
    x = s.input(images, *space, channels) if is_last else s.input(images, channels, *space)
    made = make(s, channels_first(x) if is_last else x)
    outputs = made if isinstance(made, tuple) else [made]
    return s.graph(*(map(channels_last, outputs) if is_last else outputs)), s.feeds


def nth(place):
    def pick(configs):
        assert isinstance(configs[0], TiledSliding)
        return configs[place % len(configs)]

    return pick


def tiled(graph, tile, run, resident=2):
    """The kernel whose threads each make a run of pairs, down the image."""
    config = replace(
        *configs(graph), tile=tile, along=1, run=run, width=2, resident_blocks=resident
    )
    (launch,) = passes.plan(graph, SM_90, lambda options: dict.fromkeys(options, config)).launches
    return launch.kernel


def computed(kernel, op):
    """How many elements the kernel's code applies an operation to."""
    return sum(x.result.type.width for x in statements(kernel.body, ir.Compute) if x.op is op)


@pytest.mark.each_once
@layouts
@pytest.mark.parametrize("name", CASES)
def test_results(name, is_last):
    graph, feeds = built(CASES[name], is_last)
    amd = "gfx942" if (list(CASES).index(name) + is_last) % 2 else "gfx1100"
    check_config(graph, feeds, CHIPS["sm_90"], nth(0))
    check_config(graph, feeds, CHIPS[amd], nth(3))


@pytest.mark.parametrize("dtype", [DType.BF16, DType.F32, DType.F64], ids=str)
def test_other_floats(dtype):
    check_config(*built(CASES["strided"], dtype=dtype), CHIPS["sm_90"], nth(0))


def test_integers():
    s = Sketch()
    x = s.fed(s.rng.integers(-128, 128, (1, 9, 10, 16), np.int8))
    pool = pooled(max_pool, 3)(s, channels_first(x)).cast(DType.I32)
    weights = s.fed(s.rng.integers(-128, 128, (16, 1, 3, 3), np.int8)).cast(DType.I32)
    y = convolve(channels_first(x).cast(DType.I32) - 3, weights, windows((9, 10), 3), 16)
    check_config(s.graph(channels_last(y + pool)), s.feeds, CHIPS["sm_90"], nth(0))


@pytest.mark.gpu
@layouts
@pytest.mark.parametrize("name", LAYERS)
def test_layers_on_a_gpu(name, is_last):
    check(*built(LAYERS[name], is_last, DType.BF16), {"target": "cuda"})


@pytest.mark.parametrize("chip", [*GENERATIONS, *AMD_CHIPS])
def test_it_compiles_for_every_chip(chip):
    graph, _ = built(CASES["7x7"], dtype=DType.BF16)
    launch = only_launch(graph, named_chip(chip))
    assert launch.config.startswith("TiledSliding")
    assert generate([launch.kernel], named_chip(chip))[0].binary


def test_most_instructions_of_a_large_window_are_its_multiply_adds():
    kernel = tiled(built(LAYERS["7x7"], dtype=DType.BF16)[0], (1, 14, 14, 32), 14)
    (code,) = generate([kernel], SM_90)
    assert ptxas.assemble(code.assembly, "sm_90").spills == 0
    names = [each.split()[0] for each in ptxas.disassemble(code.assembly, "sm_90")]
    start = max(place for place, name in enumerate(names) if name.startswith("BAR"))
    taps = names[start : len(names) - names[::-1].index("FFMA")]
    assert taps.count("FFMA") > 0.7 * len(taps)
    assert any("LDGSTS" in name for name in names)


def test_a_run_that_hangs_over_the_end_spills_nothing():
    kernel = tiled(built(((16, 384, 14, 14), convolved(7)))[0], (1, 16, 14, 6), 4, resident=6)
    assert ptxas.assemble(generate([kernel], SM_90)[0].assembly, "sm_90").spills == 0


def test_a_long_row_of_taps_is_written_out_in_equal_pieces_or_whole():
    assert [*map(written_taps, (31, 75, 101, 130))] == [31, 25, 101, 26]


def test_rows_of_an_odd_length_still_get_runs():
    (config,) = configs(built(((4, 512, 749), convolved(31)), is_last=False)[0])
    assert config.run > 1


def test_a_channels_scale_is_made_once_for_a_thread():
    assert computed(tiled(built(LAYERS["small 5x5"])[0], (1, 7, 7, 64), 7), Op.SQRT) == 2


def test_an_input_is_computed_for_each_element_and_not_for_each_tap():
    graph, _ = built(((8, 64, 28, 28), lambda s, x: depthwise(s, b.tanh(x), 3)))
    assert 0 < computed(tiled(graph, (1, 14, 14, 32), 14), Op.TANH) < 2 * 14 * 2


def test_patches_are_padded_against_bank_conflicts():
    def across_rows(configs):
        return replace(configs[0], tile=(4, 14, 32), along=1, run=14, width=2)

    graph, feeds = built(((1, 32, 4, 14), pooled(max_pool, 3)))
    _, report = check_config(graph, feeds, SM_90, across_rows)
    assert not any("reads.py" in line for line in report.bank_conflicts)


def test_a_dilated_window_stages_only_what_its_taps_meet():
    kernel = only_launch(built(((8, 64, 64, 64), convolved(3, dilation=12)))[0]).kernel
    assert sum(each.size for each in kernel.shared) * kernel.blocks < 4 * 8 * 64**3


def test_the_pieces_of_a_concatenation_share_a_thread():
    (config,) = configs(built(CASES["pyramid"])[0])
    assert len(config.tile) == len(config.nest.axes) - 1


def test_a_pool_over_channels_that_lie_last_keeps_them_apart():
    (config,) = configs(built(CASES["moving average"])[0])
    assert config.nest.axes[-1].size == 16


def test_dense_convolutions_stay_matrix_products():
    s = Sketch(DType.F16)
    y = convolve(s.input(1, 3, 32, 32), s.weights(32, 3, 3, 3), windows((32, 32), 3))
    assert not any(isinstance(each, TiledSliding) for each in configs(s.graph(y)))


@layouts
@pytest.mark.parametrize(
    "node",
    [
        "Conv <group = 8, pads = [1, 1, 1, 1]> (t, k)",
        'Conv <group = 8, auto_pad = "SAME_UPPER", strides = [2, 2]> (t, k)',
        "MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1> (t)",
        "AveragePool <kernel_shape = [3, 3], dilations = [2, 2], pads = [2, 2, 2, 2]> (t)",
    ],
    ids=["padded", "same", "max", "dilated"],
)
def test_run_time_extents(node, is_last):
    declared, there, back = ("n, h, w, 8", [0, 3, 1, 2], [0, 2, 3, 1])
    if not is_last:
        declared, there, back = "n, 8, h, w", [0, 1, 2, 3], [0, 1, 2, 3]
    body = f"t = Transpose <perm = {there}> (x)  u = {node}  y = Transpose <perm = {back}> (u)"
    random = np.random.default_rng(0)
    weights = random.standard_normal((8, 1, 3, 3), np.float32)
    model = model_of(f"(float[{declared}] x) => (float[?, ?, ?, ?] y)", body, k=weights)
    program = fw.compile(model, "sm_90", simulate=True)
    for images, *space in [(1, 9, 12), (2, 14, 17), (3, 13, 16), (2, 18, 11), (2, 7, 21)]:
        x = random.standard_normal((images, *space, 8) if is_last else (images, 8, *space))
        feeds = {"x": x.astype(np.float32)}
        assert oracle.mismatch(program.run(feeds), oracle.expected(model, feeds)) is None
    latest = executable_of(program).latest
    assert latest.coverage.free
    assert [each.config.partition("(")[0] for each in latest.compiled.plan.launches] == [
        "TiledSliding"
    ]
