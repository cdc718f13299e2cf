"""The CPU's matrix product. One operand stays in a core's cache, and the other streams past it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.extents import bound, divides, greatest, is_dynamic, likely
from fusewright.core.index import Axis, Index
from fusewright.fusion import expr as e
from fusewright.fusion.contraction import is_constant
from fusewright.fusion.matmul import Matmul
from fusewright.fusion.nest import Nest
from fusewright.fusion.rewrite import rewrite
from fusewright.fusion.splitting import point_at, size_of
from fusewright.fusion.thin import Statistic, ThinMatmul
from fusewright.schedule.cpu.blocking import Blocking, OperandFacts, Problem, longest_chunk
from fusewright.schedule.cpu.codes import CodedMatrix
from fusewright.schedule.cpu.epilogue import CpuEpilogue
from fusewright.schedule.cpu.guard import Guard
from fusewright.schedule.cpu.matrix import OCTET, QUAD, Matrix
from fusewright.schedule.cpu.panel import Panel, Read, lanes_of
from fusewright.schedule.cpu.prefetch import Prefetcher
from fusewright.schedule.cpu.quads import (
    QuadFactors,
    along_depth,
    flat_rows,
    of_bytes,
    packed_quads,
    scalar_quads,
    turned_quads,
    zipped_quads,
)
from fusewright.schedule.cpu.staging import CODED_WIDTH, in_place, staged
from fusewright.schedule.cpu.strips import Strips
from fusewright.schedule.cpu.tables import code_tables
from fusewright.schedule.cpu.tile import Factors, MultiplyAdd, multiply
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.loops import evaluate, run_loops
from fusewright.schedule.spans import Span, block_coordinates, ceiling, rounded_up
from fusewright.schedule.vectors import vector_index
from fusewright.target.chip import Chip

_OPEN_DEPTH = 256  # at least, for a chunk of a depth that is known only at run time
_MOST_STATISTICS = 1024
_SHALLOW = 256  # a depth up to which a trip through memory would slow each tile
_LEAST_GUARDED = 3, 16  # rows and columns that make up for sorting the steps
_GUARD_COPIES = 2.0
_BAND = 64  # columns
_T = TypeVar("_T")

Source = Read | Guard


@dataclass(frozen=True)
class CpuMatmul:
    streams_columns: bool
    blocking: Blocking
    run: int | None  # blocks respect the resident operand's runs of this length
    kept: frozenset[e.Source]  # constants that are read in their own layout
    product: ThinMatmul = field(repr=False)
    stretch: int | None = None  # of depths that the resident operand's scalars have side by side
    strips: tuple[Strips, ...] = field(default=(), repr=False)  # of the resident one, for each dot
    threads = 1

    @property
    def has_integer_dots(self) -> bool:
        """Whether it multiplies bytes by instructions that sum several products."""
        return self.blocking.tile.kind is not MultiplyAdd.PLAIN

    @staticmethod
    def choose(product: ThinMatmul, chip: Chip, kept: frozenset[e.Source]) -> CpuMatmul | None:
        kind, product = multiply_add(product, chip)
        matmul, dtype, lanes = product.matmul, product.dtype, lanes_of(product.dtype, chip)
        rows, columns = (_operands(matmul, of_columns=each) for each in (False, True))
        step = 1 if kind is MultiplyAdd.PLAIN else QUAD  # depths, which the blocking takes for one
        longest = step * longest_chunk(chip, max(dtype.bytes, 4) * len(matmul.dots), lanes)
        stretch, strips = _as_scalars(rows, _held_as(rows[0], kind, dtype), longest)
        is_guarded = kind is MultiplyAdd.GUARDED
        streams_columns = bool(strips) or _urge_to_stream(columns[0]) >= _urge_to_stream(rows[0])
        if is_guarded:
            streams_columns = rows[0].value.dtype is DType.U8
        resident, streamed = (rows, columns) if streams_columns else (columns, rows)
        streamed = [_packed(each, kind, lanes, kept) for each in streamed]
        held_as, passed_as = (_held_as(each[0], kind, dtype) for each in (resident, streamed))
        if likely(matmul.row.size) == 1 and not all(each.is_packed for each in streamed):
            return None  # a reduction reads it as it lies
        run = resident[0].run if len({(each.run, each.taps) for each in resident}) == 1 else None
        taps = resident[0].taps
        if run is not None and is_dynamic(run, resident[0].line.size):
            run, taps = None, resident[0].window
        if not streams_columns:
            is_last = resident[0].lies_along_depth
            stretch, strips = _as_scalars(resident, held_as, longest) if is_last else (None, ())
        if stretch:
            run, taps = None, stretch
        if step > 1:
            taps = math.lcm(taps, OCTET) // step if taps > 1 or run else 1
        elif run is None and taps == 1 and CodedMatrix.find(streamed[0].value, matmul.depth, chip):
            taps = CODED_WIDTH
        held = _side(resident, held_as, run, is_columns=not streams_columns)
        held = replace(held, copies=strips[0].copies if strips else None, stretch=stretch)
        if is_guarded:
            held = replace(held, plain_scalars=False, copies=_GUARD_COPIES, pitch=None)
        sides = held, _side(streamed, passed_as, None, is_columns=streams_columns)
        depth = min(greatest(matmul.depth.size), max(likely(matmul.depth.size), _OPEN_DEPTH))
        sizes = likely(matmul.batch.size), ceiling(depth, step), taps, len(matmul.dots), lanes
        problem = Problem(*sides, *sizes, max(dtype.bytes, 4), is_dynamic(matmul.depth.size), kind)
        lines = resident[0].line.size, streamed[0].line.size
        blocking = problem.for_any(problem.best(chip), lines, chip)
        blocking = replace(blocking, chunk=step * blocking.chunk)
        return CpuMatmul(streams_columns, blocking, run, kept, product, stretch, strips)

    def blocks(self, nest: Nest) -> int:
        return math.prod(self._grid())

    @property
    def axes(self) -> tuple[Axis, Axis]:
        """The resident lines and the streamed ones."""
        axes = self.product.matmul.row, self.product.matmul.column
        return axes if self.streams_columns else axes[::-1]

    def _grid(self) -> tuple[int, int, int, int]:
        resident, streamed = self.axes
        stretches, down = self.blocking.resident_grid(resident.size, self.run)
        across = ceiling(streamed.size, self.blocking.streamed)
        return self.product.matmul.batch.size, stretches, down, across

    def emit(self, nest: Nest, emitter: Emitter) -> None:
        emitter.frame.wait()
        product, blocking = self.product, self.blocking
        (resident, streamed), grid = self.axes, self._grid()
        batch, stretch, down, across = block_coordinates(emitter, *grid)
        emitter.known[product.matmul.batch] = emitter.index(batch)
        length = resident.size // grid[1]
        residents = Span.of(length, stretch * length).piece(emitter, blocking.resident, down)
        streams = Span.of(streamed.size).piece(emitter, blocking.streamed, across)
        if product.statistics:
            _emit_statistics(emitter, product.statistics)
        if (is_needed := product.matmul.is_needed) is None:
            _Block(self, emitter, residents, streams).emit()
            return
        with emitter.when(evaluate(emitter, is_needed)):
            _Block(self, emitter, residents, streams).emit()
        with lang.otherwise():  # as for a tile of experts' tokens that stayed empty
            spans = (residents, streams) if self.streams_columns else (streams, residents)
            _emit_without_dots(emitter, product, is_needed, *spans)


class _Block:
    def __init__(self, config: CpuMatmul, emitter: Emitter, residents: Span, streams: Span) -> None:
        self.config, self.blocking, self.emitter = config, config.blocking, emitter
        self.matmul, self.dtype = matmul, _ = config.product.matmul, config.product.dtype
        self.residents, self.streams = residents, streams
        held = min(likely(self.blocking.resident), likely(config.axes[0].size))
        self.passes = ceiling(held, self.blocking.steps[0])
        self.resident = _operands(matmul, of_columns=not config.streams_columns)
        self.streamed = [
            _packed(each, self.blocking.tile.kind, self.blocking.steps[1], config.kept)
            for each in _operands(matmul, of_columns=config.streams_columns)
        ]
        placed = matmul.value, matmul.place, matmul.row, matmul.column
        self.epilogue = CpuEpilogue(emitter, *placed, tables=code_tables(emitter, matmul.value))
        self.kind = self.blocking.tile.kind
        self.is_turned = self.blocking.streams_vectors != config.streams_columns
        self.ends_tiles = self.blocking.chunk >= greatest(matmul.depth.size) and not self.is_turned
        is_shallow = self.ends_tiles and self.blocking.chunk <= _SHALLOW and len(matmul.dots) == 1
        self.is_direct = is_shallow and self.epilogue.is_light
        # Bytes are multiplied so fast that their epilogue needs long rows, of several tiles.
        is_quick = self.kind is not MultiplyAdd.PLAIN and self.blocking.streams_vectors
        self.ends_bands = is_quick and self.ends_tiles and not self.is_direct
        self.ends_tiles &= not self.ends_bands

    def emit(self) -> None:
        emitter, blocking, tile = self.emitter, self.blocking, self.blocking.tile
        scalars, vectors = self._oriented(self.residents, self.streams)
        size = (tile.scalars, tile.width) if self.ends_tiles else (scalars.most, vectors.most)
        band = rounded_up(_BAND, tile.width)
        if self.ends_bands:
            size = (tile.scalars, vectors.most) if blocking.sweeps else (scalars.most, band)
        sums = [
            Panel.new(emitter, "sums", self.dtype, *size).at(scalars.first, vectors.first)
            for _ in self.matmul.dots
        ]
        with Span.of(self.matmul.depth.size).pieces(emitter, blocking.chunk) as depths:
            held = self._readers(self.resident, depths, self.residents, is_resident=True)
            if blocking.sweeps:
                self._sweep(held, depths, sums)
            elif self.ends_bands:
                with self.streams.pieces(emitter, band) as columns:
                    own = [each.at(scalars.first, columns.first) for each in sums]
                    with columns.pieces(emitter, tile.width) as lines:
                        self._pass_over(held, depths, lines, own)
                    self.epilogue.store(scalars, columns, dict(enumerate(own)))
            else:
                with self.streams.pieces(emitter, blocking.steps[1]) as lines:
                    self._pass_over(held, depths, lines, sums)
        if not (self.ends_tiles or self.ends_bands):
            finish = self.epilogue.store_turned if self.is_turned else self.epilogue.store
            finish(scalars, vectors, dict(enumerate(sums)))

    def _pass_over(self, held: list[Source], depths: Span, lines: Span, sums: list[Panel]) -> None:
        """One streamed tile, times every resident one."""
        emitter, (resident_step, step) = self.emitter, self.blocking.steps
        factors = self._factors(held, depths, lines)
        streams = [
            Prefetcher(emitter, each, step, depths.most, self.passes) for each in self.streamed
        ]
        corner = streams[0].following(depths, lines, self.streams)
        by_lines = [
            x.lies_along_depth and not (x.is_packed or x.is_plain(self.dtype))
            for x in self.streamed
        ]
        for each in itertools.compress(streams, by_lines):
            each.prefetch_lines(corner)
            lang.scheduling_barrier()  # the tiles need the registers that staging had
        with self.residents.pieces(emitter, resident_step) as others:
            done = (others.first - self.residents.first) // resident_step * depths.most

            def prefetch(dot: int, depth: Index, count: int) -> None:
                if not by_lines[dot]:
                    streams[dot].prefetch(corner, done + depth - depths.first, count)

            self._tile(factors, (others, lines, depths), sums, prefetch)

    def _sweep(self, held: list[Source], depths: Span, sums: list[Panel]) -> None:
        """Each resident tile, times every streamed one, so that results are stored in order."""
        emitter, (resident_step, step) = self.emitter, self.blocking.steps
        factors = self._factors(held, depths, self.streams)
        with self.residents.pieces(emitter, resident_step) as others:
            if self.ends_bands:
                sums = [each.at(others.first, self.streams.first) for each in sums]
            with self.streams.pieces(emitter, step) as lines:
                self._tile(factors, (others, lines, depths), sums, lambda *_: None)
            if self.ends_bands:
                self.epilogue.store(others, self.streams, dict(enumerate(sums)))

    def _tile(
        self,
        factors: Sequence[Factors],
        spans: tuple[Span, Span, Span],
        sums: list[Panel],
        each_step: Callable[[int, Index, int], None],
    ) -> None:
        """The resident operand's span comes first."""
        emitter, depths = self.emitter, spans[2]
        scalars, vectors = self._oriented(*spans[:2])
        resumes = depths.most < greatest(self.matmul.depth.size) and emitter.index(depths.first) > 0
        if self.ends_tiles:
            sums = [each.at(scalars.first, vectors.first) for each in sums]
        is_direct = self.is_direct and not (scalars.is_ragged or vectors.is_ragged)

        def finish(row: Index, column: Index, total: lang.Value) -> None:
            self.epilogue.store_vector(row, column, {0: total})

        for dot, (total, pair) in enumerate(zip(sums, factors, strict=True)):
            multiply(
                emitter,
                pair,
                (scalars, vectors, depths),
                total,
                resumes=resumes,
                each_step=partial(each_step, dot),
                finish=finish if is_direct else None,
            )
        if self.ends_tiles and not is_direct:
            self.epilogue.store(scalars, vectors, dict(enumerate(sums)))

    def _oriented(self, resident: _T, streamed: _T) -> tuple[_T, _T]:
        """What belongs to a tile's scalars, and what to its vectors."""
        return (resident, streamed) if self.blocking.streams_vectors else (streamed, resident)

    def _factors(self, held: list[Source], depths: Span, lines: Span) -> list[Factors]:
        """For each dot, with these streamed lines."""
        passing = self._readers(self.streamed, depths, lines, is_resident=False)
        stretch = self.config.stretch

        def pair(dot: int, resident: Source, streamed: Source) -> Factors:
            assert not isinstance(streamed, Guard)
            if isinstance(resident, Guard):
                return resident.factors(streamed, lines)
            reads = self._oriented(resident, streamed)
            if self.kind is MultiplyAdd.PLAIN:
                return Factors(*reads, stretch)
            types = self._oriented(self.resident[dot].value.dtype, self.streamed[dot].value.dtype)
            return QuadFactors(*reads, None if (stretch or 0) % QUAD else stretch, types)

        return [*map(pair, itertools.count(), held, passing)]

    def _quads(self, matrix: Matrix, depths: Span, lines: Span, *, is_resident: bool) -> Source:
        emitter, config, dtype = self.emitter, self.config, matrix.value.dtype
        for_vectors, spans = self.blocking.streams_vectors != is_resident, (depths, lines)
        stretch, strips = (config.stretch, config.strips) if is_resident else (None, ())
        if matrix.is_packed:
            return packed_quads(emitter, matrix)
        if strips:
            read = strips[self.resident.index(matrix)].staged(emitter, dtype, depths, lines)
        elif matrix.lies_along_depth or stretch:
            read = along_depth(emitter, matrix)
        elif matrix.run is None:
            return zipped_quads(emitter, in_place(emitter, matrix, dtype), spans)
        else:
            by_runs = is_resident and config.run is not None
            read = staged(emitter, matrix, dtype, spans, for_vectors=True, by_runs=by_runs)
            return zipped_quads(emitter, read, spans)
        is_guarded = is_resident and self.kind is MultiplyAdd.GUARDED
        is_whole = divides(QUAD, stretch or matrix.depth.size)
        if is_whole and (strips or matrix.is_plain(dtype)) and not (for_vectors or is_guarded):
            return scalar_quads(read)
        rows = flat_rows(emitter, matrix, read, spans, stretch)
        if is_guarded:
            return Guard(emitter, rows, spans, self.blocking.tile)
        if for_vectors:
            return turned_quads(emitter, rows, spans)
        return scalar_quads(lambda depth, line, width: rows.read(line, depth, width))

    def _readers(
        self, matrices: Sequence[Matrix], depths: Span, lines: Span, *, is_resident: bool
    ) -> list[Source]:
        emitter, dtype = self.emitter, self.dtype
        for_vectors = self.blocking.streams_vectors != is_resident
        by_runs = is_resident and self.config.run is not None

        def reader(matrix: Matrix) -> Source:
            if self.kind is not MultiplyAdd.PLAIN:
                return self._quads(matrix, depths, lines, is_resident=is_resident)
            plain = matrix.is_plain(dtype)
            # A tile that is used once is widened in registers.
            if matrix.is_packed and (plain or self.passes == 1) if for_vectors else plain:
                return in_place(emitter, matrix, dtype)
            if is_resident and not for_vectors and self.config.strips:
                return self.config.strips[matrices.index(matrix)].staged(
                    emitter, dtype, depths, lines
                )
            spans = depths, lines
            return staged(emitter, matrix, dtype, spans, for_vectors=for_vectors, by_runs=by_runs)

        readers = {matrix: reader(matrix) for matrix in dict.fromkeys(matrices)}
        return [readers[matrix] for matrix in matrices]


