"""Turns offsets into addresses that are cheap to compute.

A 32-bit sum may wrap, so LLVM will not move its terms past the extension to 64 bits. But an offset
is known not to be negative. If a part of it lies in [0, 2**31), the rest therefore fits an int32,
and the two can be extended apart. That turns constants into immediate offsets, and loop counters
into pointer increments.
"""

from __future__ import annotations

from dataclasses import dataclass

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.kernel.ir import Memory
from fusewright.target.llvm.builder import LlvmValue, Raw

_LIMIT = 2**31


@dataclass(frozen=True)
class CounterTerm:
    counter: LlvmValue
    bound: int  # the counter is in [0, bound]
    factor: int


@dataclass(frozen=True)
class OffsetTerms:
    """An integer as `rest + strides + constant`, modulo its type's range."""

    rest: LlvmValue | None = None
    strides: tuple[CounterTerm, ...] = ()
    constant: int = 0

    @property
    def is_constant(self) -> bool:
        return self.rest is None and not self.strides

    def plus(self, other: OffsetTerms) -> OffsetTerms:
        if self.rest is None or other.rest is None:
            rest = other.rest if self.rest is None else self.rest
        else:
            rest = self.rest + other.rest
        strides = {stride.counter: stride for stride in self.strides}
        for stride in other.strides:
            before = strides[stride.counter].factor if stride.counter in strides else 0
            strides[stride.counter] = CounterTerm(
                stride.counter, stride.bound, before + stride.factor
            )
        return OffsetTerms(rest, tuple(strides.values()), self.constant + other.constant)

    def times(self, factor: int) -> OffsetTerms:
        rest = None if self.rest is None else self.rest * factor
        strides = tuple(CounterTerm(s.counter, s.bound, s.factor * factor) for s in self.strides)
        return OffsetTerms(rest, strides, self.constant * factor)

    @property
    def is_separable(self) -> bool:
        """Whether all but the rest is known to lie in [0, 2**31)."""
        reaches = [stride.bound * stride.factor for stride in self.strides]
        lowest = self.constant + sum(reach for reach in reaches if reach < 0)
        return lowest >= 0 and self.constant + sum(r for r in reaches if r > 0) < _LIMIT


class Offsets:
    """Follows how 32-bit scalars are put together."""

    def __init__(self) -> None:
        self._sums: dict[LlvmValue, OffsetTerms] = {}

    def note(self, value: LlvmValue, parts: OffsetTerms) -> None:
        reach = max([abs(parts.constant), *(abs(stride.factor) for stride in parts.strides)])
        if value.width == 1 and value.dtype.is_integer and reach < _LIMIT:
            self._sums[value] = parts

    def parts(self, value: LlvmValue) -> OffsetTerms:
        return self._sums.get(value) or OffsetTerms(value)

    def constant(self, value: LlvmValue) -> int | None:
        parts = self.parts(value)
        lowest, highest = value.dtype.limits
        return parts.constant if parts.is_constant and lowest <= parts.constant <= highest else None

    def follow(self, op: Op, operands: list[LlvmValue], result: LlvmValue) -> None:
        if result.dtype.bits != 32 or not any(operand in self._sums for operand in operands):
            return
        match op, list(map(self.parts, operands)):
            case Op.ADD, [a, b]:
                self.note(result, a.plus(b))
            case Op.SUB, [a, b]:
                self.note(result, a.plus(b.times(-1)))
            case Op.MUL, [a, b] if a.is_constant or b.is_constant:
                self.note(result, b.times(a.constant) if a.is_constant else a.times(b.constant))
            case Op.SHL, [a, b] if b.is_constant and 0 <= b.constant < 31:
                self.note(result, a.times(1 << b.constant))

    def address(self, base: Raw, memory: Memory, offset: LlvmValue) -> Raw:
        """A vector of offsets gives a vector of pointers."""
        size = memory.dtype.bytes
        if offset.dtype.bits != 32 or (memory.size > _LIMIT and not offset.dtype.is_signed):
            return advance(base, offset.convert(DType.I64), size)
        parts = self.parts(offset)
        if not parts.is_separable:
            parts = OffsetTerms(offset)
        if parts.rest is not None:
            base = advance(base, parts.rest.view(DType.I32).convert(DType.I64), size)
        for stride in parts.strides:
            base = advance(base, stride.counter.convert(DType.I64) * stride.factor, size)
        if parts.constant:
            base = advance(base, offset.builder.int32(parts.constant), size)
        return base


def advance(pointer: Raw, count: LlvmValue, size: int = 1) -> Raw:
    """`count` steps of `size` bytes further. The result need not be in bounds."""
    spelling = pointer.spelling if count.width == 1 else f"<{count.width} x {pointer.spelling}>"
    return count.builder.raw(spelling, f"getelementptr i{8 * size}, {pointer.typed}, {count.typed}")
