"""Floats to 8-bit codes on x86, where one conversion rounds and two packs clip."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.kernel import ir
from fusewright.target.chip import Chip
from fusewright.target.cpu.registers import by_registers
from fusewright.target.llvm.builder import LlvmValue, Raw

_FARTHEST = 1 << 10  # of a zero point or a bound
_ROUNDS = {4: "sse2.cvtps2dq", 8: "avx.cvt.ps2dq.256", 16: "avx512.mask.cvtps2dq.512"}
_EVERY_LANE, _TO_NEAREST = Raw("i16", "-1"), Raw("i32", "8")


@dataclass(frozen=True)
class Requantising:
    """`clip(source + zero, low, high)` as `dtype`, with the source rounded or else truncated."""

    source: ir.Ssa
    dtype: DType
    low: int
    high: int
    zero: int = 0
    rounds: bool = False

    @staticmethod
    def find(cast: ir.Producer, definitions: Mapping[ir.Ssa, ir.Producer]) -> Requantising | None:
        """Takes in as much of what comes before a cast as the instructions do anyway."""
        dtype = cast.result.type.dtype
        if not (isinstance(cast, ir.Compute) and cast.op is Op.CAST and dtype.is_integer):
            return None
        if dtype.bits != 8 or cast.operands[0].type.dtype is not DType.F32:
            return None
        found = Requantising(cast.operands[0], dtype, *map(int, dtype.limits))
        while step := _with_integer(found.source, definitions):
            op, source, number = step
            if op is Op.MAX and number <= found.high:
                found = replace(found, source=source, low=max(found.low, number))
            elif op is Op.MIN and number >= found.low:
                found = replace(found, source=source, high=min(found.high, number))
            elif op is Op.ADD and (steps := _rounded(source, definitions)):
                return replace(found, source=steps, zero=number, rounds=True)
            else:
                break
        steps = _rounded(found.source, definitions)
        return replace(found, source=steps, rounds=True) if steps else found

    def of(self, x: LlvmValue, chip: Chip) -> LlvmValue:
        """What is too low or NaN converts to the least int32, which is right for a whole uint8."""
        x = x.at_most(float(self.high - self.zero))
        if self.dtype.is_signed or self.low or not self.rounds:
            x = x.is_nan().select(float(-self.zero), x.at_least(float(self.low - self.zero)))
        whole = _nearest(x, chip) if self.rounds else x.convert(DType.I32)
        short = _packed(whole, DType.I16)
        return _packed(short.intrinsic("sadd.sat", self.zero), self.dtype)


def _with_integer(
    value: ir.Ssa, definitions: Mapping[ir.Ssa, ir.Producer]
) -> tuple[Op, ir.Ssa, int] | None:
    """An operation on a value and a small whole number."""
    made = definitions.get(value)
    if not isinstance(made, ir.Compute) or len(made.operands) != 2:
        return None
    for source, other in (made.operands, made.operands[::-1]):
        literal = definitions.get(other)
        if isinstance(literal, ir.Permute) and len(literal.sources) == 1:
            literal = definitions.get(literal.sources[0])
        if isinstance(literal, ir.Literal) and len(set(literal.elements)) == 1:
            number = literal.elements[0]
            if abs(number) <= _FARTHEST and number == int(number):
                return made.op, source, int(number)
    return None


def _rounded(value: ir.Ssa, definitions: Mapping[ir.Ssa, ir.Producer]) -> ir.Ssa | None:
    made = definitions.get(value)
    return made.operands[0] if isinstance(made, ir.Compute) and made.op is Op.ROUND else None


def _nearest(x: LlvmValue, chip: Chip) -> LlvmValue:
    lanes = next(n for n in _ROUNDS if n >= x.width or 4 * n == chip.vector_bytes)
    result = ir.Type(DType.I32, lanes)
    options = (x.builder.constant(result, [0]), _EVERY_LANE, _TO_NEAREST) if lanes == 16 else ()

    def rounded(piece: LlvmValue) -> LlvmValue:
        return x.builder.call(result, f"llvm.x86.{_ROUNDS[lanes]}", piece, *options)

    return by_registers(rounded, [x], lanes)


def _packed(x: LlvmValue, dtype: DType) -> LlvmValue:
    low, high = dtype.limits
    return x.intrinsic("smax", low).intrinsic("smin", high).convert(dtype)