def _operands(matmul: Matmul, *, of_columns: bool) -> list[Matrix]:
    if of_columns:
        return [Matrix(dot.right, matmul.column, matmul.depth) for dot in matmul.dots]
    return [Matrix(dot.left, matmul.row, matmul.depth) for dot in matmul.dots]


def multiply_add(product: ThinMatmul, chip: Chip) -> tuple[MultiplyAdd, ThinMatmul]:
    """The quickest kind that is exact, and the product with its operands in the types for it."""
    native, matmul = {*chip.integer_dots}, product.dtype is DType.I32 and of_bytes(product.matmul)
    if not matmul:
        return MultiplyAdd.PLAIN, product
    narrow = replace(product, matmul=matmul)
    pairs = {(dot.left.dtype, dot.right.dtype) for dot in matmul.dots}
    if all({(a, b, DType.I32), (b, a, DType.I32)} & native for a, b in pairs):
        return MultiplyAdd.DOT, narrow
    if (DType.I16, DType.I16, DType.I32) not in native:
        return MultiplyAdd.PLAIN, product
    if matmul.dots[0].left.dtype is not DType.U8:
        matmul = matmul.transposed
    rows, sizes = _operands(matmul, of_columns=False), (matmul.row.size, matmul.column.size)
    suits = all((dot.left.dtype, dot.right.dtype, DType.I16) in native for dot in matmul.dots)
    suits &= all(each.lies_along_depth and not is_constant(each.value) for each in rows)
    is_large = all(likely(size) >= least for size, least in zip(sizes, _LEAST_GUARDED, strict=True))
    return MultiplyAdd.GUARDED if suits and is_large else MultiplyAdd.WIDENED, narrow


