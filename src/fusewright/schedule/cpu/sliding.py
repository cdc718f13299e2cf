"""Pools and depthwise convolutions: a small window that slides along the output's rows.

The window is written out. Vectors at a row's ends are pieced together from what is inside the
image and what is padding, so that every load is contiguous.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from fusewright import language as lang
from fusewright.core.extents import greatest, is_dynamic, likely
from fusewright.core.index import Axis, Index
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.cost import iterations
from fusewright.fusion.nest import Nest
from fusewright.fusion.rewrite import rewrite
from fusewright.fusion.splitting import point_at, size_of
from fusewright.schedule.cpu.edges import intervals
from fusewright.schedule.cpu.matrix import jumps, tests_on
from fusewright.schedule.cpu.panel import lanes_of
from fusewright.schedule.cpu.staging import vector_in_row
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.loops import hoist
from fusewright.schedule.spans import Span, block_coordinates, ceiling
from fusewright.schedule.vectors import vector_axis, vector_index
from fusewright.target.chip import Chip

_MOST_TAPS = 64
_MOST_EDGES = 6  # vectors of a row that each have code of their own
_SHORTEST_ROW = 4
_BLOCK_LOADS = 1 << 13


@dataclass(frozen=True)
class Sliding:
    width: int
    rows: int  # in a block
    threads = 1

    @staticmethod
    def choose(nest: Nest, chip: Chip) -> Sliding | None:
        loops = [node for node in e.walk(nest.value) if isinstance(node, e.Loop)]
        taps = sum(map(iterations, loops))
        if not nest.axes or is_dynamic(taps) or taps > _MOST_TAPS or e.lookups(nest.value):
            return None
        along, width = nest.axes[-1], lanes_of(nest.value.dtype, chip)
        if greatest(along.size) < _SHORTEST_ROW or any(along not in loop.free for loop in loops):
            return None
        has_rows = len(nest.axes) > 1  # which blocks share out
        slides = bool(loops) and has_rows and jumps(nest.value, along) < 0.5
        if not (slides or tests_on(nest.value, along)):
            return None
        cuts = [] if is_dynamic(along.size) else intervals(_written_out(nest.value), along)
        if len({start // width for start, _ in cuts}) > _MOST_EDGES:
            return None
        return Sliding(
            width, ceiling(_BLOCK_LOADS, (taps + 1) * ceiling(likely(along.size), width))
        )

    def blocks(self, nest: Nest) -> int:
        return ceiling(size_of(nest.axes[:-1]), self.rows)

    def emit(self, nest: Nest, emitter: Emitter) -> None:
        emitter.frame.wait()
        (*outer, along), value = nest.axes, _written_out(nest.value)
        (block,) = block_coordinates(emitter, self.blocks(nest))
        rows = Span.of(size_of(outer)).piece(emitter, self.rows, block)
        with rows.positions(emitter) as number:
            row = emitter.bind("row", emitter.index(number), size_of(outer))
            if is_dynamic(along.size):
                self._emit_ragged(emitter, e.substitute(value, point_at(row, outer)), row, along)
                return
            for span in self._spans(value, along):
                for first, width in span.vectors(emitter, self.width, unroll=1):
                    at = first + vector_index(width)
                    placed = e.substitute(value, point_at(row, outer) | {along: at})
                    _piece_together(emitter, placed)
                    emitter.store(row * along.size + at, placed)

    def _emit_ragged(self, emitter: Emitter, value: e.Expr, row: Index, along: Axis) -> None:
        hoist(emitter, [value])
        with lang.loop(0, emitter.index(Index.of(ceiling(along.size, self.width)))) as number:
            for _, at in vector_in_row(emitter, value, along, number, self.width):
                emitter.store(row * along.size + at, e.substitute(value, {along: at}))

    def _spans(self, value: e.Expr, along: Axis) -> list[Span]:
        """Each is one vector, or has no edge of the padding within it."""
        cuts = {along.size}
        for start, _ in intervals(value, along):
            cuts |= {start - start % self.width, min(start + -start % self.width, along.size)}
        return [Span.of(end - start, start) for start, end in itertools.pairwise(sorted(cuts))]


def _written_out(value: e.Expr) -> e.Expr:
    def combined(op: Op, terms: list[e.Expr]) -> e.Expr:
        half = len(terms) // 2
        if not half:
            return terms[0]
        return e.apply(op, combined(op, terms[:half]), combined(op, terms[half:]))

    def rule(node: e.Expr) -> e.Expr:
        if not isinstance(node, e.Fold):
            return node
        return combined(node.op, [node.at(tap) for tap in range(node.axis.size)])

    return rewrite(value, rule)


def _piece_together(emitter: Emitter, value: e.Expr) -> None:
    """Emits the outermost selects whose tests differ between a vector's elements."""
    axis = vector_axis(value.free)

    def is_edge(node: e.Expr) -> bool:
        match node:
            case e.Apply(_, Op.SELECT, (e.Negative() as test, _, _)):
                return test.free == {axis}
        return False

    for node in filter(is_edge, e.walk(value, enter=lambda node: not is_edge(node))):
        assert axis is not None
        pieces = []
        for start, end in intervals(node, axis):
            piece = emitter.value(e.substitute(node, {axis: start + vector_index(end - start)}))
            pieces.append(lang.spread(piece, piece.dtype, end - start))
        emitter.known[node] = lang.join(pieces)
