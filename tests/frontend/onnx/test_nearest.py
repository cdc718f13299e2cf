"""Which element is nearest, where a coordinate lies on a tie."""

import math
from fractions import Fraction

import numpy as np
import pytest

import fusewright as fw
from tests.models.building import parsed
from tests.support import oracle
from tests.support.onnx_runner import one_node, run

HALF = Fraction(1, 2)
COORDINATES = {
    "asymmetric": lambda i, scale, old, new: i / scale,
    "tf_half_pixel_for_nn": lambda i, scale, old, new: (i + HALF) / scale,
    "half_pixel": lambda i, scale, old, new: (i + HALF) / scale - HALF,
    "pytorch_half_pixel": lambda i, scale, old, new: (i + HALF) / scale - HALF if new > 1 else 0,
    "half_pixel_symmetric": lambda i, scale, old, new: (
        old * HALF * (1 - new / (scale * old)) + (i + HALF) / scale - HALF
    ),
    "align_corners": lambda i, scale, old, new: Fraction(i * (old - 1), max(new - 1, 1)),
}
ROUNDINGS = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round_prefer_floor": lambda at: math.ceil(at - HALF),
    "round_prefer_ceil": lambda at: math.floor(at + HALF),
}
SIZES = [(14, 19), (20, 6), (26, 16), (28, 16), (13, 1), (7, 19), (10, 6), (152, 24), (210, 273)]


def places(count):
    return np.arange(count, dtype=np.float32).reshape(1, 1, count)


def exact(old, new, mode, rounding, scale=None):
    at = (COORDINATES[mode](i, scale or Fraction(new, old), old, new) for i in range(new))
    return [min(max(ROUNDINGS[rounding](each), 0), old - 1) for each in at]


def resize(old, mode, rounding, scale=None, size=None):
    how = (np.float32([1, 1, scale]),) if scale else (None, np.int64([1, 1, size]))
    options = {"coordinate_transformation_mode": mode, "nearest_mode": rounding}
    return one_node("Resize", places(old), None, *how, **options)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("mode", COORDINATES)
def test_an_exact_ratio_gives_the_exact_element(mode, rounding):
    for old, new in SIZES:
        got = run(*resize(old, mode, rounding, size=new))["y0"]
        assert got.ravel().tolist() == exact(old, new, mode, rounding), (old, new)
    for old, scale in [(7, Fraction(19, 2)), (21, Fraction(3, 4)), (9, Fraction(5, 2))]:
        got = run(*resize(old, mode, rounding, scale))["y0"]
        assert got.ravel().tolist() == exact(old, int(old * scale), mode, rounding, scale), scale


@pytest.mark.parametrize(
    ("old", "scale", "mode", "rounding"),
    [
        (14, 19 / 14, "half_pixel", "round_prefer_floor"),
        (9, 4 / 7, "asymmetric", "round_prefer_ceil"),
        (10, 0.6, "asymmetric", "floor"),
        (9, 5.4, "half_pixel_symmetric", "round_prefer_floor"),
    ],
)
def test_a_rounded_scale_keeps_the_ties_of_the_ratio(old, scale, mode, rounding):
    got = run(*resize(old, mode, rounding, scale))["y0"].ravel().tolist()
    assert got == exact(old, len(got), mode, rounding, Fraction(scale).limit_denominator(20))


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "floor"])
def test_ties_are_exact_where_sizes_vary(rounding, target):
    text = f"""(float[1, 1, old] x, float[1, 1, new] like) => (float[1, 1, new] y)
        {{ sizes = Shape(like)  y = Resize<nearest_mode = "{rounding}">(x, , , sizes) }}"""
    program = fw.compile(parsed(text), **target)
    for old, new in [(3, 4), *SIZES]:
        got = program.run({"x": places(old), "like": places(new)})["y"]
        assert got.ravel().tolist() == exact(old, new, "half_pixel", rounding), (old, new)


def test_a_size_that_keeps_the_aspect_ratio_rounds_a_half_up():
    x, options = np.zeros((22, 11), np.float32), {"keep_aspect_ratio_policy": "not_larger"}
    assert run(*one_node("Resize", x, None, None, [15, 99], **options))["y0"].shape == (15, 8)


@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample_rounds_before_it_reflects(padding, corners):
    across = np.arange(-48, 49, dtype=np.float32) / 8
    grid = np.stack([across, 0 * across], -1)[None, None]
    options = {"mode": "nearest", "padding_mode": padding, "align_corners": corners}
    case = one_node("GridSample", places(8 + corners)[None] + 1, grid, fed=2, **options)
    np.testing.assert_array_equal(run(*case)["y0"], oracle.expected(*case)["y0"])
