"""What the garbage collector may free, and when."""

import gc
from functools import partial
from types import FrameType

import numpy as np
import pytest

import fusewright as fw
from fusewright.runtime.targets import find_target
from tests.models.building import ModelBuilder, model_of
from tests.runtime import plans
from tests.runtime.plans import ramp
from tests.runtime.test_cuda_stand_in import Machine
from tests.session.kernels.test_launch import GEOMETRY, tuned

PACKAGE = fw.__path__[0]


@pytest.fixture(params=["cpu", "stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def loader(request):
    """Each call gives a new program, which multiplies by 16 and leaves its result on the device."""
    if request.param == "stand-in":
        machine = Machine()
        chip, device, load = machine.chip, machine.device, machine.load
    else:
        found = find_target(request.param)
        chip, device = found.chip, found.open()
        load = partial(plans.load, found, device=device)

    def program():
        loaded = load(plans.doubling(chip))
        return lambda x: loaded.run({"x": device.resident(x)})["y"]

    return program


class Cycle:
    """Only the collector frees it. It then hands its contents to `at_last`."""

    def __init__(self, contents, at_last=lambda contents: None):
        self.itself, self.contents, self.at_last = self, contents, at_last

    def __del__(self):
        self.at_last(self.contents)


def test_an_output_that_dies_in_a_cycle_leaves_later_ones_their_own_memory(loader):
    run = loader()
    Cycle(run(ramp()))
    gc.collect()
    results = [run(ramp(n)) for n in range(9)]
    np.testing.assert_array_equal([*map(np.asarray, results)], [16 * ramp(n) for n in range(9)])


def test_an_output_that_a_finaliser_keeps_is_not_written_again(loader):
    run, kept = loader(), []
    Cycle(run(ramp()), kept.append)
    gc.collect()
    np.testing.assert_array_equal(run(ramp(1)), 16 * ramp(1))
    np.testing.assert_array_equal(kept[0], 16 * ramp())


def test_a_program_runs_in_a_finaliser_and_after_it(loader):
    kept = []
    Cycle(loader(), lambda run: kept.extend([run, np.asarray(run(ramp()))]))
    gc.collect()
    run, result = kept
    np.testing.assert_array_equal(result, 16 * ramp())
    np.testing.assert_array_equal(run(ramp(1)), 16 * ramp(1))


def test_a_cycle_that_stays_dead_frees_all_of_its_program():
    machine = Machine()
    loaded = machine.load(plans.doubling(machine.chip))
    Cycle([loaded, loaded.run({"x": machine.device.resident(ramp())})])
    del loaded
    gc.collect()
    assert not machine.api.memory and not machine.api.functions


def _compiling():
    b = ModelBuilder(np.float16, seed=0)
    product = b.op("MatMul", b.input("x", 131, 203), b.normal(203, 75))  # TMA cannot take its rows
    fw.compile(b.finish(product, 131, 75)[0], "sm_90", simulate=True)


def _refusing_some_sizes():
    model = model_of("(float[n] x) => (float[?, 4] y)", "y = Reshape (x, $[-1,4])")
    fw.compile(model, "cpu", shapes={"x": [(1, 14)]})


def _tuning():
    tuned().on("sm_90", simulate=True)[GEOMETRY](ramp(128), 1)


@pytest.mark.parametrize("work", [_compiling, _refusing_some_sizes, _tuning])
def test_no_frame_waits_for_the_collector(work):
    """One would keep its callers' frames, and all the arrays that those name."""

    def frames():
        return {each for each in gc.get_objects() if type(each) is FrameType}

    work()  # for what it imports
    gc.disable()
    try:
        before = frames()
        work()
        assert not [each for each in frames() - before if PACKAGE in each.f_code.co_filename]
    finally:
        gc.enable()
