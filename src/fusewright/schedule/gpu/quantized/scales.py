"""The scales that vary along a product's sum, as tables that travel with each step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.index import Axis, Index
from fusewright.fusion import expr as e
from fusewright.fusion.contraction import is_constant
from fusewright.fusion.held import held
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.gpu.matvec.forms import shared_by
from fusewright.schedule.gpu.matvec.packing import ACCESS_BYTES, TableStream, as_stored, enumerated
from fusewright.schedule.gpu.matvec.reader import entry_value
from fusewright.schedule.gpu.narrow import Lines, Read
from fusewright.schedule.gpu.operands import Operand, repacked
from fusewright.schedule.gpu.quantized.factors import GROUPS


@dataclass(frozen=True)
class Scaling:
    """A product is the sum, over runs of `group` columns, of their dots times their scales."""

    group: int
    tables: tuple[tuple[Sequence[Lines], Sequence[Lines]], ...]  # for each dot and side


@dataclass(unsafe_hash=True)
class ScaleLines(Lines):
    """Each reader makes the scale from what travels, as the table says."""

    table: TableStream

    def entry(self, read: Read, row: Index, column: Index, dtype: DType) -> lang.Value:
        stored = read(row, column // self.chunk, 1)
        return entry_value(Emitter.current(), self.table, stored, dtype)


def scale_lines(
    scale: e.Expr, outer: Axis, depth: Axis, most: int = GROUPS[-1], *, decoded: bool = False
) -> ScaleLines:
    """With an entry for so many columns at most. If it is `decoded`, the block does that once."""
    columns = max(n for n in GROUPS if n <= most and shared_by(scale, depth, n))
    stored, made = (scale, held(0, scale.dtype, ())) if decoded else as_stored(scale)
    lines = in_lines(stored, outer, depth, columns)
    table = TableStream(None, columns, made)
    return ScaleLines(lines.value, outer, lines.depth, columns, 1, table)


def in_lines(value: e.Expr, outer: Axis, depth: Axis, columns: int = 1) -> Operand:
    """Its values at every so many columns. Constants, gathered ones too, lie in aligned lines."""
    along = depth if columns == 1 else Axis.of("along", -(-depth.size // columns))
    value = e.substitute(value, {depth: along.index * columns})
    if not is_constant(value) or any({outer, along} & each.free for each in e.lookups(value)):
        return Operand(value, outer, along)
    every, chosen = enumerated(value)
    laid_out = repacked(Operand(every, outer, along), value.dtype).value
    if laid_out is not every:  # its lines end in zeros, which whole copies may take along
        unit = ACCESS_BYTES // value.dtype.bytes
        whole = Axis.of("along", -(-along.size // unit) * unit)
        laid_out, along = e.substitute(laid_out, {along: whole.index}), whole
    return Operand(e.substitute(laid_out, chosen), outer, along)
