import pytest

from fusewright.core.dtypes import DType
from fusewright.core.index import Axis, Index
from fusewright.core.scalar import Op
from fusewright.errors import KernelError
from fusewright.fusion import expr as e
from fusewright.fusion.nest import Slot
from fusewright.schedule.gpu.staging import Copy, Operand, stage
from fusewright.schedule.gpu.swizzle import TileShape
from tests.support.graph_runner import SM_80, SM_90

F16 = DType.F16
ROW, DEPTH = Axis.of("row", 200), Axis.of("depth", 256)
row, depth = ROW.index, DEPTH.index
TILE = TileShape(F16, 64, 64)


def load(offset, dtype=F16, number=0):
    return e.load(Slot(number, dtype, 1 << 20, False), offset)


def staged(value, chip=SM_90, copy=None, **options):
    return stage(Operand(value, ROW, DEPTH), TILE, chip, copy, **options)


def test_a_plain_matrix_is_a_box_or_threads_copies():
    value = load(256 * row + depth)
    assert staged(value).is_direct
    assert staged(value).leaves[0].box.extents == (256, 200)
    assert staged(value).copy is Copy.BULK and staged(value, SM_80).copy is Copy.ASYNC


def test_a_transpose_turns_the_tile():
    staging = staged(load(200 * depth + row))
    assert staging.is_direct and staging.shape.transposed


def test_a_transpose_that_the_consumer_cannot_read_is_staged_and_then_turned():
    staging = staged(load(200 * depth + row), transposes=False)
    assert not staging.is_direct and not staging.shape.transposed
    assert staging.leaves[0].shape.transposed


def test_merged_heads_are_a_third_dimension_of_the_box():
    box = staged(load(depth // 64 * 12800 + 64 * row + depth % 64)).leaves[0].box
    assert (box.extents, box.strides) == ((64, 200, 4), (1, 64, 12800))


def test_the_mark_passes_through_arithmetic_to_each_matrix_but_not_to_a_broadcast():
    x, y, gain = load(256 * row + depth), load(200 * depth + row, number=1), load(depth, number=2)
    staging = staged(e.apply(Op.MUL, e.apply(Op.ADD, x, y), gain))
    assert [leaf.load for leaf in staging.leaves] == [x, y] and not staging.is_direct


def test_a_gather_is_staged_by_threads_copies():
    chosen = e.lookup(load(row, DType.I64, 1), 1000)
    staging = staged(load(256 * chosen + depth))
    assert staging.is_direct and staging.copy is Copy.ASYNC


def test_packed_codes_are_staged_packed():
    codes = load(128 * row + depth // 2, DType.U8)
    shift = e.index_value(depth % 2 * 4, DType.U8)
    (leaf,) = staged(e.cast(e.apply(Op.SHR, codes, shift), F16)).leaves
    assert (leaf.load, leaf.sharing, leaf.shape.bytes) == (codes, 2, 64 * 32)


def test_padding_with_zeros_becomes_the_copys_own():
    inside = e.negative(row - 150)
    staging = staged(e.apply(Op.SELECT, inside, load(256 * (row % 150) + depth), e.const(0, F16)))
    assert staging.is_direct and staging.leaves[0].guard is inside


def test_rows_that_are_less_aligned_get_narrower_copies():
    assert staged(load(260 * row + depth)).leaves[0].width == 4


@pytest.mark.parametrize(
    ("offset", "chip", "copy", "reason"),
    [
        (257 * row + depth, SM_90, Copy.ASYNC, "no aligned runs"),
        (512 * row + 2 * depth, SM_90, Copy.ASYNC, "no aligned runs"),
        (260 * row + depth, SM_90, Copy.BULK, "multiples of 16 bytes"),
        (depth // 32 * 6400 + 32 * row + depth % 32, SM_90, Copy.BULK, "not strided along depth"),
        (256 * row + depth, SM_80, Copy.BULK, "sm_80 has no such copies"),
    ],
)
def test_a_request_is_refused_with_a_reason(offset, chip, copy, reason):
    with pytest.raises(KernelError, match=reason):
        staged(load(offset), chip, copy)
    assert staged(load(offset), chip).copy is not copy


@pytest.mark.parametrize("copy", [Copy.THREADS, Copy.ASYNC, Copy.BULK])
def test_a_request_is_honoured(copy):
    assert staged(load(256 * row + depth), copy=copy).copy is copy


@pytest.mark.parametrize("shape", [TILE, TileShape(F16, 96, 64, True), TileShape(DType.U8, 64, 32)])
def test_a_swizzled_tile_holds_each_element_once(shape):
    places = [(Index.of(o), Index.of(d)) for o in range(shape.outer) for d in range(shape.depth)]
    offsets = {int(shape.offset(*place)) for place in places}
    assert len(offsets) == len(places) and max(offsets) < shape.size
