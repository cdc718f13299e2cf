"""The vectors that a GPU's pointwise kernels move."""

import numpy as np
import pytest

from fusewright.core.dtypes import DType
from fusewright.fusion import expr as e
from fusewright.graph import builder as b
from fusewright.kernel import ir
from fusewright.ops.resampling import pick_nearest
from tests.models.building import model_of
from tests.support.graph_runner import SM_90, Sketch, groups, only_launch, statements
from tests.support.one_plan import OnePlan


def doubled(x, axis):
    return pick_nearest(x, axis, b.constant(np.arange(2 * x.shape[axis], dtype=np.float32) // 2))


WORK = {
    "odd_lines": lambda s: s.input(8, 16, 49) + s.input(16, 1),
    "odd_pieces": lambda s: b.concat([s.input(16, 21), s.input(16, 40)], 1),
    "narrowed": lambda s: s.fed(np.ones((4, 64), np.float32)).cast(DType.F16),
    "upsampled": lambda s: doubled(doubled(s.input(3, 8, 12), 1), 2),
}


@pytest.mark.parametrize("name", WORK)
def test_every_store_is_whole_and_aligned(name):
    s = Sketch(DType.F16)
    y = WORK[name](s)
    stores = statements(only_launch(s.graph(y)).kernel.body, ir.Store)
    assert {(each.value.type.width, min(each.alignment, 8)) for each in stores} == {(8, 8)}
    s.check(SM_90, y)


def test_upsampling_by_a_whole_factor_looks_nothing_up():
    s = Sketch()
    (group,) = groups(s.graph(WORK["upsampled"](s)))
    assert not e.lookups(group.nest.value)


@pytest.mark.parametrize("chip", ["sm_90", "gfx942"])
def test_lanes_take_the_elements_of_ragged_lines_in_turn(chip):
    model = model_of("(float[3, n] x, float[3, 1] r) => (float[3, n] y)", "y = Add (x, r)")
    plan = OnePlan(model, {"n": 1000}, chip, simulate=True)
    assert "stripe=32" in plan.compiled.plan.launches[0].config
    for n in (1, 128, 301):
        x, r = np.arange(3 * n, dtype=np.float32).reshape(3, n), np.float32([[1], [2], [3]])
        np.testing.assert_array_equal(plan.run({"x": x, "r": r}, {"n": n})["y"], x + r)
