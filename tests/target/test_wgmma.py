"""Products by a group of warps: their results, and what ptxas makes of their loops."""

import re

import numpy as np
import pytest

from fusewright import lang
from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.kernel.ir import Access
from fusewright.language.copies import tensor_map
from fusewright.language.matrices import (
    await_wgmma,
    descriptor,
    load_matrices,
    wgmma,
)
from fusewright.language.tracer import tracing
from fusewright.target.chips import named_chip
from fusewright.target.compile import generate
from fusewright.tools.check.atoms import OperandForm, group_product, staged, store_sums
from tests.support import ptxas
from tests.target.machines import (
    WARP_MACHINES,
    assert_passes,
    machine_named,
    operand_names,
    sink,
    small_integers,
    source,
)

HOPPER = named_chip("sm_90")
F16, BF16, INT8 = HOPPER.group_atoms[:3]
STEPS = 4  # of an instruction's k in a swizzle row


@pytest.fixture(params=WARP_MACHINES)
def machine(request):
    made = machine_named(request.param)
    if not made.chip.group_atoms:
        pytest.skip("needs wgmma")
    return made


@pytest.mark.parametrize(
    ("atom", "columns", "a_form", "b_form"),
    [
        *((atom, 16, "rows", "rows") for atom in HOPPER.group_atoms),
        *((atom, 48, "registers", "rows") for atom in (F16, INT8, HOPPER.group_atoms[-2])),
        (F16, 8, "rows", "rows"),
        (F16, 256, "rows", "rows"),
        (F16, 24, "panels", "rows"),
        (F16, 40, "rows", "panels"),
        (BF16, 128, "registers", "panels"),
        (BF16, 200, "panels", "panels"),
    ],
    ids=lambda each: operand_names(each.warp) if hasattr(each, "warp") else str(each),
)
def test_a_group_multiplies_in_its_layouts(machine, atom, columns, a_form, b_form):
    exercise = group_product(machine.chip, atom, columns, *map(OperandForm, (a_form, b_form)))
    assert_passes(machine, exercise.trial(machine.chip))


