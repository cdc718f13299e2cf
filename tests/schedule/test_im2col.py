"""Convolutions whose channels lie last: how their tiles travel, and that they are right."""

import numpy as np
import pytest

import fusewright as fw
from fusewright import language as lang
from fusewright.target.chips import named_chip
from tests.models.building import ModelBuilder
from tests.support import oracle
from tests.support.graph_runner import configs
from tests.support.onnx_runner import import_graph

# An image with its channels last, the weights, and the attributes.
BY_TMA = {
    "padded": ((2, 7, 9, 64), (24, 64, 3, 3), {"pads": [1, 1, 1, 1]}),
    "strided": ((3, 9, 8, 64), (24, 64, 3, 3), {"pads": [1, 1, 1, 1], "strides": [2, 2]}),
    "uneven": ((2, 8, 9, 64), (24, 64, 2, 3), {"pads": [0, 2, 1, 0], "strides": [1, 3]}),
    "dilated": ((1, 9, 9, 64), (24, 64, 3, 3), {"pads": [2, 3, 2, 3], "dilations": [2, 3]}),
    "unpadded": ((2, 8, 9, 128), (24, 128, 3, 2), {}),
    "patches": ((2, 8, 12, 64), (24, 64, 2, 2), {"strides": [2, 2]}),
    "strided 1x1": ((2, 9, 9, 72), (24, 72, 1, 1), {"strides": [2, 2]}),
    "as wide as its window": ((5, 7, 3, 64), (24, 64, 3, 3), {"pads": [1, 0, 1, 0]}),
    "96 channels": ((2, 6, 7, 96), (24, 96, 3, 3), {"pads": [1, 1, 1, 1]}),
    "grouped": ((2, 5, 6, 128), (48, 64, 3, 3), {"pads": [1, 1, 1, 1], "group": 2}),
    "1-D": ((3, 30, 64), (24, 64, 5), {"pads": [4, 0], "strides": [2]}),
    "3-D": ((2, 3, 4, 5, 64), (24, 64, 3, 2, 3), {"pads": [1, 0, 1, 1, 1, 1]}),
}
BY_THREADS = {
    "few channels": ((2, 9, 9, 16), (24, 16, 3, 3), {"pads": [1, 1, 1, 1]}),
    "narrow groups": ((2, 40, 96), (48, 48, 5), {"pads": [2, 2], "group": 2}),
    "a long stride": ((2, 12, 60, 64), (24, 64, 2, 2), {"pads": [1, 1, 0, 0], "strides": [3, 9]}),
}
CASES = BY_TMA | BY_THREADS


def convolution(image, filters, attributes, *, weights_vary=False):
    b, rank = ModelBuilder(np.float16, 0), len(image)
    first, last = [0, rank - 1, *range(1, rank - 1)], [0, *range(2, rank), 1]
    x = b.op("Transpose", b.input("x", *image), perm=first)
    if weights_vary:
        w = b.op("Transpose", b.input("w", *(filters[n] for n in last)), perm=first)
    else:
        w = b.normal(*filters)
    y = b.op("Relu", b.op("Conv", x, w, b.normal(filters[0]), **attributes))
    return b.finish(b.op("Transpose", y, perm=last), *[None] * rank)


def copies(model, chip="sm_90"):
    (config,) = configs(import_graph(*model), named_chip(chip))
    assert all(each.is_direct for each in config.stagings.values())
    return {each.atom for each in config.stagings.values()}


@pytest.mark.parametrize("weights_vary", [False, True])
@pytest.mark.parametrize("name", BY_TMA)
def test_tma_gathers_and_pads_each_tile(name, weights_vary):
    assert copies(convolution(*CASES[name], weights_vary=weights_vary)) == {lang.CopyAtom.TILE}


@pytest.mark.parametrize("name", CASES)
def test_threads_copy_whole_vectors_of_channels_without_tma(name):
    assert copies(convolution(*CASES[name]), "sm_80") == {lang.CopyAtom.ASYNC}


@pytest.mark.each_once
@pytest.mark.parametrize("name", CASES)
def test_results(name, target):
    model, feeds = convolution(*CASES[name], weights_vary=name in ("96 channels", "3-D"))
    got = fw.compile(model, **target).run(feeds)
    assert oracle.mismatch(got, oracle.expected(model, feeds)) is None


@pytest.mark.parametrize("chip", ["sm_80", "gfx942", "gfx950", "gfx1100", "gfx1250"])
@pytest.mark.parametrize("name", ["strided", "narrow groups"])
def test_results_on_other_chips(name, chip):
    model, feeds = convolution(*CASES[name])
    got = fw.compile(model, chip, simulate=True).run(feeds)
    assert oracle.mismatch(got, oracle.expected(model, feeds)) is None


def test_a_neighbour_s_infinity_stays_out_of_a_padded_run_of_channels(target):
    model, feeds = convolution((1, 6, 7, 96), (24, 96, 1, 2), {"strides": [1, 3]})
    feeds["x"][0, :, 2::3] = np.inf  # which no window covers
    (got,) = fw.compile(model, **target).run(feeds).values()
    assert np.isfinite(got).all()
