"""Bulk copies and their mbarriers."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fusewright import lang
from fusewright.kernel.ir import Access
from tests.kernel.support import fault, ints, lines_in, run, shared_ints, tracing

pytestmark = pytest.mark.usefixtures("no_derived_barriers")


class Stage:
    """A block's tile and one mbarrier, with the steps that kernels here put in different orders."""

    def __init__(self, trace, copier):
        self.threads, self.is_copier = trace.threads, lang.thread().eq(copier)
        self.x = ints("x", 6 * self.threads + 4, Access.CONSTANT)
        self.y = ints("y", 3 * self.threads)
        self.tile, self.signals = shared_ints(2 * self.threads), lang.Signals("full", 2)

    def init(self):
        with lang.when(self.is_copier):
            self.signals.init(0)
            self.signals.init(1)

    def copy(self, part=0, *, slot=0, to=0, skew=0):
        start = (lang.block() * 2 + part) * self.threads + skew
        with lang.when(self.is_copier):
            transfer = lang.Transfer(self.tile, to * self.threads, self.x, start, self.threads)
            self.signals.copy(slot, [transfer])

    def wait(self, phase=0, *, slot=0):
        self.signals.wait(slot, phase)

    def read(self):
        self.y.store(lang.block() * self.threads + lang.thread(), self.tile.load(lang.thread()))

    def write(self):
        self.tile.store(lang.thread(), 1)

    def sync(self):
        lang.barrier()


def _kernel(chip, *steps, copier=0):
    """Each step is a method's name, or a function of the stage."""
    with tracing(chip) as trace:
        stage = Stage(trace, copier)
        for step in steps:
            getattr(stage, step)() if isinstance(step, str) else step(stage)
    return trace.kernel


def _assert_copied(kernel, part):
    expected = np.arange(6 * kernel.threads).reshape(3, 2, -1)[:, part]
    assert_array_equal(run(kernel)["y"], expected.ravel())


START = "init", "sync", "copy"


def _copy_again(stage):
    stage.copy(1)


def _wait_again(stage):
    stage.wait(1)


@pytest.mark.parametrize("copier_warp", [0, 1])
def test_a_copy_arrives_whichever_warp_starts_it(chip, copier_warp):
    _assert_copied(_kernel(chip, *START, "wait", "read", copier=copier_warp * chip.lanes), 0)


@pytest.mark.parametrize(("touch", "verb"), [("read", "read"), ("write", "written")])
def test_the_destination_is_poison_until_the_wait(chip, touch, verb):
    run(_kernel(chip, *START, "wait", touch))
    wrong = _kernel(chip, *START, "sync", touch, "wait")
    message = fault(wrong, rf"tile\[0\] is {verb} by thread 0 .* has not awaited")
    assert len(lines_in(message)) == 2


def test_another_threads_wait_does_not_count(chip):
    def first_warp_waits(stage):
        with lang.when(lang.warp() < 1):
            stage.wait()

    wrong = _kernel(chip, *START, first_warp_waits, "sync", "read")
    fault(wrong, f"read by thread {chip.lanes} .* has not awaited")


def test_an_earlier_phase_does_not_count(chip):
    again = *START, "wait", "sync", _copy_again
    _assert_copied(_kernel(chip, *again, _wait_again, "read"), 1)
    fault(_kernel(chip, *again, "read", _wait_again), "has not awaited")


@pytest.mark.parametrize("touch", ["read", "write"])
def test_a_copy_over_what_is_still_in_use(chip, touch):
    refill = lambda stage: stage.copy(1, slot=1), lambda stage: stage.wait(slot=1), "read"
    _assert_copied(_kernel(chip, *START, "wait", touch, "sync", *refill), 1)
    fault(_kernel(chip, *START, "wait", touch, *refill), "race on tile.* by a bulk copy")


def test_a_copy_over_one_in_flight(chip):
    def kernel(to):
        second = lambda stage: stage.copy(slot=1, to=to), lambda stage: stage.wait(slot=1)
        return _kernel(chip, *START, *second, "wait")

    run(kernel(1))
    fault(kernel(0), r"tile\[0\] is copied to .* has not awaited")


def test_a_slot_has_one_phase_at_a_time(chip):
    def elsewhere(stage):
        stage.copy(to=1)

    run(_kernel(chip, *START, "wait", "sync", elsewhere, _wait_again))
    fault(_kernel(chip, *START, elsewhere), r"full\[0\] is given another .* may be in flight")
    for copier in (0, chip.lanes):
        wrong = _kernel(chip, *START, "wait", elsewhere, _wait_again, copier=copier)
        fault(wrong, r"race on full\[0\].* overtaken")
    fault(_kernel(chip, *START, "wait", "sync", elsewhere, "wait"), "overtaken")
    fault(_kernel(chip, *START, _wait_again), "awaits phase 1 .* not ordered after")


def test_two_threads_start_one_phase(chip):
    def all_copy(stage):
        stage.signals.copy(0, [lang.Transfer(stage.tile, lang.lane() % 2 * 4, stage.x, 0, 4)])

    fault(_kernel(chip, "init", "sync", all_copy), r"race on full\[0\]: bulk copies .* at once")


def test_initialising_again_starts_from_phase_zero(chip):
    kernel = _kernel(chip, *START, "wait", "sync", "init", "sync", _copy_again, "wait", "read")
    _assert_copied(kernel, 1)
    fault(_kernel(chip, *START, "init"), "initialised again .* may be in flight")


def test_an_mbarrier_before_its_initialisation(chip):
    _assert_copied(_kernel(chip, "init", "copy", "sync", "wait", "read"), 0)
    fault(_kernel(chip, "copy"), r"full\[0\] is uninitialised when used before InitMbarrier")
    for copier in (0, chip.lanes):
        fault(_kernel(chip, "init", "copy", "wait", copier=copier), r"race on full\[0\]")


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"skew": 2}, r"x\[2:.* not aligned to 4"),
        ({"part": 1, "skew": 8}, r"x\[.* out of bounds"),
        ({"to": 2}, r"tile\[.* out of bounds"),
        ({"slot": 2}, r"full\[2\].* out of bounds"),
    ],
)
def test_a_copy_from_or_to_the_wrong_place(chip, options, problem):
    run(_kernel(chip, "init", "sync", lambda stage: stage.copy(1, to=1, skew=4), "wait"))
    fault(_kernel(chip, "init", "sync", lambda stage: stage.copy(**options), "wait"), problem)


def test_a_copy_in_flight_at_the_end(chip):
    fault(_kernel(chip, *START), r"copy on full\[0\] by thread 0 .* still in flight")


def test_a_wait_for_nothing_deadlocks(chip):
    fault(_kernel(chip, "init", "sync", "wait"), r"deadlock: thread 0 of block 0 .* full\[0\]")
    fault(_kernel(chip, "init", "sync", "wait", "sync", "copy"), "deadlock")


def test_warps_may_swap_roles_from_block_to_block(chip):
    def consume_or_produce(stage):
        at = lang.block() * stage.threads + lang.thread()
        stage.y.store(at, stage.y.load(at) + 1)
        stage.is_copier = lang.lane().eq(0)
        with lang.when(lang.warp().eq(lang.block() % 2)):
            stage.wait()
        with lang.otherwise():
            stage.copy()

    result = run(_kernel(chip, "init", "sync", consume_or_produce))
    assert_array_equal(result["y"], np.arange(6 * chip.lanes) + 1)
