"""Plans made by hand, on every device."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from fusewright import lang
from fusewright.core.dtypes import DType
from fusewright.errors import DeviceError, InputError, KernelError
from fusewright.fusion.buffer import Role
from fusewright.kernel.ir import Access
from fusewright.language.memory import parameter
from fusewright.plan.launches import Launch, Plan
from fusewright.runtime.targets import find_target
from tests.runtime import plans
from tests.runtime.plans import SIZE, buffer, ramp

SIMULATOR = find_target("sm_90", simulate=True)


@pytest.fixture
def found(target):
    return find_target(target.pop("target"), **target)


def test_a_later_run_leaves_earlier_outputs_alone(found):
    loaded = plans.load(found, plans.doubling(found.chip))
    results = [loaded.run({"x": ramp(i)})["y"] for i in range(3)]
    for i, result in enumerate(results):
        np.testing.assert_array_equal(result, 16 * ramp(i))


def test_a_run_supplies_its_launches_scalars(found):
    plans.check_scalars(found)


def test_setup_launches_repack_constants_of_any_layout(found):
    weights = [ramp(), ramp(0, 2 * SIZE)[::2], ramp(7)]
    loaded = plans.load(found, plans.adding_reversed(found.chip, weights))
    np.testing.assert_array_equal(loaded.run({"x": ramp()})["y"], ramp() + sum(weights)[::-1])


def test_a_fault_names_its_origin_and_leaves_the_plan_working(found):
    loaded, indices = plans.load(found, plans.gathering(found.chip, ramp())), np.arange(SIZE)
    with pytest.raises(InputError, match="an index is out of range in embed/Gather"):
        loaded.run({"indices": (indices + 1).astype(np.int32)})
    np.testing.assert_array_equal(loaded.run({"indices": indices.astype(np.int32)})["y"], ramp())


def test_a_counter_starts_every_run_at_zero(found):
    with plans.tracing("last", found.chip) as trace:
        x = parameter("x", DType.F32, SIZE, Access.READ)
        counter = parameter("counter", DType.U32, 1, Access.WRITE)
        y = parameter("y", DType.F32, 1, Access.WRITE)
        with lang.when(lang.thread().eq(0)), lang.when(counter.arrive(0, trace.blocks)):
            y.store(0, x.load(0))
    x, y = buffer("x", Role.INPUT), buffer("y", Role.OUTPUT, 1)
    launch = Launch(trace.kernel, (x, buffer("counter", Role.COUNTER, 1, DType.U32), y))
    loaded = plans.load(found, Plan((x,), (y,), (), (launch,)))
    assert [loaded.run({"x": ramp(i)})["y"].item() for i in (3, 4, 5)] == [3, 4, 5]


def test_a_plan_without_launches_gives_its_empty_output(found):
    plan = Plan((buffer("unused", Role.INPUT),), (buffer("y", Role.OUTPUT, 0),), (), ())
    assert plans.load(found, plan).run({"unused": ramp()})["y"].shape == (0,)


def test_threads_share_a_plan(found):
    loaded = plans.load(found, plans.doubling(found.chip))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: loaded.run({"x": ramp(i)})["y"], range(24)))
    np.testing.assert_array_equal(results, [16 * ramp(i) for i in range(24)])


def test_real_devices_time_a_run_and_each_launch(found):
    loaded, feeds = plans.load(found, plans.doubling(found.chip, 3)), {"x": ramp()}
    if found.simulate:
        with pytest.raises(DeviceError, match="cannot time"):
            loaded.time_run(feeds)
        return
    seconds = [loaded.time_run(feeds, 2), *loaded.time_launches(feeds, 2)]
    assert len(seconds) == 4 and min(seconds) > 0
    np.testing.assert_array_equal(loaded.run(feeds)["y"], 8 * ramp())


def test_the_simulator_keeps_a_report_for_each_launch():
    loaded = plans.load(SIMULATOR, plans.doubling(SIMULATOR.chip, 3))
    loaded.run({"x": ramp()})
    assert [report.bank_conflicts for report in loaded.reports] == [{}, {}, {}]


@pytest.mark.parametrize(
    ("kept", "message"),
    [(slice(1, None), "initialised|written"), (slice(-1), "no launch writes 128 of the 128")],
)
def test_the_simulator_flags_what_was_never_written(kept, message):
    plan = plans.doubling(SIMULATOR.chip)
    loaded = plans.load(SIMULATOR, replace(plan, launches=plan.launches[kept]))
    with pytest.raises(KernelError, match=message):
        loaded.run({"x": ramp()})
