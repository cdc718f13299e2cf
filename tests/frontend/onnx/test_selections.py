"""Operators whose results have a size that depends on data."""

import numpy as np
import pytest

import fusewright as fw
from tests.support import oracle
from tests.support.onnx_runner import one_node

EVERY_BOX = np.array([np.iinfo(np.int64).max])


def check(model, feeds, target):
    got = fw.compile(model, **target).run(feeds)
    assert oracle.mismatch(got, oracle.expected(model, feeds)) is None
    return got


def detections(batches, classes, count):
    """Whole coordinates and rounded scores, so that overlaps and scores tie."""
    random = np.random.default_rng(count)
    boxes = random.integers(0, 12, (batches, count, 4)).astype(np.float32)
    return boxes, random.random((batches, classes, count), np.float32).round(2)


@pytest.mark.parametrize("shape", [(3, 0), (2, 3, 11)])
def test_non_zero(shape, target):
    x = np.random.default_rng(0).choice(np.float32([0, -0.0, 2, np.nan]), shape)
    check(*one_node("NonZero", x), target)


@pytest.mark.parametrize(("flags", "axis"), [([0, 1, 1], {"axis": -1}), ([0, 0, 0], {})])
def test_compress_with_a_short_condition(flags, axis, target):
    x = np.arange(8, dtype=np.float32).reshape(2, 4)
    check(*one_node("Compress", x, np.array(flags, bool), fed=2, **axis), target)


@pytest.mark.parametrize("options", [{"sorted": 0}, {"axis": 1}])
def test_unique(options, target):
    x = np.random.default_rng(0).integers(-1, 2, (3, 30))
    check(*one_node("Unique", x, outputs=4, **options), target)


def test_unique_takes_all_nans_for_one_value_and_both_zeros_for_another():
    model, feeds = one_node("Unique", np.float32([np.nan, 0, -np.nan, -0.0, -1]), outputs=4)
    _, firsts, groups, sizes = fw.compile(model, "cpu").run(feeds).values()
    assert [*map(list, (firsts, groups, sizes))] == [[4, 1, 0], [2, 1, 2, 1, 0], [1, 2, 2]]


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ((EVERY_BOX, np.float32([0.5])), {"fed": 2}),
        (([7], np.float32([0.25]), np.float32([0.6])), {"fed": 5, "center_point_box": 1}),
        ((), {"fed": 2}),
    ],
    ids=["unlimited", "limited", "none"],
)
def test_suppression(settings, options, target):
    check(*one_node("NonMaxSuppression", *detections(2, 2, 70), *settings, **options), target)


@pytest.mark.parametrize("name", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_suppression_at_a_detectors_size(name):
    settings = EVERY_BOX, np.float32([0.5]), np.float32([0.9])
    model, feeds = one_node("NonMaxSuppression", *detections(1, 80, 8400), *settings, fed=2)
    assert len(check(model, feeds, {"target": name})["y0"]) > 8400


@pytest.mark.parametrize("chip", ["sm_90", "gfx942"])
def test_the_sort_and_the_suppression_compile(chip):
    model, _ = one_node("NonMaxSuppression", *detections(1, 2, 5000), EVERY_BOX, fed=2)
    kernels = fw.compile(model, chip).kernels
    assert {"merge_runs", "suppress_boxes"} <= {k.name for k in kernels if k.assembly}
