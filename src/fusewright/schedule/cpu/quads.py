"""Products of bytes. A lane multiplies a *quad*, four depths of a line, which is read as a word."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.extents import likely
from fusewright.core.index import Index
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.contraction import is_constant
from fusewright.fusion.matmul import Dot
from fusewright.fusion.thin import ThinMatmul
from fusewright.schedule.cpu.matrix import OCTET, QUAD, Matrix
from fusewright.schedule.cpu.panel import Panel, Read, Turner, filling, lanes_of
from fusewright.schedule.cpu.staging import in_place, look_up
from fusewright.schedule.cpu.tile import Factors, MultiplyAdd, starts
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.loops import evaluate
from fusewright.schedule.spans import Span, rounded_up
from fusewright.schedule.vectors import vector_index
from fusewright.target.chip import Chip

_WORD = DType.U32
_BYTES = DType.U8, DType.I8
_GUARDED_ROWS, _GUARDED_COLUMNS = 3, 16  # that make up for sorting the steps
_NARROWEST_ZIP = 16  # lines, whose bytes at one depth fill the smallest register


def of_bytes(dots: Sequence[Dot], chip: Chip) -> tuple[Dot, ...] | None:
    """The same dots with their operands as bytes, if all are, and the chip has dots for them."""
    pairs = [(_narrowed(dot.left), _narrowed(dot.right)) for dot in dots]
    narrow = tuple(Dot(left, right) for left, right in pairs if left and right)
    widens = (DType.I16, DType.I16, DType.I32) in chip.integer_dots
    return narrow if len(narrow) == len(dots) and (widens or _are_native(narrow, chip)) else None


def multiply_add(product: ThinMatmul, chip: Chip) -> tuple[MultiplyAdd, ThinMatmul]:
    """The quickest kind that is exact, and the product with its operands in the types for it."""
    if product.dtype is not DType.I32 or not (dots := of_bytes(product.matmul.dots, chip)):
        return MultiplyAdd.PLAIN, product
    product = replace(product, matmul=replace(product.matmul, dots=dots))
    if _are_native(dots, chip):
        return MultiplyAdd.DOT, product
    matmul = product.matmul if dots[0].left.dtype is DType.U8 else product.matmul.transposed
    suits = all(
        (dot.left.dtype, dot.right.dtype, DType.I16) in chip.integer_dots
        and Matrix(dot.left, matmul.row, matmul.depth).lies_along_depth
        and not is_constant(dot.left)
        for dot in matmul.dots
    )
    is_large = (
        likely(matmul.row.size) >= _GUARDED_ROWS and likely(matmul.column.size) >= _GUARDED_COLUMNS
    )
    return MultiplyAdd.GUARDED if suits and is_large else MultiplyAdd.WIDENED, product


def _are_native(dots: Sequence[Dot], chip: Chip) -> bool:
    pairs = [{a, b} for a, b, sums in chip.integer_dots if sums is DType.I32]
    return all({dot.left.dtype, dot.right.dtype} in pairs for dot in dots)


def _narrowed(value: e.Expr) -> e.Expr | None:
    match value:
        case e.Apply(DType.I32 | DType.I16, Op.CAST, (source,)) if source.dtype.is_integer:
            return _narrowed(source)
        case e.Apply(DType.I32, Op.SELECT, (test, e.Const(number=0), other)):
            inner = _narrowed(other)
            return inner and e.apply(Op.SELECT, test, e.const(0, inner.dtype), inner)
        case e.Apply(DType.I32, Op.SELECT, (test, other, e.Const(number=0))):
            inner = _narrowed(other)
            return inner and e.apply(Op.SELECT, test, inner, e.const(0, inner.dtype))
    return value if value.dtype in _BYTES else None


@dataclass(frozen=True)
class QuadFactors(Factors):
    types: tuple[DType, DType] = _BYTES  # of the scalars' bytes and the vectors'

    def _multiply_add(
        self, scalar: lang.Value, vector: lang.Value, total: lang.Value
    ) -> lang.Value:
        spread = lang.spread(scalar, _WORD, vector.width)
        return lang.integer_dot(spread.view(self.types[0]), vector.view(self.types[1]), total)

    @property
    def _step(self) -> int:
        return QUAD


def packed_quads(emitter: Emitter, matrix: Matrix) -> Read:
    """Of a constant that `Matrix.in_quads` has laid out."""

    def read(depth: Index, line: Index, width: int) -> lang.Value:
        byte = vector_index(QUAD * width)
        return evaluate(emitter, matrix.at(depth + byte % QUAD, line + byte // QUAD)).view(_WORD)

    return read


def along_depth(emitter: Emitter, matrix: Matrix) -> Read:
    """Gives bytes by depth and line, in vectors along the depth."""
    read = in_place(emitter, matrix.crosswise, matrix.value.dtype)
    return lambda depth, line, width: read(line, depth, width)


def scalar_quads(read: Read) -> Read:
    """From bytes in vectors along the depth."""
    return lambda depth, line, _: read(depth, line, QUAD).view(_WORD)


def flat_rows(
    emitter: Emitter, matrix: Matrix, read: Read, spans: tuple[Span, Span], stretch: int | None
) -> Panel:
    """Each line's bytes side by side, and then zeros to the end of a vector."""
    (depths, lines), dtype = spans, matrix.value.dtype
    lanes = filling(dtype, emitter.chip)
    has_tail = any(count % lanes for count in depths.counts)
    panel = Panel.new(emitter, "rows", dtype, lines.most, depths.most + lanes * has_tail)
    panel = panel.at(lines.first, depths.first)
    with lines.positions(emitter) as line:
        look_up(emitter, matrix, line)
        with depths.pieces(emitter, stretch or depths.most, unroll=3) as piece:
            for depth, width in piece.vectors(emitter, lanes):
                panel.write(line, depth, read(depth, line, width))
        if has_tail:
            panel.write(line, depths.first + depths.count, lang.spread(0, dtype, lanes))
    return panel


