"""Proves that run-time integers are not negative. A result that may wrap may be anything."""

from __future__ import annotations

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.kernel import ir
from fusewright.language.tracer import Trace, current

Range = tuple[int, int]  # the least and the greatest value of any element

_FEWEST = 2**12  # a proof that holds only for smaller launches is not worth a second trace
_DEEPEST = 64  # operations to look through


def are_natural(*values: ir.Ssa) -> bool:
    """Whether none is negative.

    `block * 256` wraps in a large enough grid. So the proof may hold only up to some number of
    blocks and of dynamic rows. The trace keeps that limit, and a launch past it is traced anew.
    """
    if not any(value.type.dtype.is_signed for value in values):
        return True
    trace = current()

    def holds(most: int) -> bool:
        ranges = _Ranges(trace, most)
        return all(ranges.of(value)[0] >= 0 for value in values)

    if holds(trace.most_count):
        return True
    least = max(trace.launched_count, _FEWEST)
    if not (trace.counts and least < trace.most_count and holds(least)):
        return False
    while not holds(trace.most_count):
        trace.most_count = max(trace.most_count // 2, least)
    return True


def range_of(value: ir.Ssa) -> Range:
    trace = current()
    return _Ranges(trace, trace.most_count).of(value)


class _Ranges:
    def __init__(self, trace: Trace, most_count: int) -> None:
        self._trace, self._most_count = trace, most_count
        self._found: dict[ir.Ssa, Range] = {}

    def of(self, value: ir.Ssa, depth: int = 0) -> Range:
        if value not in self._found:
            dtype = value.type.dtype
            is_whole = dtype.is_integer or dtype is DType.BOOL
            least, most = map(int, dtype.limits) if is_whole else (-(2**64), 2**64)
            is_seen = dtype.is_integer and depth < _DEEPEST
            found = self._exact(value, depth + 1) if is_seen else None
            fits = found and least <= found[0] <= found[1] <= most
            self._found[value] = found if found and fits else (least, most)
        return self._found[value]

    def _exact(self, value: ir.Ssa, depth: int) -> Range | None:
        """As if its type had no bounds."""
        trace = self._trace
        if value in trace.ranges:
            low, high = trace.ranges[value]
            return low, min(high, self._most_count) if value in trace.counts else high
        if value in trace.counters:
            return _counted(*(self.of(each, depth) for each in trace.counters[value]))
        match trace.definitions.get(value):
            case ir.Literal(elements=elements):
                return int(min(elements)), int(max(elements))
            case ir.Position(place=ir.Coordinate.THREAD):
                return 0, trace.threads - 1
            case ir.Position(place=ir.Coordinate.BLOCK):
                return 0, min(trace.blocks, self._most_count) - 1
            case ir.For(start=start, stop=stop, step=step):
                return _counted(self.of(start, depth), self.of(stop, depth), (step, step))
            case ir.Permute(sources=choices) | ir.Compute(op=Op.SELECT, operands=(_, *choices)):
                ends = [end for each in choices for end in self.of(each, depth)]
                return min(ends), max(ends)
            case ir.LaneRead(value=source):
                return self.of(source, depth)
            case ir.Compute(op=Op.BITCAST, operands=(source,)):
                return self.of(source, depth) if source.type.width == value.type.width else None
            case ir.Compute(op=op, operands=operands):
                a, b = self.of(operands[0], depth), self.of(operands[-1], depth)
                return _result(op, a, b, value.type.dtype.bits)
        return None


def _counted(start: Range, stop: Range, step: Range) -> Range:
    low = start[0] if step[0] >= 0 else min(start[0], stop[0] + 1)
    high = start[1] if step[1] <= 0 else max(stop[1] - 1, low if step[0] >= 0 else start[1])
    return low, high


def _result(op: Op, a: Range, b: Range, bits: int) -> Range | None:
    is_shift = b[0] >= 0 and b[1] < bits
    match op:
        case Op.CAST:
            return a
        case Op.ADD:
            return a[0] + b[0], a[1] + b[1]
        case Op.SUB:
            return a[0] - b[1], a[1] - b[0]
        case Op.NEG:
            return -a[1], -a[0]
        case Op.ABS:
            return 0, max(-a[0], a[1])
        case Op.MIN:
            return min(a[0], b[0]), min(a[1], b[1])
        case Op.MAX:
            return max(a[0], b[0]), max(a[1], b[1])
        case Op.MUL:
            ends = [x * y for x in a for y in b]
            return min(ends), max(ends)
        case Op.SHL | Op.SHR if is_shift:
            ends = [x << y if op is Op.SHL else x >> y for x in a for y in b]
            return min(ends), max(ends)
        case Op.AND if a[0] >= 0 or b[0] >= 0:
            return 0, min(high for low, high in (a, b) if low >= 0)
    if a[0] < 0 or b[0] < 0:
        return None
    match op:
        case Op.DIV:
            return 0, a[1] // max(b[0], 1)
        case Op.REM:
            return 0, min(a[1], max(b[1] - 1, 0))
        case Op.OR | Op.XOR:
            return 0, (1 << max(a[1], b[1]).bit_length()) - 1
        case Op.SHR:
            return 0, a[1]
    return None
