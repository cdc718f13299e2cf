"""The products that the CPU tiles: every matrix product, and thin ones too.

With few rows, a norm is fused into the product. Each block works out its few sums first.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.index import Axis
from fusewright.fusion import expr as e
from fusewright.fusion.contraction import find_contraction, is_constant
from fusewright.fusion.cost import FEW_ROWS
from fusewright.fusion.held import held_in
from fusewright.fusion.matmul import Matmul, find_sides, long_sums, matmul_over, sibling_sums
from fusewright.fusion.nest import Nest
from fusewright.fusion.rewrite import rewrite
from fusewright.fusion.splitting import point_at, position_of, size_of
from fusewright.schedule.cpu.matrix import Matrix
from fusewright.schedule.cpu.spans import Span
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.loops import evaluate, run_loops

_ALIGNED = 16  # elements, which the widest vector holds


@dataclass(frozen=True)
class Statistic:
    """A long sum with few results, as a tensor over `axes` in the block's own memory."""

    loop: e.Fold
    axes: tuple[Axis, ...]
    is_constant = False

    @property
    def dtype(self) -> DType:
        return self.loop.dtype

    @property
    def size(self) -> int:
        return size_of(self.axes)


@dataclass(frozen=True)
class CpuProduct:
    matmul: Matmul
    dtype: DType  # of its sums
    statistics: tuple[Statistic, ...]

    @staticmethod
    def find(nest: Nest) -> CpuProduct | None:
        partial = [each for each in long_sums(nest) if each.free != set(nest.axes)]
        axes = tuple(axis for axis in nest.axes if any(axis in each.free for each in partial))
        if size_of(axes) > FEW_ROWS:
            return None
        statistics = tuple(Statistic(each, axes) for each in partial)
        stand_ins: dict[e.Expr, e.Expr] = {
            each.loop: e.load(each, position_of(axes)) for each in statistics
        }
        matmul = _matmul(Nest(nest.axes, rewrite(nest.value, replaced=stand_ins)))
        types = {load.dtype.wide for load in held_in(matmul.value)} if matmul else set()
        return CpuProduct(matmul, types.pop(), statistics) if matmul and len(types) == 1 else None

    def operands(self, *, of_columns: bool) -> list[Matrix]:
        matmul = self.matmul
        if of_columns:
            return [Matrix(dot.right, matmul.column, matmul.depth) for dot in matmul.dots]
        return [Matrix(dot.left, matmul.row, matmul.depth) for dot in matmul.dots]

    def emit_statistics(self, emitter: Emitter) -> None:
        if not self.statistics:
            return
        for each in self.statistics:
            emitter.frame.provide(each, lang.shared("statistic", each.dtype.wide, each.size))
        axes = self.statistics[0].axes
        with Span.of(size_of(axes)).positions(emitter) as row:
            loops = [e.substitute(each.loop, point_at(row, axes)) for each in self.statistics]
            run_loops(emitter, loops)
            for each, loop in zip(self.statistics, loops, strict=True):
                emitter.frame.array(each).store(emitter.index(row), evaluate(emitter, loop))


def _matmul(nest: Nest) -> Matmul | None:
    if not (sums := sibling_sums(nest)):
        return None
    if sides := find_sides(sums, nest.axes, few=1):
        rows, columns = sides
        if max(size_of(rows), size_of(columns)) <= FEW_ROWS:
            return None
        whole = matmul_over(nest, sums, rows, columns)
        # Vectors must not straddle a jump in the output, so the images of a batch stay apart.
        inner = [*itertools.takewhile(columns.__contains__, reversed(nest.axes))][::-1]
        if not whole or inner == columns or size_of(inner) <= FEW_ROWS:
            return whole
        if size_of(inner) % _ALIGNED == 0 and is_constant(whole.dots[0].right):
            return whole
        return matmul_over(nest, sums, rows, inner)
    matvec = find_contraction(nest)
    if matvec and size_of(matvec.rows) > FEW_ROWS and matvec.rows[-1] is nest.axes[-1]:
        return matmul_over(nest, sums, [], matvec.rows)
    return None
