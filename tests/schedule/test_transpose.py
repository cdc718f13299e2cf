"""Pointwise work whose operands turn around in shared memory."""

from dataclasses import replace

import numpy as np
import pytest

from fusewright.core.dtypes import DType
from fusewright.graph import builder as b
from fusewright.kernel import ir
from fusewright.schedule.generic.pointwise import Pointwise
from fusewright.schedule.generic.transpose import TiledTranspose
from fusewright.target.chips import named_chip
from tests.models.building import model_of
from tests.support.graph_runner import (
    SM_90,
    SMALL_GPU,
    Sketch,
    access_bytes,
    check_config,
    configs,
    loads_from,
    only_launch,
    statements,
)
from tests.support.one_plan import OnePlan

F16, F32 = DType.F16, DType.F32
PERMUTATIONS = {
    "square": (F16, (128, 192), (1, 0)),
    "odd": (F16, (67, 131), (1, 0)),
    "to_channels_last": (F32, (2, 40, 7, 14), (0, 2, 3, 1)),
    "three_channels": (F16, (2, 3, 40, 40), (0, 2, 3, 1)),
    "to_three_planes": (DType.U8, (2, 40, 44, 3), (0, 3, 1, 2)),
    "filters": (DType.BF16, (20, 72, 3, 3), (0, 2, 3, 1)),
    "reversed": (DType.F64, (9, 10, 11, 12), (3, 2, 1, 0)),
    "pairs": (F16, (50, 70, 2), (1, 0, 2)),
    "flags": (DType.BOOL, (80, 100), (1, 0)),
    "fp8": (DType.F8E4M3, (80, 96), (1, 0)),
}


def check_exactly(s, y, chip):
    (config,) = configs(s.graph(y), chip)
    assert isinstance(config, TiledTranspose)
    return check_config(s.graph(y), s.feeds, chip, lambda each: each[0])


@pytest.mark.parametrize("name", PERMUTATIONS)
def test_permutations(name):
    dtype, shape, order = PERMUTATIONS[name]
    s = Sketch()
    x = s.fed(s.rng.integers(0, 2 if dtype is DType.BOOL else 100, shape).astype(dtype.numpy))
    check_exactly(s, b.transpose(x, order), SMALL_GPU)


@pytest.mark.parametrize("chip", ["gfx942", "gfx1100"])
@pytest.mark.parametrize("name", ["odd", "filters"])
def test_amd(name, chip):
    dtype, shape, order = PERMUTATIONS[name]
    s = Sketch(dtype)
    check_exactly(s, b.transpose(s.input(*shape), order), replace(named_chip(chip), processors=2))


def turned(x):
    return b.transpose(x, (1, 0))


FUSED = {
    "two_orders": lambda s: (
        b.transpose(s.input(20, 24, 12), (2, 0, 1))
        + b.transpose(s.input(24, 12, 20), (1, 2, 0)) * s.input(12, 20, 24)
    ),
    "broadcast": lambda s: turned(s.input(72, 80)) * s.input(72) + s.input(3, 80, 1),
    "joined": lambda s: turned(b.concat([s.input(30, 88), s.input(42, 88)], 0)),
    "padded": lambda s: turned(b.pad(b.pad(s.input(70, 70), 0, 1, 1), 1, 2, 3)),
    "every_other": lambda s: turned(b.slice_axis(s.input(70, 150), 1, 1, None, 2)),
    "gathered": lambda s: turned(b.gather(s.input(9, 72), s.fed(s.rng.integers(0, 9, 70)))),
}


@pytest.mark.parametrize("name", FUSED)
def test_with_other_work(name):
    s = Sketch(F16)
    check_exactly(s, FUSED[name](s), SMALL_GPU)


def test_run_time_extents():
    model = model_of(
        "(float[n, 24, h] x) => (float[n, h, 24] y)", "y = Transpose <perm = [0, 2, 1]> (x)"
    )
    plan = OnePlan(model, {"n": 2, "h": 2000}, "sm_90", simulate=True)
    assert plan.compiled.plan.launches[0].config.startswith("TiledTranspose")
    for n, h in [(1, 1), (2, 67), (3, 128)]:
        x = np.random.default_rng(h).standard_normal((n, 24, h), np.float32)
        got = plan.run({"x": x}, {"n": n, "h": h})["y"]
        np.testing.assert_array_equal(got, x.transpose(0, 2, 1))


@pytest.mark.parametrize(
    ("shape", "order"),
    [
        ((8192, 8192), (1, 0)),
        ((32, 3, 224, 224), (0, 2, 3, 1)),
        ((32, 56, 56, 96), (0, 3, 1, 2)),
        ((512, 256, 3, 3), (0, 2, 3, 1)),
    ],
)
def test_both_sides_move_whole_vectors(shape, order):
    s = Sketch(F16)
    launch = only_launch(s.graph(b.transpose(s.unfed(*shape), order)))
    assert {access_bytes(load) for load in loads_from(launch, "x0")} == {16}
    stores = statements(launch.kernel.body, ir.Store)
    assert {(each.value.type.width, min(each.alignment, 8)) for each in stores} == {(8, 8)}


def test_a_square_has_no_bank_conflicts():
    s = Sketch(F16)
    assert check_exactly(s, turned(s.input(128, 128)), SMALL_GPU)[1].bank_conflicts == {}


@pytest.mark.parametrize(("shape", "order"), [((640, 8, 64), (1, 0, 2)), ((130, 140), (1, 0))])
def test_whole_sectors_and_small_operands_need_no_turning(shape, order):
    s = Sketch()
    (config,) = configs(s.graph(b.transpose(s.unfed(*shape), order)), SM_90)
    assert isinstance(config, Pointwise)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "order"), [((4099, 2050), (1, 0)), ((8, 96, 56, 56), (0, 2, 3, 1))]
)
def test_at_real_sizes(shape, order):
    s = Sketch(F16)
    s.check({"target": "cuda"}, b.transpose(s.input(*shape), order))
