"""The CPU's product of a matrix and a few vectors. It reads the matrix's rows where they lie."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.index import Index
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.cost import FEW_ROWS
from fusewright.fusion.matmul import Dot
from fusewright.fusion.nest import Nest
from fusewright.fusion.thin import RowDots
from fusewright.schedule.cpu.blocking import LONGEST_CHUNK
from fusewright.schedule.cpu.codes import CodedMatrix
from fusewright.schedule.cpu.dots import LEAST_EXACT, ByteDots, CodedDots, PlainDots
from fusewright.schedule.cpu.epilogue import CpuEpilogue
from fusewright.schedule.cpu.matrix import Matrix
from fusewright.schedule.cpu.panel import Panel, lanes_of
from fusewright.schedule.cpu.quads import of_bytes
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.loops import evaluate, hoist
from fusewright.schedule.spans import Span, block_coordinates, ceiling, rounded_up
from fusewright.target.chip import Chip

_F32 = DType.F32
FEW_VECTORS = 8  # more are worth widening the matrix into a panel, where a matmul can
_LEAST_MATRIX, _LEAST_COLUMNS = 1 << 14, 64
_CHUNK_UNIT, _STAGED = 512, 8192  # columns, and elements of all vectors
# A block stages the vectors for itself, which takes as long as about eight rows do.
_ROW_UNIT, _USUAL_ROWS, _LEAST_WORK = 16, 1024, 1 << 15


@dataclass(frozen=True)
class CpuMatvec:
    """A block has `rows` rows, and takes `chunk` columns at a time, in tiles of rows by vectors."""

    rows: int
    chunk: int
    tile: tuple[int, int]
    product: RowDots = field(repr=False)
    coded: tuple[CodedMatrix | None, ...] = field(repr=False)  # for each dot
    threads = 1

    @property
    def has_integer_dots(self) -> bool:
        return self.product.dtype is DType.I32

    @staticmethod
    def choose(product: RowDots, chip: Chip, kept: frozenset[e.Source]) -> CpuMatvec | None:
        rows, vectors, column = product.row.size, product.vector.size, product.column
        lanes = lanes_of(_F32, chip)
        if vectors > FEW_ROWS or column.size < _LEAST_COLUMNS:
            return None
        if product.dtype is DType.I32:
            if not (dots := of_bytes(product.dots, chip)):
                return None
            product = replace(product, dots=dots)
        matrices = [Matrix(dot.right, product.row, column) for dot in product.dots]
        if rows * column.size < _LEAST_MATRIX or not all(x.has_whole_lines for x in matrices):
            return None
        coded = tuple(
            CodedMatrix.find(each.value, column, chip) if product.dtype is _F32 else None
            for each in matrices
        )
        if not any(coded) and all(each.packed(lanes, kept).is_packed for each in matrices):
            return None
        most = _STAGED // vectors if all(coded) else min(_STAGED // vectors, LONGEST_CHUNK * lanes)
        chunk = _chunk(column.size, most)
        tile = _tile(vectors, chip.registers * 4 // chip.vector_bytes)
        return CpuMatvec(_rows(product, chip.processors), chunk, tile, product, coded)

    def blocks(self, nest: Nest) -> int:
        return self.product.batch.size * ceiling(self.product.row.size, self.rows)

    def emit(self, nest: Nest, emitter: Emitter) -> None:
        emitter.frame.wait()
        product = self.product
        grid = product.batch.size, ceiling(product.row.size, self.rows)
        batch, down = block_coordinates(emitter, *grid)
        emitter.known[product.batch] = emitter.index(batch)
        rows = Span.of(product.row.size).piece(emitter, self.rows, down)
        vectors = Span.of(product.vector.size)
        room = rounded_up(rows.most, self.tile[0])
        sums = [
            Panel.new(emitter, "sums", product.dtype, vectors.most, room).at(
                vectors.first, rows.first
            )
            for _ in product.dots
        ]
        hoist(emitter, [product.value, *product.sums])
        self._multiply(emitter, vectors, rows, sums)
        for total, coded, panel in zip(product.sums, self.coded, sums, strict=True):
            if coded:
                least = LEAST_EXACT if coded.is_subnormal else 0
                self._repair(emitter, (vectors, rows), total, least, panel)
        epilogue = CpuEpilogue(emitter, product.value, product.place, product.vector, product.row)
        with emitter.loop(product.echo), emitter.scope():
            epilogue.store(vectors, rows, dict(enumerate(sums)))

    def _multiply(self, emitter: Emitter, vectors: Span, rows: Span, sums: list[Panel]) -> None:
        product, (height, width) = self.product, self.tile
        room = Span.of(rounded_up(rows.most, height), rows.first)
        for panel in sums:
            with vectors.positions(emitter) as vector:
                for row, count in room.vectors(emitter, lanes_of(_F32, emitter.chip), 1):
                    panel.write(vector, row, lang.spread(0, product.dtype, count))
        with (
            emitter.loop(product.slice),
            Span.of(product.column.size).pieces(emitter, self.chunk) as columns,
            emitter.scope(),
        ):
            hoist(emitter, [dot.right for dot in product.dots])
            # One matrix after the other, since all their streams at once would be too many.
            for dot, coded, panel in zip(product.dots, self.coded, sums, strict=True):
                dots = self._dots(emitter, dot, coded, columns)
                with _tiles(emitter, rows, height, product.row.size) as tile:
                    dots.add_tile(tile, width, panel)

    def _dots(
        self, emitter: Emitter, dot: Dot, coded: CodedMatrix | None, columns: Span
    ) -> ByteDots | CodedDots | PlainDots:
        if self.has_integer_dots:
            return ByteDots(emitter, self.product, dot, columns)
        if coded:
            return CodedDots(emitter, self.product, dot, columns, coded)
        return PlainDots(emitter, self.product, dot, columns)

    def _repair(
        self, emitter: Emitter, spans: tuple[Span, Span], total: e.Expr, least: float, sums: Panel
    ) -> None:
        """Sums that came near the ends of float32's range are made again, as the nest has them.

        The codes' gains narrow that range, and codes that are not centred make an infinity NaN.
        """
        vectors, rows = spans

        def is_sound(values: lang.Value) -> lang.Value:
            return lang.fold(Op.AND, (abs(values) >= least) & (abs(values) < math.inf))

        with vectors.positions(emitter) as vector:
            are_sound = lang.Variable(lang.literal(True, DType.BOOL))
            for row, count in rows.vectors(emitter, lanes_of(_F32, emitter.chip), 1):
                are_sound.set(are_sound.get() & is_sound(sums.read(vector, row, count)))
            with (
                emitter.when(~are_sound.get()),
                rows.positions(emitter) as row,
                emitter.when(~is_sound(sums.read(vector, row, 1))),
            ):
                point = {self.product.vector: vector, self.product.row: row}
                sums.write(vector, row, evaluate(emitter, e.substitute(total, point)))


@contextmanager
def _tiles(emitter: Emitter, rows: Span, height: int, extent: int) -> Iterator[dict[Index, Index]]:
    """A loop that takes a row from each of `height` parts of a span, by their places.

    Each part is then one stream, which memory serves far better than neighbouring rows at once.
    Places past the end have the last row again.
    """
    part = (rows.count + height - 1) // height
    number = emitter.axis("tile", ceiling(rows.most, height))
    with emitter.loop(number, emitter.index(part)), emitter.scope():
        places = [rows.first + number.index + part * n for n in range(height)]
        if not part.terms and not rows.most % height:
            yield {each: each for each in places}
        else:
            yield {x: emitter.bind("row", emitter.least(x, extent - 1), extent) for x in places}


def _chunk(columns: int, most: int) -> int:
    """Equal chunks share their code."""
    units = ceiling(columns, _CHUNK_UNIT)
    fewest = ceiling(units, max(most // _CHUNK_UNIT, 1))
    count = next((n for n in (fewest, fewest + 1) if not units % n), fewest)
    return ceiling(units, count) * _CHUNK_UNIT


def _tile(vectors: int, registers: int) -> tuple[int, int]:
    """Half the registers hold sums."""
    width = ceiling(vectors, ceiling(vectors, registers // 4))
    return min(4, 1 << (registers // 2 // width).bit_length() - 1), width


def _rows(product: RowDots, cores: int) -> int:
    """As many blocks for each core."""
    rows, batch = product.row.size, product.batch.size
    share = cores // math.gcd(cores, batch)
    pieces = rounded_up(max(rows // _USUAL_ROWS, 1), share)
    least = _LEAST_WORK // (product.column.size * product.slice.size * product.vector.size)
    return rounded_up(max(ceiling(rows, pieces), least), _ROW_UNIT)
