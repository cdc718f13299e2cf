"""What the lanes of a warp do together: shuffles, reductions and loads of matrices."""

from __future__ import annotations

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.kernel.ir import Type
from fusewright.target.llvm import conversions
from fusewright.target.llvm.arithmetic import Arithmetic
from fusewright.target.llvm.builder import Builder, LlvmValue, Raw
from fusewright.target.llvm.pieces import move_words
from fusewright.target.llvm.vectors import join
from fusewright.target.nvidia import ptx
from fusewright.target.nvidia.chips import LANES, Generation

_EVERY_LANE = -1
_REDUX = {
    (Op.ADD, DType.I32): "add",
    (Op.ADD, DType.U32): "add",
    (Op.MAX, DType.I32): "max",
    (Op.MAX, DType.U32): "umax",
    (Op.MIN, DType.I32): "min",
    (Op.MIN, DType.U32): "umin",
}


def read_lane(value: LlvmValue, lane: LlvmValue) -> LlvmValue:
    return _shuffle(ptx.SHUFFLE_FROM, value, lane.convert(DType.I32))


def reduce(
    generation: Generation, arithmetic: Arithmetic, op: Op, value: LlvmValue, lanes: int
) -> LlvmValue:
    builder = value.builder
    if lanes == LANES and generation.is_ampere_or_later and (op, value.dtype) in _REDUX:
        intrinsic = ptx.REDUX.format(_REDUX[op, value.dtype])
        return builder.call(value.type, intrinsic, value, builder.int32(_EVERY_LANE))
    distance = 1
    while distance < lanes:
        other = _shuffle(ptx.SHUFFLE_BUTTERFLY, value, builder.int32(distance))
        value = arithmetic.compute(op, [value, other], value.dtype)
        distance *= 2
    if value.dtype is DType.F64 and lanes > 1:
        # Only f64 arithmetic passes on an operand's NaN, whose bits may differ between lanes.
        return value.is_nan().select(float("nan"), value)
    return value


def load_matrices(builder: Builder, row: Raw, type: Type, transposed: bool) -> LlvmValue:
    count = type.width * type.dtype.bytes // 4
    name = ptx.LOAD_MATRICES.format(count=count, transpose=".trans" * transposed)
    text = f"{name} {ptx.registers(0, count)}, [${count}];"
    words = ptx.ordered(builder, text, Type(DType.U32, count), row, warp_wide=True)
    return conversions.from_stored(join(words), type.dtype)


def _shuffle(intrinsic: str, value: LlvmValue, lane: LlvmValue) -> LlvmValue:
    builder = value.builder
    members, last_lane = builder.int32(_EVERY_LANE), builder.int32(LANES - 1)
    return move_words(
        value, lambda word: builder.call(word.type, intrinsic, members, word, lane, last_lane)
    )