def _held_as(matrix: Matrix, kind: MultiplyAdd, dtype: DType) -> DType:
    """The type in which a tile reads an operand."""
    return dtype if kind is MultiplyAdd.PLAIN else matrix.value.dtype


def _packed(matrix: Matrix, kind: MultiplyAdd, size: int, kept: frozenset[e.Source]) -> Matrix:
    return matrix.packed(size, kept) if kind is MultiplyAdd.PLAIN else matrix.in_quads(size, kept)


def _as_scalars(
    matrices: Sequence[Matrix], dtype: DType, longest: int
) -> tuple[int | None, tuple[Strips, ...]]:
    """An image's stretch, and its strips unless it is read where it lies."""
    if any(load.tensor.is_constant for each in matrices for load in each.loads):
        return None, ()
    if all(each.is_plain(dtype) for each in matrices):
        stretches = {each.stretch(longest) for each in matrices}
        return stretches.pop() if len(stretches) == 1 else None, ()
    strips = tuple(filter(None, (Strips.find(each, longest) for each in matrices)))
    is_alike = len(strips) == len(matrices) and len({each.stretch for each in strips}) == 1
    return (strips[0].stretch, strips) if is_alike else (None, ())


def _emit_without_dots(
    emitter: Emitter, product: ThinMatmul, is_needed: e.Expr, rows: Span, columns: Span
) -> None:
    matmul = product.matmul
    value = rewrite(matmul.value, replaced={is_needed: e.const(False, DType.BOOL)})
    epilogue = CpuEpilogue(emitter, value, matmul.place, matmul.row, matmul.column)
    with rows.positions(emitter) as row:
        for start, width in columns.vectors(emitter, lanes_of(product.dtype, emitter.chip), 1):
            epilogue.store_vector(row, start + vector_index(width), {})


