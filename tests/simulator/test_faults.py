"""Faults of one access or one statement, each beside a kernel that differs only in being right."""

from dataclasses import replace

import numpy as np
import pytest

from fusewright import lang
from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.kernel.ir import Access
from fusewright.simulator import simulate
from tests.kernel.support import fault, here, ints, lines_in, run, shared_ints, tracing

READ = Access.READ


def test_a_load_past_the_end(chip):
    def kernel(limit):
        with tracing(chip) as trace:
            x = ints("x", 42, READ)
            with lang.when(lang.thread() + lang.block() < limit):
                _, line = x.load(lang.thread() + lang.block(), 3), here()
        return trace.kernel, line

    run(kernel(40)[0])
    wrong, line = kernel(41)
    message = fault(wrong, r"x\[40:43\], used by thread 40 of block 0 .* out of bounds")
    assert lines_in(message) == {line}


def test_a_negative_offset_into_shared_memory(chip):
    def kernel(shift):
        with tracing(chip) as trace:
            shared_ints(trace.threads).store(lang.thread() - shift, 1)
        return trace.kernel

    run(kernel(0))
    fault(kernel(1), r"tile\[-1\].* out of bounds")


def test_a_prefetch_may_be_out_of_bounds(chip):
    with tracing(chip) as trace:
        ints("x", 2, READ).prefetch(1000)
    assert run(trace.kernel)["x"].tolist() == [0, 1]


def test_a_false_alignment(chip):
    def kernel(stride):
        with tracing(chip) as trace:
            ints("x", 1000, READ).load(lang.thread() * stride, 2, alignment=4)
        return trace.kernel

    run(kernel(4))
    fault(kernel(2), r"x\[2:4\], used by thread 1 .* not aligned to 4")


def test_uninitialised_shared_memory(chip):
    def kernel(filled):
        with tracing(chip) as trace:
            tile = shared_ints(8)
            with lang.when(lang.thread() < filled):
                tile.store(lang.thread(), 1)
            tile.load(lang.thread() % 8)
        return trace.kernel

    run(kernel(8))
    fault(kernel(7), r"tile\[7\] is uninitialised when read by thread 7 ")


def test_uninitialised_global_memory(chip):
    with tracing(chip, warps=1, blocks=1) as trace:
        x, y = ints("x", 4 * chip.lanes, READ), ints("y", 2 * chip.lanes)
        y.store(lang.thread() * 2, x.load(lang.thread() * 4, 4, alignment=4)[0])
    arguments = [np.zeros(each.size, np.int32) for each in trace.kernel.parameters]
    known = [np.ones(4 * chip.lanes, bool), np.zeros(2 * chip.lanes, bool)]
    simulate(trace.kernel, arguments, known)
    assert known[1].tolist() == [True, False] * chip.lanes
    known[0][14] = False
    with pytest.raises(KernelError, match=r"x\[14\] is uninitialised when read by thread 3 "):
        simulate(trace.kernel, arguments, known)


def test_an_uninitialised_variable(chip):
    def kernel(setters, readers):
        variable = ir.Register(ir.Type(DType.I32))
        with tracing(chip) as trace:
            with lang.when(lang.thread() < setters):
                trace.add(ir.Set, variable, lang.thread().ir)
            with lang.when(lang.thread() < readers):
                trace.define(ir.Get, variable.type, variable)
        return trace.kernel

    run(kernel(5, 5))
    fault(kernel(5, 6), "variable is uninitialised when read by thread 5 ")
    fault(kernel(0, 1), "variable is uninitialised when read by thread 0 ")


@pytest.mark.parametrize("access", [Access.CONSTANT, READ])
def test_a_store_to_a_read_only_parameter(chip, access):
    with tracing(chip, blocks=1) as trace:
        ints("x", trace.threads).store(lang.thread(), 7)
    assert set(run(trace.kernel)["x"]) == {7}
    with tracing(chip, blocks=1) as trace:
        x, at = ints("x", trace.threads, access), lang.thread().ir
        trace.add(ir.Store, x.memory, at, 1, at)  # the language itself would refuse
    fault(trace.kernel, rf"x\[0\] is written .* access is {access.name}")


def _under(chip, condition, operation):
    with tracing(chip) as trace, lang.when(condition()):
        operation()
    return trace.kernel


@pytest.mark.parametrize(
    "operation",
    [
        lambda: lang.barrier(warp_only=True),
        lambda: lang.lane_read(lang.thread(), 0),
        lambda: lang.lane_reduce(Op.ADD, lang.thread(), 2),
    ],
)
def test_a_warp_operation_that_some_lanes_skip(chip, operation):
    run(_under(chip, lambda: lang.warp().eq(lang.block()), operation))
    wrong = _under(chip, lambda: lang.thread() < chip.lanes + 4, operation)
    fault(wrong, f"divergent control flow: thread {chip.lanes + 4} of block 0 does not")


def test_a_barrier_that_some_threads_skip(chip):
    run(_under(chip, lambda: lang.block().eq(1), lang.barrier))
    fault(_under(chip, lambda: lang.lane() < 3, lang.barrier), "divergent.* thread 3 of block 0")
    second_warp = f"divergent.* thread {chip.lanes} of block"
    fault(_under(chip, lambda: lang.warp() < 1, lang.barrier), f"{second_warp} 0")
    fault(_under(chip, lambda: lang.warp() * lang.block() < 2, lang.barrier), f"{second_warp} 2")


def test_warps_at_different_barriers(chip):
    with tracing(chip) as trace:
        with lang.when(lang.warp() < 1):
            lang.barrier()
        with lang.otherwise():
            lang.barrier()
    fault(trace.kernel, "Barrier .* divergent")


def test_a_lane_outside_the_warp(chip):
    with tracing(chip) as trace:
        lang.lane_read(lang.thread(), lang.lane() + 1)
    fault(trace.kernel, f"thread {chip.lanes - 1} .* outside its warp")


def test_a_store_before_the_producer_has_finished(chip):
    def kernel(access):
        with tracing(chip, blocks=1) as trace:
            ints("y", trace.threads, access).store(lang.thread(), 1)
            lang.grid_dependency_wait()
        return trace.kernel

    run(kernel(Access.FLAG))
    fault(kernel(Access.WRITE), "y is written by thread 0 .* before GridDependencyWait")


def test_a_thread_that_never_awaits_the_producer(chip):
    run(_under(chip, lambda: lang.thread() >= 0, lang.grid_dependency_wait))
    wrong = _under(chip, lambda: lang.thread() < 9, lang.grid_dependency_wait)
    fault(wrong, "thread 9 of block 0 ends without passing GridDependencyWait")


def test_early_reads_are_reported(chip):
    with tracing(chip, blocks=1) as trace:
        early, late, y = ints("early", 1, READ), ints("late", 1, READ), ints("y", trace.threads)
        first = early.load(0)
        lang.launch_dependents()
        lang.grid_dependency_wait()
        y.store(lang.thread(), first + late.load(0))
    arguments = [np.zeros(each.size, np.int32) for each in trace.kernel.parameters]
    assert simulate(trace.kernel, arguments).early_reads == {early.memory}
    body = tuple(each for each in trace.kernel.body if not isinstance(each, ir.GridDependencyWait))
    assert not simulate(replace(trace.kernel, body=body), arguments).early_reads
