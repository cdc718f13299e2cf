"""Asks for the next tile of a streamed operand, evenly over the steps that use this one."""

from __future__ import annotations

from dataclasses import dataclass

from fusewright import language as lang
from fusewright.core.extents import greatest
from fusewright.core.index import Index
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.schedule.cpu.matrix import Matrix
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.spans import Span, ceiling
from fusewright.schedule.vectors import contiguous_bytes

CACHE_LINE = 64


@dataclass(frozen=True)
class Prefetcher:
    """A tile of `size` lines by `chunk` depths is used in `passes` passes."""

    emitter: Emitter
    matrix: Matrix
    size: int
    chunk: int
    passes: int

    def following(self, depths: Span, tile: Span, block: Span) -> tuple[Index, Index]:
        """The depth and the line where streaming goes on, in this block or the next."""
        emitter, extent = self.emitter, self.matrix.depth.size
        depth, line = depths.first, tile.first + self.size
        if self.chunk >= greatest(extent):
            return depth, line
        in_block = emitter.index(line - block.first - block.count) < 0
        in_depth = emitter.index(depth + self.chunk - extent) < 0
        deeper = lang.select(in_depth, emitter.index(depth + self.chunk), 0)
        next_depth = lang.select(in_block, emitter.index(depth).to(deeper.dtype), deeper)
        back = lang.select(in_depth & ~in_block, emitter.index(line - block.first), 0)
        back = back.to(emitter.index(line).dtype)
        next_tile = lang.compute(Op.DIV, emitter.index(line, back.dtype) - back, self.size)
        return (
            emitter.bind("depth", next_depth, extent),
            emitter.bind("tile", next_tile, line.bounds[1] // self.size + 1) * self.size,
        )

    def prefetch(self, corner: tuple[Index, Index], step: Index, count: int) -> None:
        """The share of the tile at `corner` that falls to so many depths, of all passes' ones."""
        matrix, steps = self.matrix, self.passes * self.chunk
        for load in matrix.loads:
            last = self.chunk - 1, min(self.size, greatest(matrix.line.size)) - 1
            extent = (self._offset(load, *last) - self._offset(load, 0, 0)).bounds[1] + 1
            if e.lookups(load) or not 0 < extent <= self.size * self.chunk:
                continue  # the tile is not in one piece
            stride, array = ceiling(count * extent, steps), self.emitter.frame.array(load.tensor)
            start = self._offset(load, *corner) + step // count * stride
            for skip in range(0, stride, CACHE_LINE // load.dtype.bytes):
                array.prefetch(self.emitter.index(start + skip))

    def prefetch_lines(self, corner: tuple[Index, Index]) -> None:
        """All of the tile at `corner` at once, if its lines lie apart."""
        matrix, emitter = self.matrix, self.emitter
        if not any({matrix.line, matrix.depth} & each.free for each in e.lookups(matrix.value)):
            with Span.of(self.size, corner[1]).positions(emitter) as line:
                prefetch_line(emitter, matrix, line, corner[0], self.chunk)

    def _offset(self, load: e.Element, depth: Index | int, line: Index | int) -> Index:
        return load.offset.substitute({self.matrix.depth: depth, self.matrix.line: line})


def prefetch_line(emitter: Emitter, matrix: Matrix, line: Index, depth: Index, count: int) -> None:
    """So many depths of one line. What it looks up must be in range."""
    for load, step in contiguous_bytes(matrix.value, matrix.depth).items():
        if step is not None and load in matrix.loads:
            start = load.offset.substitute({matrix.line: line, matrix.depth: depth})
            for skip in range(0, max(int(count * step), 1), CACHE_LINE):
                at = emitter.index(start + skip // load.dtype.bytes)
                emitter.frame.array(load.tensor).prefetch(at)
