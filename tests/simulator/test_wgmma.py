"""The products that a group of warps starts together."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fusewright import lang
from fusewright.core.dtypes import DType
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.kernel.barriers import insert_barriers
from fusewright.kernel.ir import Access
from fusewright.language.matrices import await_wgmma, descriptor, wgmma
from fusewright.language.memory import parameter
from tests.kernel.pipelines import GROUP_ATOM, HOPPER
from tests.kernel.support import fault, lines_in, run, tracing

pytestmark = pytest.mark.usefixtures("no_derived_barriers")

SIZE, PANEL = 16384, 2048


def _staged(name, dtype):
    """A swizzled copy of an argument."""
    source = parameter(name, dtype, SIZE, Access.READ)
    tile, unit = lang.shared(f"{name}_tile", dtype, SIZE, swizzled=True), 16 // dtype.bytes
    with lang.loop(lang.thread() * unit, SIZE, 128 * unit) as at:
        data = source.load(at, unit, alignment=unit)
        tile.store(at ^ at // (8 * unit) % 8 * unit, data, alignment=unit)
    return source, tile


def _check_product(atom, columns, *, a_form="rows", b_form="rows", overwrites=False, first=3):
    warp, operands = atom.warp, []
    width, dice = 128 // warp.operand.bytes, np.random.default_rng(0)
    a, b = (dice.integers(0 if each is DType.U8 else -4, 5, SIZE) for each in warp.operands)
    with tracing(HOPPER, warps=4, blocks=1) as trace:
        matrices = []
        for name, dtype, form, rows in zip(
            "ab", warp.operands, (a_form, b_form), (atom.m, columns), strict=True
        ):
            source, tile = _staged(name, dtype)
            mn, k = np.ogrid[:rows, : warp.k]
            if form == "transposed":
                matrices.append(8 * width + mn // width * PANEL + k * width + mn % width)
                operands.append(descriptor(tile, 8 * width, True, PANEL))
            elif form == "rows":
                matrices.append(8 * width + warp.k + mn * width + k)
                operands.append(descriptor(tile, 8 * width + warp.k))
            else:
                matrices.append(mn // warp.m * warp.a.size + mn % warp.m + k * warp.m)
                own = lang.join([warp.a(lang.lane(), v) for v in range(warp.a.size // 32)])
                operands.append(source.load(own + lang.warp() * warp.a.size).ir)
        c = parameter("c", warp.accumulator, atom.m * columns, Access.WRITE)
        total = lang.Variable(lang.literal([first] * (columns // 2), warp.accumulator))
        lang.barrier()
        wgmma(atom, [ir.Wgmma(total.ir, *operands, overwrites)])
        wgmma(atom, [ir.Wgmma(total.ir, *operands)])
        await_wgmma()
        for place in range(columns // 2):
            row = lang.warp() * 16 + lang.lane() // 4 + place // 2 % 2 * 8
            column = place // 4 * 8 + lang.lane() % 4 * 2 + place % 2
            c.store(row * columns + column, total.get()[place])
    expected = 2 * a[matrices[0]] @ b[matrices[1]].T + (0 if overwrites else first)
    result = run(trace.kernel, a=a, b=b)["c"]
    assert_array_equal(result, expected.ravel().astype(result.dtype))
    return result


@pytest.mark.parametrize("a_form", ["rows", "registers"])
@pytest.mark.parametrize("atom", HOPPER.group_atoms, ids=lambda atom: atom.name)
def test_every_atom_multiplies(atom, a_form):
    _check_product(atom, 24, a_form=a_form)


@pytest.mark.parametrize("columns", [8, 136])
@pytest.mark.parametrize("a_form", ["rows", "transposed"])
def test_transposed_operands_lie_in_panels(a_form, columns):
    _check_product(GROUP_ATOM, columns, a_form=a_form, b_form="transposed", overwrites=True)


def test_integers_wrap_around():
    atom = next(each for each in HOPPER.group_atoms if each.warp.operand is DType.I8)
    assert (_check_product(atom, 8, first=2**31 - 1) < 0).any()


class Stage:
    """Two halves of a tile, with the steps that kernels here put in different orders."""

    def __init__(self, trace):
        self.threads = trace.threads
        self.x = parameter("x", DType.F16, 8, Access.READ)
        self.tile = lang.shared("tile", DType.F16, 8192, swizzled=True)
        self.totals = [lang.Variable(lang.literal([0] * 4, DType.F32)) for _ in range(2)]

    def fill(self, end=8192):
        with lang.loop(lang.thread() * 8, end, self.threads * 8) as at:
            self.tile.store(at, self.x.load(0, 8, alignment=8), alignment=8)

    def multiply(self, half=0, *, skew=0, transposed=False):
        a = descriptor(self.tile, half * 4096)
        b = descriptor(self.tile, half * 4096 + skew, transposed)
        wgmma(GROUP_ATOM, [ir.Wgmma(self.totals[half].ir, a, b)])

    def multiply_other(self):
        self.multiply(1)

    def nothing(self):
        wgmma(GROUP_ATOM, [])

    def wait(self):
        await_wgmma()

    def wait_for_older(self):
        await_wgmma(1)

    def get(self):
        self.totals[0].get()

    def set(self):
        self.totals[0].set(0)

    def sync(self):
        lang.barrier()


def _kernel(*steps, warps=4):
    """Each step is a function of the stage, or the names of some of its methods."""
    with tracing(HOPPER, warps=warps) as trace:
        stage = Stage(trace)
        for step in steps:
            for each in step.split() if isinstance(step, str) else [step]:
                getattr(stage, each)() if isinstance(each, str) else each(stage)
    return trace.kernel


def _when(condition, step):
    def guarded(stage):
        with lang.when(condition()):
            getattr(stage, step)() if isinstance(step, str) else step(stage)

    return guarded


def _store(stage):
    stage.tile.store(0, 1)


def _copy(stage):
    lang.copy_async(lang.Transfer(stage.tile, 0, stage.x, 0, 8))
    lang.commit_copies()
    lang.await_copies()


@pytest.mark.parametrize("writer", [0, 127])
@pytest.mark.parametrize("how", [_store, _copy])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", "multiply wait"),
        ("multiply sync", "wait"),
        ("multiply wait", ""),
        ("multiply sync wait", ""),
        ("multiply_other multiply wait_for_older sync", "wait"),
    ],
)
def test_a_write_that_is_not_ordered_with_a_product(writer, how, before, after):
    write = _when(lambda: lang.thread().eq(writer), how)
    run(_kernel("fill sync multiply multiply_other wait_for_older sync", write, "wait"))
    message = fault(_kernel("fill sync", before, write, after), r"race on tile\[0\]")
    assert len(lines_in(message)) == 2


@pytest.mark.parametrize(("touch", "verb"), [("get", "read"), ("set", "set")])
def test_an_accumulator_in_flight(touch, verb):
    run(_kernel("fill sync multiply multiply_other wait_for_older", touch, "wait"))
    run(_kernel("fill sync multiply_other", touch, "wait"))
    wrong = _kernel("fill sync multiply multiply wait_for_older", touch, "wait")
    fault(wrong, f"accumulator is {verb} by thread 0 .* not awaited the wgmma")


def test_each_block_counts_its_own_batches():
    def kernel(blocks):
        extra = _when(lambda: lang.block() < blocks, "multiply_other")
        return _kernel("fill sync multiply", extra, "wait_for_older get wait")

    run(kernel(3))
    fault(kernel(2), "accumulator is read by thread 0 of block 2")


def test_a_product_in_flight_at_the_end():
    run(_kernel("fill sync multiply nothing wait_for_older"))
    fault(_kernel("fill sync multiply wait_for_older"), "wgmma by thread 0 .* still in flight")


@pytest.mark.parametrize(
    ("takes_part", "absent"),
    [
        (lambda: lang.warp() < 7, "224 of block 0"),
        (lambda: lang.warp() > 0, "0 of block 0"),
        (lambda: lang.thread() < 255, "255 of block 0"),
        (lambda: lang.warp() + lang.block() < 9, "224 of block 2"),
    ],
)
def test_a_whole_group_takes_part(takes_part, absent):
    whole = _when(lambda: (lang.warp() // 4).eq(lang.block()), "multiply")
    run(_kernel("fill sync", whole, "wait", warps=8))
    wrong = _kernel("fill sync", _when(takes_part, "multiply"), "wait", warps=8)
    fault(wrong, f"[wW]gmma.* divergent control flow: thread {absent}")


def test_a_group_starts_one_statement():
    def kernel(split):
        first, second = (lambda: lang.warp() < split), (lambda: lang.warp() >= split)
        steps = _when(first, "multiply"), _when(second, "multiply")
        return _kernel("fill sync", *steps, "wait", warps=8)

    run(kernel(4))
    fault(kernel(2), "wgmma .* divergent control flow: thread 64")


@pytest.mark.parametrize(
    ("skew", "transposed", "problem"),
    [
        (lambda: lang.warp() // 2 * 16, False, "differ between thread 0 .* and thread 64"),
        (lambda: lang.lane() // 16 * 16, False, r"tile\[16\], used by thread 16 .* not uniform"),
        (lambda: 8, False, "not aligned to 32 bytes"),
        (lambda: 64, False, "not aligned to 8 rows"),
        (lambda: 16, True, "not aligned to 128 bytes"),
        (lambda: 8192, False, "out of bounds"),
        (lambda: 7680, True, "out of bounds"),
    ],
)
def test_an_operand_in_the_wrong_place(skew, transposed, problem):
    def kernel(offset):
        def multiply(stage):
            stage.multiply(skew=offset(), transposed=transposed)

        return _kernel("fill sync", multiply, "wait", warps=8)

    run(kernel(lambda: (lang.warp() // 4 + lang.block()) * 512))
    fault(kernel(skew), problem)


def test_an_operand_that_is_not_written():
    run(_kernel(lambda stage: stage.fill(4096), "sync multiply wait"))
    wrong = _kernel(lambda stage: stage.fill(4088), "sync multiply wait")
    fault(wrong, r"tile\[4088\] is uninitialised")


def test_the_barrier_before_a_write_comes_after_the_wait():
    run(insert_barriers(_kernel("fill multiply wait fill")))
    fault(insert_barriers(_kernel("fill multiply fill wait")), "race on tile")


def test_an_accumulator_differs_between_threads():
    def fill_twice(stage):
        with lang.when(stage.totals[0].get()[0] > 0):
            stage.fill()
            stage.fill()

    insert_barriers(_kernel("fill", fill_twice))
    with pytest.raises(KernelError, match="need a barrier"):
        insert_barriers(_kernel("fill multiply wait", fill_twice))
