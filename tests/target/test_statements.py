"""Memory, control flow and cooperation, by running them."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from fusewright import lang
from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.kernel.ir import Access
from fusewright.language.tracer import tracing
from fusewright.target.chips import host_cpu, named_chip
from fusewright.target.compile import generate
from tests.target.machines import GPU, machine_named, random_bits, run_in_place, sink, source

SIZES = [DType.BOOL, DType.U8, DType.BF16, DType.F32, DType.I64]
INT32_MAX = 2**31 - 1


@pytest.fixture(params=["host", "sse2", GPU])
def machine(request):
    return machine_named(request.param)


def one_warp(machine):
    return tracing("kernel", machine.chip, blocks=1, threads=machine.chip.lanes)


@pytest.mark.parametrize("dtype", SIZES, ids=str)
def test_vectors_move_whole_and_touch_nothing_else(machine, dtype):
    data, shapes = random_bits(dtype, 64), [(1, 1), (3, 2), (7, 4), (24, 8), (31, 16)]
    cases = list(itertools.product(shapes, lang.Cache))
    with one_warp(machine) as trace, lang.when(lang.thread().eq(0)):
        x = source(dtype, 64, Access.CONSTANT)
        for (width, start), cache in cases:
            loaded = x.load(start, width, alignment=start, cache=cache)
            sink(dtype, 64).store(start, loaded, alignment=start)
    for ((width, start), _), got in zip(cases, machine.run(trace.kernel, data)[1:], strict=True):
        wanted = np.zeros_like(data)
        wanted[start : start + width] = data[start : start + width]
        assert got.tobytes() == wanted.tobytes()


@pytest.mark.parametrize("dtype", SIZES, ids=str)
def test_gathers_and_scatters(machine, dtype):
    data, places = random_bits(dtype, 64), np.random.default_rng(0).permutation(64)[:16]
    cases = [(DType.I32, 16), (DType.I64, 3), (DType.U32, 5)]
    with one_warp(machine) as trace:
        x, indices = source(dtype, 64), source(DType.I32, 16)
        for index_type, width in cases:
            at = indices.load(0, width).to(index_type)
            sink(dtype, 64).store(63 - at, x.load(at))
    for (_, width), got in zip(cases, machine.run(trace.kernel, data, places)[2:], strict=True):
        wanted = np.zeros_like(data)
        wanted[63 - places[:width]] = data[places[:width]]
        assert got.tobytes() == wanted.tobytes()


def test_an_offset_may_wrap_or_be_negative_on_its_way(machine):
    with one_warp(machine) as trace:
        x, bases, y = source(DType.I32, 64), source(DType.I32, 3), sink(DType.I32, 16)
        negative, huge, lowest = (bases.load(at) for at in range(3))
        with lang.loop(0, 4) as at:
            offsets = [
                (negative + at) * 2 + 20,
                huge + INT32_MAX + 7 + at,
                lowest - INT32_MAX + at,
                (negative << 1) + 40 - at * 3,
            ]
            y.store(at * 4, lang.join([x.load(offset) for offset in offsets]))
            x.prefetch(huge + at)
    got = machine.run(trace.kernel, np.arange(64), [-9, INT32_MAX, -(2**31)])[-1]
    assert got.tolist() == [n for at in range(4) for n in (2 + 2 * at, 5 + at, 1 + at, 22 - 3 * at)]


@pytest.mark.parametrize("are_known", [False, True], ids=["loaded bounds", "literal bounds"])
def test_loops_count_as_range_does_however_they_are_unrolled(machine, are_known):
    bounds = [(0, 0), (5, 2), (0, 1), (0, 12), (-7, 10), (3, 26), (INT32_MAX - 20, INT32_MAX)]
    cases = list(itertools.product(range(len(bounds)), [(1, 1), (3, 1), (1, 4), (3, 3)]))
    with one_warp(machine) as trace:
        table, y = source(DType.I32, 2 * len(bounds)), sink(DType.U64, len(cases))
        for place, (row, (step, unroll)) in enumerate(cases):
            loaded = table.load(2 * row), table.load(2 * row + 1)
            known = (lang.literal(bound, DType.I32) for bound in bounds[row])
            digest = lang.Variable(lang.literal(1, DType.U64))
            with lang.loop(*(known if are_known else loaded), step, unroll=unroll) as count:
                with lang.when(count < 4):
                    digest.set(digest.get() * 31 + count.to(DType.U64))
                with lang.otherwise():
                    digest.set(digest.get() * 37 + count.to(DType.U64))
            y.store(place, digest.get())
    for (row, (step, _)), got in zip(cases, machine.run(trace.kernel, bounds)[-1], strict=True):
        wanted = 1
        for count in range(*bounds[row], step):
            wanted = (wanted * (31 if count < 4 else 37) + count) % 2**64
        assert got == wanted


def test_the_last_block_to_arrive_sees_every_store_and_resets_the_counter(machine):
    blocks, threads = 300, machine.chip.lanes
    with tracing("arrive", machine.chip, blocks=blocks, threads=threads) as trace:
        parts, counter, total = sink(DType.I32, blocks), sink(DType.U32, 2), sink(DType.I32, 1)
        with lang.when(lang.thread().eq(0)):
            parts.store(lang.block(), lang.block() + 1)
            with lang.when(counter.arrive(1, blocks)), lang.loop(0, blocks) as at:
                total.store(0, total.load(0) + parts.load(at, cache=lang.Cache.COHERENT))
    _, counter, total = machine.run(trace.kernel)
    assert (counter.tolist(), total[0]) == ([0, 0], blocks * (blocks + 1) // 2)


def test_shared_arrays_pass_values_between_threads(machine):
    threads = min(machine.chip.max_threads, 128)
    with tracing("reverse", machine.chip, blocks=1, threads=threads) as trace:
        x, y = source(DType.U8, 16 * threads), sink(DType.U8, 16 * threads)
        first, second = (lang.shared(name, DType.U8, 16 * threads) for name in ("first", "second"))
        own, opposite = lang.thread() * 16, (threads - 1 - lang.thread()) * 16
        first.store(own, x.load(own, 16, alignment=16), alignment=16)
        second.store(own, first.load(opposite, 16, alignment=16)[::-1], alignment=16)
        y.store(own, second.load(own, 16, alignment=16) + first.load(own, 16), alignment=16)
    data = random_bits(DType.U8, 16 * threads)
    assert machine.run(trace.kernel, data)[-1].tolist() == (data[::-1] + data).tolist()


def test_a_cpu_kernel_runs_the_blocks_that_it_is_given_on_unaligned_memory():
    with tracing("blocks", host_cpu(), blocks=5, threads=1) as trace:
        at, y = lang.block() * 16, sink(DType.F32, 80)
        y.store(at, y.load(at, 16, alignment=16) + lang.block().to(DType.F32), alignment=16)
    array = np.ones(81, np.float32)[1:]
    for blocks in ((1, 3), (4, 4), (2, 3)):
        run_in_place(trace.kernel, host_cpu(), [array], blocks)
    assert array.tolist() == np.repeat([1, 2, 5, 1, 1], 16).tolist()


def test_one_lane_has_nobody_to_wait_for():
    x, y = (ir.Parameter(name, DType.I32, 1, ir.Access.WRITE) for name in "xy")
    zero, loaded, read, reduced = (ir.Ssa(ir.Type(DType.I32)) for _ in range(4))
    body = (
        ir.LaunchDependents(),
        ir.GridDependencyWait(),
        ir.Position(zero, ir.Coordinate.THREAD),
        ir.Load(loaded, x, zero, 1, ir.Cache.DEFAULT),
        ir.Barrier(warp_only=False),
        ir.LaneRead(read, loaded, zero),
        ir.LaneReduce(reduced, Op.ADD, read, 1),
        ir.Store(y, zero, 1, reduced),
    )
    assert machine_named("host").run(ir.Kernel("alone", (x, y), (), body, 1, 1, 1), [7])[-1] == 7


def test_what_a_chip_lacks_is_refused_with_its_line():
    hopper = named_chip("sm_90")
    with tracing("copying", hopper, blocks=1, threads=32) as copying:
        lang.Signals("arrived", 1).init(0)
    with tracing("multiplying", hopper, blocks=1, threads=32) as multiplying:
        zero = lang.literal(0, DType.F16)
        lang.mma(hopper.atoms[0], zero, zero, 0)
    with tracing("shifting", hopper, blocks=1, threads=32) as shifting:
        one = lang.literal(1, DType.F32).ir
        shifting.define(ir.Compute, one.type, Op.SHL, (one, one))  # the language would refuse it
    here, large = (
        r"test_statements.py:\d+: in kernel \w+: ",
        ir.Shared("a", DType.U8, 1 << 18, False),
    )
    for kernel, chip, message in (
        (copying.kernel, named_chip("sm_80"), here + "sm_80 has no InitMbarrier"),
        (replace(copying.kernel, threads=1, lanes=1), host_cpu(), here + ".* has no InitMbarrier"),
        (multiplying.kernel, named_chip("sm_75"), here + "sm_75 has no matrix instruction"),
        (replace(multiplying.kernel, threads=40), hopper, here + "this needs whole warps"),
        (shifting.kernel, hopper, here + "shl is not defined on f32"),
        (copying.kernel, host_cpu(), "32 lanes"),
        (replace(copying.kernel, threads=2048), hopper, "2048 threads"),
        (replace(copying.kernel, shared=(large,)), hopper, "262144 bytes of shared memory"),
        (replace(copying.kernel, name="a b"), hopper, "C identifier"),
    ):
        with pytest.raises(KernelError, match=message):
            generate([kernel], chip)