def pipeline(columns, copier, tiles=5):
    """Two groups multiply 128 rows by `columns` rows, in three stages that hold both."""
    rows, depth = 128 + columns, 64 * tiles
    with tracing("pipeline", HOPPER, blocks=1, threads=256) as trace:
        stages, thread = (
            lang.shared("stages", DType.F16, 3 * rows * 64, swizzled=True),
            lang.thread(),
        )
        if copier == "engine":
            shape = {"extents": (depth, rows), "strides": (1, depth), "box": (64, 32)}
            x = tensor_map(ir.Parameter("x", DType.F16, rows * depth, Access.READ), **shape)
            arrived = lang.Signals("arrived", 3)
            with lang.when(thread.eq(0)):
                for slot in range(3):
                    arrived.init(slot)
        else:
            x = source(DType.F16, rows * depth)

        def fetch(k):
            tops, stage = range(0, rows, 32), k % 3 * rows
            if copier == "engine":
                with lang.when(thread.eq(0) & (k < tiles)):
                    boxes = [
                        lang.TileTransfer(stages, (stage + top) * 64, x, (k * 64, top))
                        for top in tops
                    ]
                    arrived.copy(k % 3, boxes)
                return
            with lang.when(k < tiles):
                for row in (top + thread // 8 for top in tops):
                    to, start = (stage + row) * 64 + (thread ^ row) % 8 * 8, row * depth + k * 64
                    lang.copy_async(lang.Transfer(stages, to, x, start + thread % 8 * 8, 8))
            lang.commit_copies()

        fetch(0)
        fetch(1)
        total = lang.Variable(lang.spread(0, DType.F32, columns // 2))
        with lang.loop(0, tiles) as k:
            if copier == "engine":
                arrived.wait(k % 3, k // 3)
            else:
                lang.await_copies(1)
                lang.barrier()
            starts = [(k % 3 * rows + top) * 64 for top in (thread // 128 * 64, 128)]
            pairs = [[descriptor(stages, at + 16 * step) for at in starts] for step in range(STEPS)]
            wgmma(F16, [ir.Wgmma(total.ir, *both) for both in pairs])
            await_wgmma(1)
            lang.barrier()
            fetch(k + 2)
        await_wgmma()
        lang.await_copies()
        store_sums(F16, total, columns, rows=128)
    return trace.kernel


@pytest.mark.parametrize("copier", ["engine", "threads"])
def test_products_stay_in_flight_across_a_loop(machine, copier):
    x = small_integers(DType.F16, (128 + 64, 5 * 64))
    wanted = x[:128].astype(np.float64) @ x[128:].astype(np.float64).T
    assert machine.run(pipeline(64, copier), x.ravel())[-1].tolist() == wanted.ravel().tolist()


def listing_of(kernel):
    return ptxas.disassemble(generate([kernel], HOPPER)[0].assembly, "sm_90")


def lines_with(listing, text):
    return [place for place, line in enumerate(listing) if text in line]


@pytest.mark.parametrize(("copier", "fences"), [("engine", 0), ("threads", 1)])
def test_a_main_loop_has_uniform_descriptors_and_only_the_fences_it_needs(copier, fences):
    kernel = pipeline(256, copier, tiles=64)
    ptx, listing = generate([kernel], HOPPER)[0].assembly, listing_of(kernel)
    assert ".target sm_90a" in ptx and ".extern .shared .align 1024" in ptx
    assert ptx.count("prefetch.tensormap") == (copier == "engine")
    assert ptx[ptx.index("nounroll") :].count("fence.proxy.async") == fences
    (start,), (stop, _) = (
        lines_with(listing, "WARPGROUP.ARRIVE"),
        lines_with(listing, "DEPBAR.LE gsb0"),
    )
    batch = listing[start:stop]
    assert [line.split()[1] for line in batch if "HGMMA" in line] == ["R24,"] * STEPS
    assert not lines_with(batch, "R2UR")
    assert not [line for line in batch if re.search(r"MOV\S* R\d+, (RZ, RZ, )?R\d", line)]


def looping(body, accumulators=2, width=64):
    with tracing("looping", HOPPER, blocks=1, threads=128) as trace:
        tile = staged(DType.F16, 1 << 14)
        totals = [lang.Variable(lang.spread(0, DType.F32, width)) for _ in range(accumulators)]
        with lang.loop(0, 100) as k:
            body(tile, k, *totals)
        await_wgmma()
        for total in totals:
            sink(DType.F32).store(lang.thread() * width, total.get(), alignment=4)
    return trace.kernel


def test_arithmetic_before_a_wait_runs_beside_the_products():
    def body(tile, k, scores, total):
        operand = descriptor(tile, k % 2 * 8192)
        wgmma(F16, [ir.Wgmma(scores.ir, operand, operand, overwrites=True)])
        wgmma(F16, [ir.Wgmma(total.ir, operand, operand)])
        await_wgmma(1)
        weight = lang.fold(Op.ADD, lang.compute(Op.EXP2, scores.get()))
        await_wgmma(0)
        total.set(total.get() * weight)

    listing = listing_of(looping(body))
    first, second, *_ = lines_with(listing, "DEPBAR.LE gsb0")
    assert len(lines_with(listing[first:second], "MUFU.EX2")) == 64


def from_registers(batches, pending):
    def body(tile, k, total):
        for step in range(batches):
            a = load_matrices(tile, (k % 4 * batches + step) * 1024 + lang.thread() * 8, 4)
            wgmma(F16, [ir.Wgmma(total.ir, a.ir, descriptor(tile, 0))])
            await_wgmma(pending)

    return looping(body, accumulators=1)


@pytest.mark.parametrize(("batches", "pending"), [(1, 1), (2, 2)])
def test_registers_that_are_being_read_may_not_be_computed_anew(batches, pending):
    with pytest.raises(KernelError, match=r"test_wgmma.py:\d+: .* computed anew before"):
        generate([from_registers(batches, pending)], HOPPER)


@pytest.mark.parametrize("batches", [1, 2, 3])
def test_batches_that_take_turns_have_registers_of_their_own(batches):
    listing = listing_of(from_registers(batches, batches - 1))
    assert len({line.split()[2] for line in listing if "HGMMA" in line}) == batches


def test_ordinary_stores_are_fenced_once_before_products_read_them():
    ptx = generate([from_registers(1, 0)], HOPPER)[0].assembly
    order = re.findall(r"st\.shared|fence\.proxy\.async|bar\.sync|wgmma\.mma", ptx)
    assert order == ["st.shared", "fence.proxy.async", "bar.sync", "wgmma.mma"]


@pytest.mark.parametrize("is_refilled", [False, True])
def test_ordinary_loads_are_fenced_before_tma_overwrites_what_they_read(is_refilled):
    with tracing("refill", HOPPER, blocks=1, threads=32) as trace:
        x, y = source(DType.F32, 64), sink(DType.F32, 32)
        tiles = [lang.shared(name, DType.F32, 32) for name in ("first", "second")]
        arrived = lang.Signals("arrived", 1)
        with lang.when(lang.thread().eq(0)):
            arrived.init(0)
        for step, tile in enumerate([tiles[0], tiles[not is_refilled]]):
            with lang.when(lang.thread().eq(0)):
                arrived.copy(0, [lang.Transfer(tile, 0, x, 32 * step, 32)])
            arrived.wait(0, step)
            y.store(lang.thread(), tile.load(lang.thread()))
    ptx = generate([trace.kernel], HOPPER)[0].assembly
    order = re.findall(r"ld\.shared|fence\.proxy\.async|cp\.async\.bulk", ptx)
    between = order[order.index("ld.shared") + 1 : -1]
    assert between == ["fence.proxy.async"] * is_refilled + ["cp.async.bulk"]


def test_only_group_products_tie_a_kernel_to_one_chip():
    with tracing("plain", HOPPER, blocks=1, threads=128) as trace:
        staged(DType.F16, 1024)
    assert ".target sm_90\n" in generate([trace.kernel], HOPPER)[0].assembly
    with pytest.raises(KernelError, match="sm_100 has no matrix instruction wgmma"):
        generate([from_registers(1, 0)], named_chip("sm_100"))
