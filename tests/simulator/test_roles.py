"""What orders one role with another, and the faults of kernels that get it wrong."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fusewright import lang as fl
from fusewright.errors import KernelError
from fusewright.lang import ArrivalKind
from fusewright.target.chips import named_chip
from fusewright.target.compile import generate
from tests.language.tile.harness import counting, run, small_integers
from tests.support import ptxas

STEPS, WARPS = 5, 4
GPU = pytest.param({"target": "cuda"}, id="gpu", marks=pytest.mark.gpu)
SIMULATED = pytest.param({"target": "sm_90", "simulate": True}, id="sm_90")


def ring(means, fault=None):
    """One warp hands rows through two stages to four, each of which reads all of every row."""
    x, out = counting(STEPS * 128), np.zeros(2 * 128, np.float32)

    def body(x, out):
        stages, source = fl.shared("stages", x.dtype, 2 * 128), x.array
        releases = WARPS + {"too many": 1, "too few": -1}.get(fault, 0)
        full = fl.Signals("full", 2, arrivals=1 if means == "tma" else 32)
        empty = fl.Signals("empty", 2, arrivals=releases)
        with fl.when(fl.thread() < 2):
            full.init(fl.thread())
            empty.init(fl.thread())
        workers = 1 if means == "tma" and fault != "idle lanes wait" else 32
        with fl.role(1), fl.when(fl.thread() < workers), fl.loop(0, STEPS) as step:
            slot, at = step % 2, 4 * fl.thread()
            with fl.when((step >= 2) & (fault != "no wait for empty")):
                empty.wait(slot, step // 2 - 1)
            if means == "tma":
                with fl.when(fl.thread() < 1):
                    full.copy(slot, [fl.Transfer(stages, slot * 128, source, step * 128, 128)])
            elif means == "cp.async":
                fl.copy_async(fl.Transfer(stages, slot * 128 + at, source, step * 128 + at, 4))
                full.arrive(slot, ArrivalKind.THREAD if fault == "eager" else ArrivalKind.COPIES)
            else:
                stages.store(slot * 128 + at, source.load(step * 128 + at, 4))
                full.arrive(slot)
        total = fl.Variable(fl.literal(0, x.dtype))
        with fl.loop(0, STEPS) as step:
            slot, is_odd_one = step % 2, fl.warp().eq(1)  # neither the first reader nor the last
            with fl.when(~is_odd_one | (fault != "no wait for full")):
                full.wait(slot, step // 2)
            with fl.when(is_odd_one & (fault == "early release")):
                empty.arrive(slot, ArrivalKind.WARP)
            row = stages.load(slot * 128 + 4 * fl.lane(), 4)
            total.set(total.get() + fl.fold(fl.Op.ADD, row))
            with fl.when(~is_odd_one | (fault not in ("early release", "no release"))):
                if fault == "one lane":
                    with fl.when(fl.lane() < 1):
                        empty.arrive(slot)
                else:
                    empty.arrive(slot, ArrivalKind.WARP)
        out[fl.block() * 128 + fl.thread()] = total.get()

    run(body, threads=32 * WARPS, blocks=2, x=x, out=out)
    assert_array_equal(out, np.tile(x.reshape(STEPS, 32, 4).sum((0, 2)), 2 * WARPS))


MEANS = pytest.mark.parametrize("means", ["tma", "cp.async", "stores"])


@MEANS
def test_full_and_empty_order_a_ring(means):
    ring(means)


@MEANS
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("no wait for empty", r"full\[0\] is given another|has not awaited|race on stages"),
        ("no wait for full", r"thread 32 .* has not awaited|race on stages|uninitialised"),
        ("early release", r"race on stages\[0\]: read by thread 32 .* with nothing to order"),
        ("one lane", r"may be overtaken|race on stages\[\d+\]: read by"),
        ("no release", r"deadlock: .* empty\[0\] that has had 3 of its 4 arrivals"),
        ("too many", r"deadlock: .* empty\[0\] that has had 4 of its 5 arrivals"),
        ("too few", r"empty\[0\] is given another arrival by thread 96"),
    ],
)
def test_a_ring_with_a_fault(means, fault, message):
    with pytest.raises(KernelError, match=message):
        ring(means, fault)


def test_a_waiter_that_nobody_waits_for_may_miss_a_phase():
    with pytest.raises(KernelError, match=r"the wait by thread 129 .* may be overtaken"):
        ring("tma", "idle lanes wait")


def test_a_plain_arrival_does_not_wait_for_copies():
    with pytest.raises(KernelError, match=r"the asynchronous copy by thread 128 .* is not awaited"):
        ring("cp.async", "eager")


@pytest.mark.parametrize("atom", [fl.CopyAtom.TILE, fl.CopyAtom.ASYNC])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("keeps none", "race on shared.*(wgmma .* is not awaited|read by)"),
        ("no release", "deadlock"),
    ],
)
def test_a_pipeline_with_a_fault(atom, fault, message):
    def body(a):
        mma, keep = fl.TiledMma(a.dtype), int(fault != "keeps none")
        options = {"stages": 2, "keep": keep, "producers": 1, "refills": False, "atom": atom}
        pipeline = fl.Pipeline(lambda n: [fl.local_tile(a, (64, 64), (0, n))], 4, **options)
        total = mma.make_fragment_C((64, 64))
        with fl.loop(0, 4) as step:
            mma.gemm(total, *pipeline.wait(step) * 2)
            mma.wait(1)
            if fault != "no release":
                pipeline.release(step)
        mma.wait()

    with pytest.raises(KernelError, match=message):
        run(body, threads=128, a=small_integers(64, 256))


def test_a_role_s_barrier_needs_all_of_the_role():
    def body(x):
        with fl.role(1):
            pass
        with fl.when(fl.warp() < 1):
            fl.barrier()

    with pytest.raises(KernelError, match=r"Barrier .* thread 32 of block 0 does not take part"):
        run(body, x=counting(4))


def test_a_role_s_barrier_orders_no_other_role():
    def body(x):
        own = fl.shared("own", x.dtype, 1)
        with fl.role(2):
            with fl.when(fl.thread() < 1):
                own.store(0, 1.0)
            fl.barrier()
        fl.barrier()
        x[fl.thread()] = own.load(0)

    with pytest.raises(KernelError, match=r"own\[0\].*(nothing to order|uninitialised)"):
        run(body, x=counting(64))


def test_the_last_block_to_arrive_sees_what_each_role_s_barrier_ordered():
    def body(parts, count, out, *, ordered=True):
        with fl.role(1):
            pass
        is_last = fl.shared("is_last", fl.int32, 1)
        parts[fl.block(), fl.thread()] = fl.block() + 1
        if ordered:
            fl.barrier()
        with fl.when(fl.thread() < 1):
            is_last.store(0, count.array.arrive(0, 3).to(fl.int32))
        with fl.when(is_last.load(0) > 0):
            loads = (
                parts.array.load(n * 64 + fl.thread(), cache=fl.Cache.COHERENT) for n in range(3)
            )
            out[fl.thread()] = sum(loads)

    arrays = {"parts": np.zeros((3, 64), np.int32), "out": np.zeros(64, np.int32)}
    run(body, blocks=3, count=np.zeros(1, np.uint32), **arrays)
    assert (arrays["out"] == 6).all()
    with pytest.raises(KernelError, match="race on parts"):
        run(lambda **x: body(**x, ordered=False), blocks=3, count=np.zeros(1, np.uint32), **arrays)


@fl.function
def take_turns(own, total, turns, FAULT):
    for turn in range(3):
        if FAULT != "no wait":
            turns.wait(own)
        total[fl.thread()] = 2 * total[fl.thread()] + own
        if (own == 0 or turn < 2) and (FAULT != "absent" or fl.warp() == 0):
            turns.arrive(1 - own)


@fl.kernel
def ping_pong(total: fl.Tensor, FAULT: fl.Const[str]):
    turns = fl.NamedBarriers(2, warps=4)
    with fl.role(2):
        turns.arrive(0)
        if FAULT == "twice":
            turns.arrive(0)
        take_turns(1, total, turns, FAULT)
    take_turns(0, total, turns, FAULT)


@pytest.mark.parametrize("where", [SIMULATED, GPU])
def test_roles_take_turns_at_named_barriers(where):
    kernel = ping_pong.on(where["target"], simulate=where.get("simulate", False))
    kernel[1, 64](total := np.zeros(64, np.int32), FAULT="")
    assert (total == 0b010101).all()


def test_named_barriers_follow_those_of_the_block_and_its_roles():
    def body(x):
        turns = fl.NamedBarriers(2, warps=3)
        with fl.role(1):
            turns.arrive(1)
        turns.wait(1)

    ptx = generate([run(body, x=counting(4)).kernel], named_chip("sm_90"))[0].assembly
    barriers = re.findall(r"BAR\.(\w+)\S* (.*)", "\n".join(ptxas.disassemble(ptx, "sm_90")))
    assert sorted(barriers) == [("ARV", "0x4, 0x60"), ("SYNC", "0x4, 0x60")]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("absent", "deadlock: .* named barrier 1, which has 3 of its 4 warps"),
        ("twice", "race on named barrier 0"),
        ("no wait", "race on"),
    ],
)
def test_turns_with_a_fault(fault, message):
    with pytest.raises(KernelError, match=message):
        ping_pong.on("sm_90", simulate=True)[1, 64](np.zeros(64, np.int32), FAULT=fault)


def test_a_chip_without_roles_says_so():
    with pytest.raises(KernelError, match="sm_80 has no named barriers"):
        ping_pong.on("sm_80", simulate=True)[1, 64](np.zeros(64, np.int32), FAULT="")
