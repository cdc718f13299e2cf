"""The CPU's matrix product. One operand stays in a core's cache, and the other streams past it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from fusewright import lang
from fusewright.dtypes import DType
from fusewright.fusion import expr as e
from fusewright.fusion.held import held_in
from fusewright.fusion.matmul import Matmul, find_matmul
from fusewright.fusion.nest import Nest
from fusewright.index import Axis, Index
from fusewright.schedule.cpu.blocking import Blocking, Problem, Side
from fusewright.schedule.cpu.epilogue import Epilogue
from fusewright.schedule.cpu.matrix import Matrix
from fusewright.schedule.cpu.panel import Panel, Read, lanes_of
from fusewright.schedule.cpu.spans import Span, block_coordinates, ceiling
from fusewright.schedule.cpu.staging import in_place, staged
from fusewright.schedule.cpu.tile import Product, multiply
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.frame import Packed
from fusewright.target.chip import Chip

_CACHE_LINE = 64

_T = TypeVar("_T")


@dataclass(frozen=True)
class CpuMatmul:
    streams_columns: bool
    blocking: Blocking
    run: int | None  # blocks respect the resident operand's runs of this length
    kept: frozenset[e.Tensor] = frozenset()  # constants that are read in their own layout
    threads = 1

    @staticmethod
    def choose(nest: Nest, chip: Chip, kept: frozenset[e.Tensor]) -> CpuMatmul | None:
        matmul = find_matmul(nest)
        if matmul is None or (dtype := _sum_type(matmul)) is None:
            return None
        lanes = lanes_of(dtype, chip)
        rows, columns = (_operands(matmul, of_columns=each) for each in (False, True))
        streams_columns = _urge_to_stream(columns[0]) >= _urge_to_stream(rows[0])
        resident, streamed = (rows, columns) if streams_columns else (columns, rows)
        run = resident[0].run if len({(each.run, each.taps) for each in resident}) == 1 else None
        is_packed = _is_packed(streamed[0].packed(lanes, kept))
        plain = all(each.is_plain(dtype) for each in resident)
        plain_streams = all(each.packed(lanes, kept).is_plain(dtype) for each in streamed)
        sides = (
            Side(
                resident[0].line.size,
                not streams_columns,
                resident[0].lies_along_depth,
                plain,
                False,
                run,
            ),
            Side(
                streamed[0].line.size,
                streams_columns,
                streamed[0].lies_along_depth and not is_packed,
                plain_streams,
                plain_streams and is_packed,
                None,
            ),
        )
        sizes = matmul.batch.size, matmul.depth.size, resident[0].taps, len(matmul.dots)
        blocking = Problem(*sides, *sizes, lanes, max(dtype.bytes, 4)).best(chip)
        return CpuMatmul(streams_columns, blocking, run, kept)

    def blocks(self, nest: Nest) -> int:
        return math.prod(self._grid(_found(nest)))

    def _axes(self, matmul: Matmul) -> tuple[Axis, Axis]:
        """The resident lines and the streamed ones."""
        axes = matmul.row, matmul.column
        return axes if self.streams_columns else axes[::-1]

    def _grid(self, matmul: Matmul) -> tuple[int, int, int, int]:
        resident, streamed = self._axes(matmul)
        across = ceiling(streamed.size, self.blocking.streamed)
        return matmul.batch.size, *self.blocking.resident_blocks(resident.size, self.run), across

    def emit(self, nest: Nest, emitter: Emitter) -> None:
        emitter.frame.wait()
        matmul, blocking = _found(nest), self.blocking
        (resident, streamed), grid = self._axes(matmul), self._grid(matmul)
        batch, stretch, down, across = block_coordinates(emitter, *grid)
        emitter.known[matmul.batch] = emitter.index(batch)
        length = resident.size // grid[1]
        residents = Span.of(length, stretch * length).piece(emitter, blocking.resident, down)
        streams = Span.of(streamed.size).piece(emitter, blocking.streamed, across)
        _Block(self, matmul, emitter, residents, streams).emit()


class _Block:
    def __init__(
        self, config: CpuMatmul, matmul: Matmul, emitter: Emitter, residents: Span, streams: Span
    ) -> None:
        self.config, self.matmul, self.emitter = config, matmul, emitter
        self.blocking, self.residents, self.streams = config.blocking, residents, streams
        dtype = _sum_type(matmul)
        assert dtype is not None
        self.dtype = dtype
        self.resident = _operands(matmul, of_columns=not config.streams_columns)
        self.streamed = [
            each.packed(self.blocking.steps[1], config.kept)
            for each in _operands(matmul, of_columns=config.streams_columns)
        ]

    def emit(self) -> None:
        emitter, blocking, matmul = self.emitter, self.blocking, self.matmul
        tile, depth = blocking.tile, matmul.depth.size
        epilogue = Epilogue(emitter, matmul.value, matmul.place, matmul.row, matmul.column)
        is_turned = blocking.streams_vectors != self.config.streams_columns
        by_tiles = blocking.chunk >= depth and not is_turned
        scalars, vectors = self._oriented(self.residents, self.streams)
        size = (tile.scalars, tile.width) if by_tiles else (scalars.most, vectors.most)
        sums = [
            Panel.new(emitter, "sums", self.dtype, *size).at(scalars.first, vectors.first)
            for _ in matmul.dots
        ]
        with Span.of(depth).pieces(emitter, blocking.chunk) as depths:
            resumes = blocking.chunk < depth and emitter.index(depths.first) > 0
            held = self._readers(self.resident, depths, self.residents, is_resident=True)
            with self.streams.pieces(emitter, blocking.steps[1]) as outer:
                passing = self._readers(self.streamed, depths, outer, is_resident=False)
                ahead = self._next_tile(depths, outer)
                with self.residents.pieces(emitter, blocking.steps[0]) as inner:
                    rows, columns = self._oriented(inner, outer)
                    if by_tiles:
                        sums = [each.at(rows.first, columns.first) for each in sums]
                    for n, total in enumerate(sums):
                        multiply(
                            emitter,
                            Product(*self._oriented(held[n], passing[n]), total),
                            (rows, columns, depths),
                            tile.lanes,
                            resumes=resumes,
                            each_step=self._prefetcher(self.streamed[n], ahead, depths, inner),
                        )
                    if by_tiles:
                        epilogue.store(rows, columns, dict(enumerate(sums)))
        if not by_tiles:
            finish = epilogue.store_turned if is_turned else epilogue.store
            finish(scalars, vectors, dict(enumerate(sums)))

    def _oriented(self, resident: _T, streamed: _T) -> tuple[_T, _T]:
        """What belongs to a tile's scalars, and what to its vectors."""
        return (resident, streamed) if self.blocking.streams_vectors else (streamed, resident)

    def _readers(
        self, matrices: Sequence[Matrix], depths: Span, lines: Span, *, is_resident: bool
    ) -> list[Read]:
        as_vectors = self.blocking.streams_vectors != is_resident
        by_runs = is_resident and self.config.run is not None

        def reader(matrix: Matrix) -> Read:
            if matrix.is_plain(self.dtype) and (not as_vectors or _is_packed(matrix)):
                return in_place(self.emitter, matrix, self.dtype)
            spans = depths, lines
            return staged(
                self.emitter, matrix, self.dtype, spans, for_vectors=as_vectors, by_runs=by_runs
            )

        readers = {matrix: reader(matrix) for matrix in dict.fromkeys(matrices)}
        return [readers[matrix] for matrix in matrices]

    def _next_tile(self, depths: Span, lines: Span) -> tuple[Index, Index]:
        """The depth and the line where streaming goes on, in this block or the next."""
        emitter, step, chunk = self.emitter, self.blocking.steps[1], self.blocking.chunk
        depth, line = depths.first, lines.first + step
        if chunk >= self.matmul.depth.size:
            return depth, line
        in_block = emitter.index(line - self.streams.first - self.streams.count) < 0
        in_depth = emitter.index(depth + chunk) < self.matmul.depth.size
        deeper = lang.select(in_depth, emitter.index(depth + chunk), 0)
        next_depth = lang.select(in_block, emitter.index(depth), deeper)
        back = lang.select(in_depth & ~in_block, emitter.index(line - self.streams.first), 0)
        tiles = line.bounds[1] // step + 1
        return (
            emitter.bind("depth", next_depth, self.matmul.depth.size),
            emitter.bind("tile", (emitter.index(line) - back) // step, tiles) * step,
        )

    def _prefetcher(
        self, matrix: Matrix, ahead: tuple[Index, Index], depths: Span, inner: Span
    ) -> Callable[[Index], None]:
        """Asks for the next streamed tile evenly over this one's steps, if it is in one piece."""
        emitter, (inner_step, step) = self.emitter, self.blocking.steps
        tiles = ceiling(self.residents.most, inner_step)
        done = (inner.first - self.residents.first) // inner_step * depths.most - depths.first
        streams = []
        for load in matrix.loads:
            corners = (
                load.offset.substitute({matrix.depth: depth, matrix.line: line})
                for depth, line in ((0, 0), (depths.most - 1, min(step, matrix.line.size) - 1))
            )
            first, last = corners
            extent = (last - first).bounds[1] + 1
            if not e.lookups(load) and 0 < extent <= step * depths.most:
                start = load.offset.substitute({matrix.depth: ahead[0], matrix.line: ahead[1]})
                streams.append((load.tensor, start, ceiling(extent, tiles * depths.most)))

        def prefetch(depth: Index) -> None:
            for tensor, start, stride in streams:
                for skip in range(0, stride, _CACHE_LINE // tensor.dtype.bytes):
                    offset = emitter.index(start + (done + depth) * stride + skip)
                    emitter.frame.array(tensor).prefetch(offset)

        return prefetch


def _found(nest: Nest) -> Matmul:
    matmul = find_matmul(nest)
    assert matmul is not None
    return matmul


def _sum_type(matmul: Matmul) -> DType | None:
    """None if siblings sum in different types."""
    types = {load.dtype.wide for load in held_in(matmul.value)}
    return types.pop() if len(types) == 1 else None


def _operands(matmul: Matmul, *, of_columns: bool) -> list[Matrix]:
    if of_columns:
        return [Matrix(dot.right, matmul.column, matmul.depth) for dot in matmul.dots]
    return [Matrix(dot.left, matmul.row, matmul.depth) for dot in matmul.dots]


def _urge_to_stream(matrix: Matrix) -> tuple[bool, bool, int]:
    """Weights stream, and an image stays, since only whole runs of it are quick to stage."""
    has_weights = any(load.tensor.is_constant for load in matrix.loads)
    return matrix.run is None, has_weights, matrix.line.size


def _is_packed(matrix: Matrix) -> bool:
    return any(isinstance(load.tensor, Packed) for load in matrix.loads)
