"""Boxes that TMA brings, and the matrices that warps load."""

import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fusewright import lang
from fusewright.core.dtypes import DType
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.kernel.ir import Access
from fusewright.language.copies import tensor_map
from fusewright.language.matrices import load_matrices
from fusewright.language.memory import parameter
from fusewright.simulator import simulate
from tests.kernel.pipelines import HOPPER
from tests.kernel.support import fault, here, run, tracing

BOX, STRIDES = (32, 4, 3), (1, 48, 96)  # the last two dimensions overlap
COUNT = math.prod(BOX)


def _box_kernel(corner, *, extents=(40, 5, 4), size=1024, to=256, waits=True):
    """Block `n` copies out the box at `corner + (0, 0, n)`, just as it lies in shared memory."""
    with tracing(HOPPER, warps=1) as trace:
        shape = {"extents": extents, "strides": STRIDES, "box": BOX}
        x = tensor_map(ir.Parameter("x", DType.I32, size, Access.READ), **shape)
        y = parameter("y", DType.I32, 3 * COUNT, Access.WRITE)
        tile, full = lang.shared("tile", DType.I32, 768, swizzled=True), lang.Signals("full", 1)
        with lang.when(lang.thread().eq(0)):
            full.init(0)
            own = *corner[:2], corner[2] + lang.block()
            full.copy(0, [lang.TileTransfer(tile, to, x, own)])
        lang.grid_dependency_wait()
        if waits:
            full.wait(0)
        with lang.loop(lang.thread(), COUNT, 32) as at:
            y.store(lang.block() * COUNT + at, tile.load(to + at))
    return trace.kernel


@pytest.mark.parametrize("width", [40, 37])
@pytest.mark.parametrize("corner", [(0, 0, 0), (-4, -1, -3), (24, 3, 2), (64, 0, 0)])
def test_a_box_arrives_swizzled_with_zeros_outside(corner, width):
    extents, expected = (width, 5, 4), np.zeros((3, 12, 32), np.int32)
    for block, k, j, i in itertools.product(range(3), *map(range, reversed(BOX))):
        at, row = np.add(corner, (i, j, k + block)), 4 * k + j
        if ((at >= 0) & (at < extents)).all():
            expected[block, row, (i // 4 ^ row % 8) * 4 + i % 4] = 1 + at @ STRIDES
    result = run(_box_kernel(corner, extents=extents), x=range(1, 1025))
    assert_array_equal(result["y"], expected.ravel())


def test_only_elements_inside_the_extents_must_be_in_the_buffer():
    end = 39 + 4 * 48 + 3 * 96 + 1
    run(_box_kernel((24, 3, 2), size=end))
    fault(_box_kernel((24, 3, 2), size=end - 1), r"box of x at \[24, 3, 2\].* out of bounds")


@pytest.mark.parametrize(
    ("corner", "options", "problem"),
    [
        ((2, 0, 0), {}, "box of x .* not aligned to 4"),
        ((0, 0, 0), {"to": 32}, r"tile\[32:.* not aligned to 256"),
        ((0, 0, 0), {"to": 512}, r"tile\[512:.* out of bounds"),
        ((0, 0, 0), {"waits": False}, "has not awaited the bulk copy"),
    ],
)
def test_a_faulty_box(corner, options, problem):
    fault(_box_kernel(corner, **options), problem)


def test_a_box_reads_early_and_only_what_is_inside():
    kernel, written = _box_kernel((24, 3, -1)), np.zeros(1024, bool)
    for i, j, k in itertools.product(range(24, 40), (3, 4), range(4)):
        written[np.dot((i, j, k), STRIDES)] = True
    arguments = [np.zeros(each.size, np.int32) for each in kernel.parameters]
    assert simulate(kernel, arguments, [written, None]).early_reads == {kernel.parameters[0]}
    written[39 + 3 * 48] = False
    with pytest.raises(KernelError, match=r"x\[183\] is uninitialised"):
        simulate(kernel, arguments, [written, None])


def _matrix_kernel(offset, count=4, *, dtype=DType.I16, transposed=False, filled=2048, lanes=32):
    width = count * 4 // dtype.bytes
    with tracing(HOPPER, warps=1, blocks=1) as trace:
        y = parameter("y", dtype, 32 * width, Access.WRITE)
        tile = lang.shared("tile", dtype, 2048)
        with lang.loop(lang.thread(), filled, 32) as at:
            tile.store(at, at.to(dtype))
        with lang.when(lang.lane() < lanes):
            at = offset(lang.lane())
            loaded, line = load_matrices(tile, at, count, transposed=transposed), here()
            y.store(lang.lane() * width, loaded)
    return trace.kernel, line


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize(
    ("dtype", "transposed"),
    [(DType.I16, False), (DType.I16, True), (DType.U8, False), (DType.I32, False)],
)
def test_each_lane_gets_a_word_of_each_matrix(count, dtype, transposed):
    def offset(lane):  # the other lanes' offsets are ignored
        return lang.select(lane < 8 * count, (lane ^ 5) * 48, -1)

    kernel, _ = _matrix_kernel(offset, count, dtype=dtype, transposed=transposed)
    run_length, expected = 4 // dtype.bytes, []
    for lane, matrix, element in itertools.product(range(32), range(count), range(run_length)):
        row, column = lane // 4, lane % 4 * run_length + element
        if transposed:
            row, column = column, row
        expected.append(((8 * matrix + row) ^ 5) * 48 + column)
    assert_array_equal(run(kernel)["y"], np.array(expected).astype(dtype.numpy))


@pytest.mark.parametrize(
    ("skew", "options", "problem"),
    [
        (4, {}, r"tile\[4:12\].* not aligned to 8"),
        (1800, {}, "thread 31 .* out of bounds"),
        (0, {"filled": 255}, r"tile\[255\] is uninitialised"),
        (0, {"lanes": 31}, "LoadMatrices .* divergent"),
    ],
)
def test_a_faulty_matrix_load(skew, options, problem):
    run(_matrix_kernel(lambda lane: lane * 8, filled=256)[0])
    fault(_matrix_kernel(lambda lane: lane * 8 + skew, **options)[0], problem)


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize(
    ("offset", "extra_per_matrix"),
    [
        (lambda lane: lane * 8, 0),
        (lambda lane: lane * 16, 1),
        (lambda lane: lane * 64, 7),
        (lambda lane: lane * 64 + lane % 8 * 8, 0),
    ],
)
def test_each_matrix_is_one_phase(count, offset, extra_per_matrix):
    kernel, line = _matrix_kernel(offset, count)
    report = simulate(kernel, [np.zeros(kernel.parameters[0].size, np.int16)])
    assert report.bank_conflicts == ({line: count * extra_per_matrix} if extra_per_matrix else {})
