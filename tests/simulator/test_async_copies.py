"""The copies that each thread starts and awaits for itself."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fusewright import lang
from fusewright.errors import KernelError
from fusewright.kernel.ir import Access
from fusewright.simulator import simulate
from tests.kernel.support import fault, here, ints, lines_in, run, shared_ints, tracing

pytestmark = pytest.mark.usefixtures("no_derived_barriers")


class Stage:
    """A tile of two halves, with the steps that kernels here put in different orders."""

    def __init__(self, trace, width):
        self.width, self.half = width, trace.threads * width
        self.x = ints("x", self.half + 4, Access.READ)
        self.y, self.tile = ints("y", 3 * self.half), shared_ints(2 * self.half)
        self.own = lang.thread() * width
        self.other = (lang.thread() ^ (trace.threads - 1)) * width

    def copy(self, *, to=0, start=0, valid=True):
        transfer = lang.Transfer(self.tile, self.own + to, self.x, self.own + start, self.width)
        lang.copy_async(transfer, valid)

    def copy_elsewhere(self):
        self.copy(to=self.half)

    def commit(self):
        lang.commit_copies()

    def wait(self):
        lang.await_copies()

    def wait_for_older(self):
        lang.await_copies(1)

    def read(self):
        self.y.store(lang.block() * self.half + self.own, self.tile.load(self.own, self.width))

    def read_other(self):
        self.tile.load(self.other)

    def write(self):
        self.tile.store(self.own, 1)

    def write_other(self):
        self.tile.store(self.other, 1)

    def sync(self):
        lang.barrier()


def _kernel(chip, *steps, width=4):
    """Each step is a function of the stage, or the names of some of its methods."""
    with tracing(chip) as trace:
        stage = Stage(trace, width)
        for step in steps:
            for each in step.split() if isinstance(step, str) else [step]:
                getattr(stage, each)() if isinstance(each, str) else each(stage)
    return trace.kernel


@pytest.mark.parametrize("width", [1, 2, 4])
def test_a_copy_brings_its_source_or_zeros(chip, width):
    def copy(stage):
        stage.copy(valid=lang.thread() % 3 < lang.block())

    kernel = _kernel(chip, copy, "commit wait read", width=width)
    elements = np.arange(kernel.threads * width)
    expected = np.where(elements // width % 3 < np.arange(3)[:, None], elements, 0)
    assert_array_equal(run(kernel)["y"], expected.ravel())


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("copy commit wait read", "copy commit sync read wait"),
        ("copy commit wait write", "copy commit write wait"),
        ("copy commit wait copy commit wait", "copy commit copy commit wait"),
        ("copy commit wait read", "copy wait read commit wait"),
        ("copy commit commit wait_for_older read", "copy commit wait_for_older read wait"),
        (
            "copy commit copy_elsewhere commit wait_for_older read wait",
            "copy_elsewhere commit copy commit wait_for_older read wait",
        ),
    ],
)
def test_the_destination_is_poison_until_its_batch_is_awaited(chip, right, wrong):
    run(_kernel(chip, right))
    fault(_kernel(chip, wrong), r"race on tile\[0\].* copy by thread 0 .* is not awaited")


@pytest.mark.parametrize("touch", ["read_other", "write_other"])
def test_other_threads_need_a_barrier_after_the_wait(chip, touch):
    run(_kernel(chip, "copy commit wait sync", touch))
    fault(_kernel(chip, "copy commit sync wait", touch), "race on tile")

    def in_last_warp(stage):  # which the simulator runs after every wait
        with lang.when(lang.warp() > 0):
            getattr(stage, touch)()

    fault(_kernel(chip, "copy commit sync wait", in_last_warp), "race on tile.* nothing to order")


@pytest.mark.parametrize("touch", ["read_other", "write_other"])
def test_a_copy_is_ordered_after_earlier_uses(chip, touch):
    run(_kernel(chip, "write sync", touch, "sync copy commit wait"))
    message = fault(_kernel(chip, "write sync", touch, "copy commit wait"), "race on tile")
    assert len(lines_in(message)) == 2


def test_each_thread_counts_its_own_batches(chip):
    def kernel(committers):
        def commit_again(stage):
            with lang.when(lang.thread() < committers):
                stage.commit()

        return _kernel(chip, "copy commit", commit_again, "wait_for_older read wait")

    run(kernel(2 * chip.lanes))
    fault(kernel(5), "read by thread 5 .* not awaited")


@pytest.mark.parametrize("wrong", ["copy", "copy commit", "copy wait"])
def test_a_copy_in_flight_at_the_end(chip, wrong):
    run(_kernel(chip, "copy commit commit wait_for_older commit"))
    fault(_kernel(chip, wrong), "copy by thread 0 .* still in flight")


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"start": 2}, r"x\[2:6\].* not aligned to 4"),
        ({"to": 1}, r"tile\[1:5\].* not aligned to 4"),
        ({"start": 8, "valid": False}, r"x\[.* out of bounds"),
        ({"to": -4}, r"tile\[.* out of bounds"),
    ],
)
def test_a_copy_from_or_to_the_wrong_place(chip, options, problem):
    run(_kernel(chip, lambda stage: stage.copy(to=4, start=4), "commit wait"))
    fault(_kernel(chip, lambda stage: stage.copy(**options), "commit wait"), problem)


def test_only_a_valid_copy_reads_its_source(chip):
    def report(valid, written):
        steps = lambda stage: stage.copy(valid=valid), lambda _: lang.grid_dependency_wait()
        kernel = _kernel(chip, *steps, "commit wait")
        x, y = (np.zeros(each.size, np.int32) for each in kernel.parameters)
        return simulate(kernel, [x, y], [np.full(x.size, written), None])

    assert [each.name for each in report(True, True).early_reads] == ["x"]
    assert not report(False, False).early_reads
    with pytest.raises(KernelError, match=r"x\[0\] is uninitialised"):
        report(True, False)


@pytest.mark.parametrize(("stride", "extra_per_8_lanes"), [(4, 0), (8, 1), (32, 7)])
def test_bank_conflicts(chip, stride, extra_per_8_lanes):
    with tracing(chip) as trace:
        x, tile = ints("x", 4), shared_ints(32 * trace.threads)
        _, line = lang.copy_async(lang.Transfer(tile, lang.thread() * stride, x, 0, 4)), here()
        lang.commit_copies()
        lang.await_copies()
    extra = extra_per_8_lanes * 3 * trace.threads // 8
    report = simulate(trace.kernel, [np.zeros(4, np.int32)])
    assert report.bank_conflicts == ({line: extra} if extra else {})
