"""How a block's tiles read their operands: where they lie, or from what the block stages."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from fusewright.core.dtypes import DType
from fusewright.core.extents import divides
from fusewright.schedule.cpu.blocking import Blocking
from fusewright.schedule.cpu.guard import Guard
from fusewright.schedule.cpu.matrix import QUAD, Matrix
from fusewright.schedule.cpu.panel import Read
from fusewright.schedule.cpu.quads import (
    QuadFactors,
    along_depth,
    flat_rows,
    packed_quads,
    scalar_quads,
    turned_quads,
    zipped_quads,
)
from fusewright.schedule.cpu.staging import in_place, staged
from fusewright.schedule.cpu.strips import Strips
from fusewright.schedule.cpu.tile import Factors, MultiplyAdd
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.spans import Span


@dataclass(frozen=True)
class BlockOperand:
    """One side of a product. Only the resident one has runs, a stretch or strips."""

    matrices: Sequence[Matrix]  # for each dot
    gives_vectors: bool
    is_used_once: bool = False  # each of its tiles
    by_runs: bool = False
    stretch: int | None = None
    strips: Sequence[Strips] = ()


class ChunkReaders:
    """For one chunk of the depth. Making one stages the resident operand."""

    def __init__(
        self,
        emitter: Emitter,
        blocking: Blocking,
        dtype: DType,
        sides: tuple[BlockOperand, BlockOperand],
        spans: tuple[Span, Span],
    ) -> None:
        """The resident side comes first, and the spans are the depths and its lines."""
        self.emitter, self.blocking, self.dtype, self.depths = emitter, blocking, dtype, spans[0]
        self.kind, (self.resident, self.streamed) = blocking.tile.kind, sides
        self.guards: dict[Matrix, Guard] = {}
        self.held = self._readers(self.resident, spans)

    def factors(self, lines: Span) -> list[Factors]:
        """For each dot, with these streamed lines."""
        passing, stretch = self._readers(self.streamed, (self.depths, lines)), self.resident.stretch

        def pair(dot: int, held: Read, streamed: Read) -> Factors:
            matrices = self.resident.matrices[dot], self.streamed.matrices[dot]
            if guard := self.guards.get(matrices[0]):
                return guard.factors(held, streamed, lines)
            reads = self.blocking.oriented(held, streamed)
            if self.kind is MultiplyAdd.PLAIN:
                return Factors(*reads, stretch)
            types = self.blocking.oriented(*(each.value.dtype for each in matrices))
            return QuadFactors(*reads, None if (stretch or 0) % QUAD else stretch, types)

        return [*map(pair, itertools.count(), self.held, passing)]

    def _readers(self, side: BlockOperand, spans: tuple[Span, Span]) -> list[Read]:
        reader = self._elements if self.kind is MultiplyAdd.PLAIN else self._quads
        readers = {matrix: reader(matrix, side, spans) for matrix in dict.fromkeys(side.matrices)}
        return [readers[matrix] for matrix in side.matrices]

    def _elements(self, matrix: Matrix, side: BlockOperand, spans: tuple[Span, Span]) -> Read:
        emitter, dtype, for_vectors = self.emitter, self.dtype, side.gives_vectors
        plain = matrix.is_plain(dtype)
        # A tile that is used once is widened in registers.
        if matrix.is_packed and (plain or side.is_used_once) if for_vectors else plain:
            return in_place(emitter, matrix, dtype)
        if side.strips and not for_vectors:
            return side.strips[side.matrices.index(matrix)].staged(emitter, dtype, *spans)
        return staged(emitter, matrix, dtype, spans, for_vectors=for_vectors, by_runs=side.by_runs)

    def _quads(self, matrix: Matrix, side: BlockOperand, spans: tuple[Span, Span]) -> Read:
        emitter, dtype = self.emitter, matrix.value.dtype
        if matrix.is_packed:
            return packed_quads(emitter, matrix)
        if side.strips:
            read = side.strips[side.matrices.index(matrix)].staged(emitter, dtype, *spans)
        elif matrix.lies_along_depth or side.stretch:
            read = along_depth(emitter, matrix)
        elif matrix.run is None:
            return zipped_quads(emitter, in_place(emitter, matrix, dtype), spans)
        else:
            read = staged(emitter, matrix, dtype, spans, for_vectors=True, by_runs=side.by_runs)
            return zipped_quads(emitter, read, spans)
        is_guarded = side is self.resident and self.kind is MultiplyAdd.GUARDED
        is_plain = side.strips or matrix.is_plain(dtype)
        is_whole = divides(QUAD, side.stretch or matrix.depth.size)
        if is_plain and is_whole and not (side.gives_vectors or is_guarded):
            return scalar_quads(read)
        rows = flat_rows(emitter, matrix, read, spans, side.stretch)
        if side.gives_vectors:
            return turned_quads(emitter, rows, spans)
        if is_guarded:
            self.guards[matrix] = Guard(emitter, rows, spans, self.blocking.tile)
        return scalar_quads(lambda depth, line, width: rows.read(line, depth, width))
