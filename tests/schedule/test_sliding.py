"""Pools and depthwise convolutions on a GPU."""

from dataclasses import replace

import numpy as np
import pytest

import fusewright as fw
from fusewright.core.dtypes import DType
from fusewright.graph import builder as b
from fusewright.ops.activations import swish
from fusewright.ops.windows import average_pool, max_pool, max_pool_with_places
from fusewright.schedule.gpu.sliding.kernel import TiledSliding
from fusewright.session.program import executable_of
from fusewright.target.chips import named_chip
from tests.models.building import model_of
from tests.support import oracle
from tests.support.graph_runner import Sketch, check_config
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


def with_siblings(s, x):
    y = depthwise(s, x, 3)
    return y + x, b.maximum(y, 0)


# The image's shape, channels first, and what is made of it.
CASES = {
    "7x7": ((2, 16, 14, 14), convolved(7)),
    "ragged": ((3, 10, 11, 13), convolved(3)),
    "strided": ((2, 24, 12, 16), lambda s, x: swish(normalised(s, depthwise(s, x, 5, stride=2)))),
    "unpadded": ((1, 8, 9, 12), convolved((3, 5), padding=0)),
    "dilated": ((1, 8, 17, 19), convolved(3, dilation=(3, 4), stride=(2, 1))),
    "large": ((1, 4, 8, 8), convolved(33)),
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


def built(name, is_last, dtype=DType.F16):
    s, ((images, channels, *space), make) = Sketch(dtype), CASES[name]
    x = (
        channels_first(s.input(images, *space, channels))
        if is_last
        else s.input(images, channels, *space)
    )
    made = make(s, x)
    outputs = made if isinstance(made, tuple) else [made]
    return s.graph(*(map(channels_last, outputs) if is_last else outputs)), s.feeds


def nth(place):
    def pick(configs):
        assert isinstance(configs[0], TiledSliding)
        return configs[place % len(configs)]

    return pick


@pytest.mark.parametrize("is_last", [True, False], ids=["last", "first"])
@pytest.mark.parametrize("name", CASES)
def test_results(name, is_last):
    graph, feeds = built(name, is_last)
    for place, chip in enumerate(CHIPS.values()):
        check_config(graph, feeds, chip, nth(3 * place))


@pytest.mark.parametrize("is_last", [True, False], ids=["last", "first"])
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
