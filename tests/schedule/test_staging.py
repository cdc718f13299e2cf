import pytest

from fusewright.core.dtypes import DType
from fusewright.core.index import Axis
from fusewright.core.scalar import Op
from fusewright.errors import KernelError
from fusewright.fusion import expr as e
from fusewright.fusion.nest import Slot
from fusewright.lang import CopyAtom, Staging
from fusewright.schedule.gpu.operands import Operand
from tests.support.graph_runner import SM_80, SM_90

F16 = DType.F16
ROW, DEPTH = Axis.of("row", 200), Axis.of("depth", 256)
row, depth = ROW.index, DEPTH.index


def load(offset, dtype=F16, number=0):
    return e.load(Slot(number, dtype, 1 << 20, False), offset)


def staged(value, chip=SM_90, copy=None, **options):
    return Staging(Operand(value, ROW, DEPTH), (64, 64), chip, copy, **options)


def test_a_plain_matrix_is_a_box_or_threads_copies():
    value = load(256 * row + depth)
    assert staged(value).is_direct
    assert list(map(int, staged(value).leaves[0].box.extents)) == [256, 200]
    assert staged(value).atom is CopyAtom.TILE and staged(value, SM_80).atom is CopyAtom.ASYNC


def test_a_transpose_turns_the_tile():
    staging = staged(load(200 * depth + row))
    assert staging.is_direct and staging.shape.transposed


def test_a_transpose_that_the_consumer_cannot_read_is_staged_and_then_turned():
    staging = staged(load(200 * depth + row), transposes=False)
    assert not staging.is_direct and not staging.shape.transposed
    assert staging.leaves[0].shape.transposed


def test_merged_heads_are_a_third_dimension_of_the_box():
    box = staged(load(depth // 64 * 12800 + 64 * row + depth % 64)).leaves[0].box
    assert (tuple(map(int, box.extents)), box.strides) == ((64, 200, 4), (1, 64, 12800))


def test_the_mark_passes_through_arithmetic_to_each_matrix_but_not_to_a_broadcast():
    x, y, gain = load(256 * row + depth), load(200 * depth + row, number=1), load(depth, number=2)
    staging = staged(e.apply(Op.MUL, e.apply(Op.ADD, x, y), gain))
    assert [leaf.fetch.load for leaf in staging.leaves] == [x, y] and not staging.is_direct


def test_a_gather_is_staged_by_threads_copies():
    chosen = e.lookup(load(row, DType.I64, 1), 1000)
    staging = staged(load(256 * chosen + depth))
    assert staging.is_direct and staging.atom is CopyAtom.ASYNC


def test_packed_codes_are_staged_packed():
    codes = load(128 * row + depth // 2, DType.U8)
    shift = e.index_value(depth % 2 * 4, DType.U8)
    (leaf,) = staged(e.cast(e.apply(Op.SHR, codes, shift), F16)).leaves
    assert (leaf.fetch.load, leaf.sharing, leaf.shape.bytes) == (codes, 2, 64 * 32)


def test_padding_with_zeros_becomes_the_copys_own():
    inside = e.negative(row - 150)
    staging = staged(e.apply(Op.SELECT, inside, load(256 * (row % 150) + depth), e.const(0, F16)))
    assert staging.is_direct and staging.leaves[0].fetch.guard is inside


def test_rows_that_are_less_aligned_get_narrower_copies():
    assert staged(load(260 * row + depth)).leaves[0].width == 4


@pytest.mark.parametrize(
    ("offset", "chip", "copy", "reason"),
    [
        (257 * row + depth, SM_90, CopyAtom.ASYNC, "no aligned runs"),
        (512 * row + 2 * depth, SM_90, CopyAtom.ASYNC, "no aligned runs"),
        (260 * row + depth, SM_90, CopyAtom.TILE, "multiples of 16 bytes"),
        (
            depth // 32 * 6400 + 32 * row + depth % 32,
            SM_90,
            CopyAtom.TILE,
            "not strided along depth",
        ),
        (256 * row + depth, SM_80, CopyAtom.TILE, "sm_80 has no TMA"),
    ],
)
def test_a_request_is_refused_with_a_reason(offset, chip, copy, reason):
    with pytest.raises(KernelError, match=reason):
        staged(load(offset), chip, copy)
    assert staged(load(offset), chip).atom is not copy


@pytest.mark.parametrize("copy", [CopyAtom.VECTOR, CopyAtom.ASYNC, CopyAtom.TILE])
def test_a_request_is_honoured(copy):
    assert staged(load(256 * row + depth), copy=copy).atom is copy
