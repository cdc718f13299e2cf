"""Windows are found from a nest's indices, however its axes lie."""

import pytest

from fusewright.fusion import expr as e
from fusewright.graph import builder as b
from fusewright.ops.windows import max_pool, max_pool_with_places
from tests.support.graph_runner import Sketch, groups
from tests.support.windows import channels_first, channels_last, depthwise, windows


def found(s, *outputs):
    (group,) = groups(s.graph(*outputs))
    return group.algorithm.windows


def slides(window):
    return sorted((x.axis.size, x.tap.size, x.stride, x.dilation) for x in window.slides)


@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"taps": (3, 5)}, [(12, 3, 1, 1), (20, 5, 1, 1)]),
        ({"taps": 3, "padding": 0}, [(10, 3, 1, 1), (18, 3, 1, 1)]),
        ({"taps": 3, "stride": (2, 1), "dilation": 3}, [(6, 3, 2, 3), (20, 3, 1, 3)]),
        ({"taps": 3, "stride": 2, "dilation": 2}, [(6, 3, 1, 1), (10, 3, 1, 1)]),
        ({"taps": (2, 3), "stride": 2}, [(10, 3, 2, 1)]),
        ({"taps": 3, "group": 4}, [(12, 3, 1, 1), (20, 3, 1, 1)]),
    ],
    ids=str,
)
def test_the_slides_of_a_convolution(options, expected, is_last):
    s = Sketch()
    x = channels_first(s.input(2, 12, 20, 8)) if is_last else s.input(2, 8, 12, 20)
    y = depthwise(s, x, **options)
    (window,) = found(s, channels_last(y) if is_last else y)
    assert slides(window) == expected


def test_the_image_is_an_operand_without_its_padding():
    s = Sketch()
    (window,) = found(s, depthwise(s, b.maximum(s.input(2, 8, 12, 20), 0), 5))
    image, weights = window.operands
    assert sorted(each.axis.size for each in image.axes) == [2, 8, 12, 20]
    assert image.slides and image.fill.number == 0
    assert not any(isinstance(node, e.Negative) for node in e.walk(image.value))
    assert not any(index.divisions for index in e.indices(image.value))
    assert not weights.slides and weights.fill is None


def test_windows_that_do_not_overlap_do_not_slide():
    s = Sketch()
    assert not found(s, max_pool(s.input(2, 8, 12, 20), windows((12, 20), 2, stride=2)))


def test_a_window_that_needs_another_comes_after_it():
    s = Sketch()
    peaks, places = found(s, *max_pool_with_places(s.input(2, 8, 12, 20), windows((12, 20), 3)))
    assert peaks.fold in e.walk(places.body)