def _emit_statistics(emitter: Emitter, statistics: Sequence[Statistic]) -> None:
    room = bound(statistics[0].size, _MOST_STATISTICS)
    for each in statistics:
        emitter.frame.provide(each, lang.shared("statistic", each.dtype.wide, room))
    axes = statistics[0].axes
    with Span.of(size_of(axes)).positions(emitter) as row:
        loops = [e.substitute(each.loop, point_at(row, axes)) for each in statistics]
        run_loops(emitter, loops)
        for each, loop in zip(statistics, loops, strict=True):
            emitter.frame.array(each).store(emitter.index(row), evaluate(emitter, loop))


def _urge_to_stream(matrix: Matrix) -> tuple[bool, bool, int]:
    """Weights stream, and an image stays, since only whole runs of it are quick to stage."""
    has_weights = any(load.tensor.is_constant for load in matrix.loads)
    return matrix.run is None, has_weights, likely(matrix.line.size)


def _side(
    matrices: Sequence[Matrix], dtype: DType, run: int | None, *, is_columns: bool
) -> OperandFacts:
    first, plain = matrices[0], all(each.is_plain(dtype) for each in matrices)
    packed = all(each.is_packed for each in matrices)
    facts = likely(first.line.size), is_columns, first.lies_along_depth, plain, plain and packed
    return OperandFacts(*facts, run, pitch=first.pitch if plain else None)
