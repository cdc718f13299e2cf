"""Rows whose statistics get launches of their own."""

from dataclasses import replace

import numpy as np
import pytest

from fusewright import passes
from fusewright.core.dtypes import DType
from fusewright.graph import builder as b
from fusewright.ops.norms import group_norm, moments, standardize
from fusewright.schedule.generic.statistics import BY_PARTS, SHARED
from fusewright.target.chips import host_cpu, named_chip
from tests.models.building import model_of
from tests.support.graph_runner import SM_90, Sketch, access_bytes, groups, loads_from
from tests.support.one_plan import OnePlan

FEW_PROCESSORS = replace(SM_90, processors=4)


def normalised(s, x, count, axis):
    channels = x.shape[axis]
    return group_norm(x, count, 1e-5, s.input(channels), s.input(channels), axis).value


def reasons(graph, chip):
    return [each.reason for each in groups(graph, chip)[:-1]]


CASES = {
    "channels_first": (lambda s: normalised(s, s.input(1, 8, 4096), 2, 1), [BY_PARTS, SHARED]),
    "channels_last": (lambda s: normalised(s, s.input(2, 131, 40), 4, 2), [BY_PARTS, SHARED]),
    "instances": (lambda s: normalised(s, s.input(1, 1100, 8), 8, 2), [BY_PARTS, SHARED]),
    "softmax": (lambda s: b.softmax(s.input(1, 17001), 1), [BY_PARTS, SHARED]),
    "softmax_down": (lambda s: b.softmax(s.input(1030, 12), 0), [BY_PARTS, SHARED]),
    "log_softmax": (lambda s: b.log_softmax(s.input(1, 17000), 1), [SHARED, SHARED]),
    "variance": (lambda s: moments(s.input(1200, 8), [0])[1], [BY_PARTS]),
    "turned": (
        lambda s: b.transpose(standardize(s.input(130, 72), 1, 1e-5).value, (1, 0)),
        [SHARED],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_results(name):
    s, (make, expected) = Sketch(DType.F16 if "last" in name else DType.F32), CASES[name]
    y = make(s)
    assert reasons(s.graph(y), FEW_PROCESSORS) == expected
    assert reasons(s.graph(y), host_cpu()) == []
    s.check(FEW_PROCESSORS, y)


@pytest.mark.parametrize("chip", ["gfx942", "gfx1100"])
def test_amd(chip):
    s = Sketch(DType.F16)
    y = CASES["channels_last"][0](s)
    assert len(s.check(replace(named_chip(chip), processors=4), y).plan.launches) == 3


def test_nothing_cancels_far_from_zero():
    s = Sketch()
    x = s.normal(1300, 8) + np.float32(3000)
    x[0, :4] = 0
    assert len(s.check(FEW_PROCESSORS, moments(s.fed(x), [0])[1]).plan.launches) == 2


def test_parts_of_a_softmax_that_are_not_finite():
    s = Sketch()
    x = s.normal(1100, 8)
    x[:600, 0], x[:, 1], x[700, 2], x[5, 3] = -np.inf, -np.inf, np.nan, np.inf
    x[:300, 4] += 200
    assert len(s.check(FEW_PROCESSORS, b.softmax(s.fed(x), 0)).plan.launches) == 3


def test_a_row_with_a_run_time_extent_may_have_empty_parts():
    body = "y = MeanVarianceNormalization <axes = [0]> (x)"
    model = model_of("(float[n, 8] x) => (float[n, 8] y)", body)
    plan = OnePlan(model, {"n": 65536}, "sm_90", simulate=True)
    assert len(plan.compiled.plan.launches) == 3
    x = np.random.default_rng(0).standard_normal((300, 8), np.float32)
    got = plan.run({"x": x}, {"n": 300})["y"]
    np.testing.assert_allclose(got, (x - x.mean(0)) / x.std(0), atol=1e-5)


@pytest.mark.parametrize(("shape", "axis"), [((2, 320, 64, 64), 1), ((2, 64, 64, 320), 3)])
def test_a_group_norm_fills_the_chip_with_whole_vectors(shape, axis):
    s = Sketch(DType.F16)
    first, _, last = passes.plan(s.graph(normalised(s, s.unfed(*shape), 32, axis)), SM_90).launches
    for launch in (first, last):
        assert launch.kernel.blocks >= 2 * SM_90.processors
        assert {access_bytes(load) for load in loads_from(launch, "x0")} == {16}


def test_many_rows_stay_one_kernel():
    s = Sketch(DType.F16)
    assert reasons(s.graph(standardize(s.unfed(4096, 16384), 1, 1e-5).value), SM_90) == []


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "axis"), [((2, 320, 64, 64), 1), ((2, 63, 65, 320), 3)])
def test_at_real_sizes(shape, axis):
    s = Sketch(DType.F16)
    s.check({"target": "cuda"}, normalised(s, s.input(*shape), 32, axis))
