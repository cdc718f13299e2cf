"""The kinds of work that a kernel is counted in, and the instructions of its arithmetic."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from enum import IntEnum, auto

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.kernel import ir


class Tally(IntEnum):
    """Instructions are a warp's. Waits are a block's, one after another."""

    FLOAT = 0
    INTEGER = auto()  # with comparisons, selects and moves
    OFFSET = auto()  # adds of a constant, which an access may take in
    SPECIAL = auto()  # exponentials, reciprocals and slow conversions
    DOUBLE = auto()
    ACCESS = auto()  # instructions that load, store or shuffle
    BRANCH = auto()
    PRODUCT = auto()  # FLOPs of a warp's matrix instructions, as if operands had 16 bits
    GROUP_PRODUCT = auto()  # and of wgmmas
    WAVEFRONT = auto()  # turns at shared memory
    OPERAND = auto()  # bytes of shared memory that wgmmas read
    LINE = auto()  # of the first cache, that a warp's access looks up
    TURN = auto()  # that it takes at that cache's banks
    HIT = auto()  # sectors that it finds there, if the cache holds all that the blocks touch
    MISS = auto()  # sectors that come from the second cache
    REQUEST = auto()  # lines that go to it or come from it, whole or in part
    STORED = auto()  # sectors that go there
    COPIED = auto()  # bytes that come from there in bulk
    ROW = auto()  # of the boxes that those come in
    LOAD_WAIT = auto()
    COPY_WAIT = auto()  # each divided by the stages that hide it
    SHORT_WAIT = auto()  # for a barrier, a shuffle or products


# Plain and special instructions.
_FLOAT_OPS = {
    Op.DIV: (8, 1),
    Op.REM: (24, 2),
    Op.SQRT: (7, 1),
    Op.EXP: (6, 1),
    Op.EXP2: (0, 1),
    Op.LOG: (20, 1),
    Op.POW: (60, 2),
    Op.TANH: (14, 2),
    Op.ERF: (20, 1),
    Op.SIN: (26, 1),
    Op.COS: (26, 1),
    Op.FLOOR: (0, 1),
    Op.CEIL: (0, 1),
    Op.ROUND: (0, 1),
    Op.NEG: (0, 0),
    Op.ABS: (0, 0),
}
_BY_CONSTANT, _BY_VARIABLE = 2, 20  # instructions of an integer division


def instructions(
    statement: ir.Producer, literals: Mapping[ir.Ssa, ir.Literal]
) -> Iterator[tuple[Tally, float]]:
    """Of a statement that only computes."""
    made = statement.result.type
    match statement:
        case ir.Compute(op=Op.BITCAST):
            return
        case ir.Compute(op=Op.CAST, operands=(source,)):
            yield from _conversion(source.type.dtype, made.dtype, made.width)
        case ir.Compute(op=op, operands=(*_, last)) if last.type.dtype.is_float:
            plain, special = _FLOAT_OPS.get(op, (1, 0))
            if statement.fast and special:
                plain = min(plain, 2)
            if last.type.dtype is DType.F64:
                yield Tally.DOUBLE, made.width * (plain + 20 * special)
            else:
                is_packed = last.type.dtype.bits == 16 and made.width > 1
                kind = Tally.INTEGER if op is Op.SELECT else Tally.FLOAT
                yield kind, made.width * plain / (1 + is_packed)
                yield Tally.SPECIAL, made.width * special
        case ir.Compute(op=op, operands=(*_, last)):
            count, literal = made.width * (1 + (last.type.dtype.bits == 64)), literals.get(last)
            if op in (Op.DIV, Op.REM):
                divisor = int(literal.elements[0]) if literal else 0
                steps = 1 if divisor.bit_count() == 1 else _BY_CONSTANT + (op is Op.REM)
                count *= steps if literal else _BY_VARIABLE
            yield Tally.OFFSET if op is Op.ADD and literal else Tally.INTEGER, count
        case ir.Permute(sources=sources) if made.dtype.bits < 32 and made.dtype is not DType.BOOL:
            if made.width > 1 and any(each.type.width == 1 for each in sources[1:]):
                yield Tally.INTEGER, len(sources) / 2
        case ir.MergeBits():
            yield Tally.INTEGER, made.width
        case ir.Dot2():
            yield Tally.FLOAT, 1


def _conversion(source: DType, made: DType, width: int) -> Iterator[tuple[Tally, float]]:
    if DType.F64 in (source, made):
        yield Tally.DOUBLE, 2 * width
    elif source.is_float != made.is_float:
        yield Tally.SPECIAL, width
    elif source.is_float:
        yield Tally.FLOAT, width
    else:
        yield Tally.OFFSET, width
