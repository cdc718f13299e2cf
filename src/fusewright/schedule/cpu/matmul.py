"""The CPU's matrix product. One operand stays in a core's cache, and the other streams past it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.extents import bound, greatest, is_dynamic, likely
from fusewright.core.index import Axis, Index
from fusewright.fusion import expr as e
from fusewright.fusion.matmul import Matmul
from fusewright.fusion.nest import Nest
from fusewright.fusion.rewrite import rewrite
from fusewright.fusion.splitting import point_at, size_of
from fusewright.fusion.thin import Statistic, ThinMatmul
from fusewright.schedule.cpu.blocking import Blocking, OperandFacts, Problem, longest_chunk
from fusewright.schedule.cpu.codes import CodedMatrix
from fusewright.schedule.cpu.epilogue import CpuEpilogue
from fusewright.schedule.cpu.matrix import OCTET, QUAD, Matrix
from fusewright.schedule.cpu.panel import Panel, lanes_of
from fusewright.schedule.cpu.prefetch import Prefetcher
from fusewright.schedule.cpu.quads import (
    multiply_add,
)
from fusewright.schedule.cpu.readers import BlockOperand, ChunkReaders
from fusewright.schedule.cpu.staging import CODED_WIDTH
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
_GUARD_COPIES = 2.0
_BAND = 64  # columns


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
        resident = _operands(matmul, of_columns=not config.streams_columns)
        self.streamed = [
            _packed(each, self.blocking.tile.kind, self.blocking.steps[1], config.kept)
            for each in _operands(matmul, of_columns=config.streams_columns)
        ]
        gives_vectors, by_runs = self.blocking.streams_vectors, config.run is not None
        self.sides = (
            BlockOperand(
                resident, not gives_vectors, False, by_runs, config.stretch, config.strips
            ),
            BlockOperand(self.streamed, gives_vectors, is_used_once=self.passes == 1),
        )
        placed = matmul.value, matmul.place, matmul.row, matmul.column
        self.epilogue = CpuEpilogue(emitter, *placed, tables=code_tables(emitter, matmul.value))
        self.is_turned = self.blocking.streams_vectors != config.streams_columns
        self.ends_tiles = self.blocking.chunk >= greatest(matmul.depth.size) and not self.is_turned
        is_shallow = self.ends_tiles and self.blocking.chunk <= _SHALLOW and len(matmul.dots) == 1
        self.is_direct = is_shallow and self.epilogue.is_light
        # Bytes are multiplied so fast that their epilogue needs long rows, of several tiles.
        is_quick = config.has_integer_dots and gives_vectors
        self.ends_bands = is_quick and self.ends_tiles and not self.is_direct
        self.ends_tiles &= not self.ends_bands

    def emit(self) -> None:
        emitter, blocking, tile = self.emitter, self.blocking, self.blocking.tile
        scalars, vectors = self.blocking.oriented(self.residents, self.streams)
        size = (tile.scalars, tile.width) if self.ends_tiles else (scalars.most, vectors.most)
        band = rounded_up(_BAND, tile.width)
        if self.ends_bands:
            size = (tile.scalars, vectors.most) if blocking.sweeps else (scalars.most, band)
        sums = [
            Panel.new(emitter, "sums", self.dtype, *size).at(scalars.first, vectors.first)
            for _ in self.matmul.dots
        ]
        with Span.of(self.matmul.depth.size).pieces(emitter, blocking.chunk) as depths:
            readers = ChunkReaders(
                emitter, blocking, self.dtype, self.sides, (depths, self.residents)
            )
            if blocking.sweeps:
                self._sweep(readers, sums)
            elif self.ends_bands:
                with self.streams.pieces(emitter, band) as columns:
                    own = [each.at(scalars.first, columns.first) for each in sums]
                    with columns.pieces(emitter, tile.width) as lines:
                        self._pass_over(readers, lines, own)
                    self.epilogue.store(scalars, columns, dict(enumerate(own)))
            else:
                with self.streams.pieces(emitter, blocking.steps[1]) as lines:
                    self._pass_over(readers, lines, sums)
        if not (self.ends_tiles or self.ends_bands):
            finish = self.epilogue.store_turned if self.is_turned else self.epilogue.store
            finish(scalars, vectors, dict(enumerate(sums)))

    def _pass_over(self, readers: ChunkReaders, lines: Span, sums: list[Panel]) -> None:
        """One streamed tile, times every resident one."""
        emitter, (resident_step, step) = self.emitter, self.blocking.steps
        factors, depths = readers.factors(lines), readers.depths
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

    def _sweep(self, readers: ChunkReaders, sums: list[Panel]) -> None:
        """Each resident tile, times every streamed one, so that results are stored in order."""
        emitter, (resident_step, step) = self.emitter, self.blocking.steps
        factors, depths = readers.factors(self.streams), readers.depths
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
        scalars, vectors = self.blocking.oriented(*spans[:2])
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


def _operands(matmul: Matmul, *, of_columns: bool) -> list[Matrix]:
    if of_columns:
        return [Matrix(dot.right, matmul.column, matmul.depth) for dot in matmul.dots]
    return [Matrix(dot.left, matmul.row, matmul.depth) for dot in matmul.dots]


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