def turned_quads(emitter: Emitter, rows: Panel, spans: tuple[Span, Span]) -> Read:
    """Vectors of quads, from `flat_rows`."""
    (depths, lines), turner = spans, Turner(emitter, _WORD)
    square = QUAD * turner.lanes
    panel = Panel.new(emitter, "quads", _WORD, rounded_up(depths.most, square) // QUAD, lines.most)

    def read(line: Index, quad: Index, width: int) -> lang.Value:
        return rows.read(line, depths.first + quad * QUAD, QUAD * width).view(_WORD)

    with starts(emitter, depths, square) as depth:
        quads = Span.of(turner.lanes, (depth - depths.first) // QUAD)
        turner.turn(lines, quads, read, panel.at(Index.of(0), lines.first))
    return _quads_in(panel, spans)


def zipped_quads(emitter: Emitter, read: Read, spans: tuple[Span, Span]) -> Read:
    """From bytes in vectors along the lines. Depths past the last are zero."""
    depths, lines = spans
    lanes = max(lanes_of(_WORD, emitter.chip), _NARROWEST_ZIP)
    count, room = rounded_up(depths.most, OCTET) // QUAD, rounded_up(lines.most, lanes)
    panel = Panel.new(emitter, "quads", _WORD, count, room)
    octets = emitter.index((depths.count + OCTET - 1) // OCTET)
    with emitter.loop(quad := emitter.axis("quad", count), octets * 2), emitter.scope():
        places = [quad.index * QUAD + n for n in range(QUAD)]
        inside = [emitter.below(place - depths.count, 0) for place in places]
        held = [
            place
            if exists is True
            else emitter.bind("depth", emitter.least(place, depths.count - 1), depths.most)
            for place, exists in zip(places, inside, strict=True)
        ]
        for line, width in lines.vectors(emitter, lanes, 1):
            vectors = (read(depths.first + place, line, width) for place in held)
            kept = [lang.select(x, vector, 0) for x, vector in zip(inside, vectors, strict=True)]
            picks = [n * width + lane for lane in range(width) for n in range(QUAD)]
            panel.write(quad.index, line - lines.first, lang.permute(kept, picks).view(_WORD))
    return _quads_in(panel, spans)


def _quads_in(panel: Panel, spans: tuple[Span, Span]) -> Read:
    depths, lines = spans
    return lambda depth, line, width: panel.read_whole(
        (depth - depths.first) // QUAD, line - lines.first, width
    )
