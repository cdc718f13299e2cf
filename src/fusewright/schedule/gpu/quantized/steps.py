"""The steps of a matmul whose operands have scales that vary along its sum."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.index import Index
from fusewright.schedule.gpu.narrow import Lines
from fusewright.schedule.gpu.promoted_steps import PartialSum, PromotedSteps, partial_columns
from fusewright.schedule.gpu.quantized.factors import GROUPS
from fusewright.schedule.gpu.steps import PlainSteps, Staged
from fusewright.schedule.gpu.tiling import MatmulTiling

_WARP_COLUMNS, _PART_COLUMNS = 32, 64  # of a partial sum by single warps, and beside many totals
_MOST_PAIRED, _MOST_WHOLE, _TWO_GROUPS = 80, 96, 256  # a tile's columns, twice, and its threads


class BlockScaledSteps(PlainSteps):
    """The instruction applies the scales."""

    def add(self, totals: list[lang.Tensor], staged: Staged, step: Index) -> None:
        product = self.config.product
        assert product.scaling
        for dot, tables in enumerate(product.scaling.tables):
            down, across = (staged[n, each[0]] if each else None for n, each in enumerate(tables))
            self.mma.gemm(totals[dot], *self.config.tiles_of(staged, dot), scales=(down, across))
        if not self.config.refills_in_wait:
            self.pipeline.release(step)


class GroupScaledSteps(PromotedSteps):
    """Each group has a partial sum, which any scales of its row and its column multiply."""

    @classmethod
    def partial_shape(cls, config: MatmulTiling) -> tuple[int, int, int]:
        """Single warps load each fragment of B once, for all their bands."""
        product, shape = config.product, config.shape
        group = product.scaling.group if product.scaling else GROUPS[-1]
        if not product.is_asynchronous:
            return shape.rows, min(shape.columns, _WARP_COLUMNS), group
        rows = shape.warps[0] * product.atom.warp.m
        is_crowded = shape.rows * len(product.operands) > rows and shape.columns > _MOST_WHOLE
        is_cut = is_crowded or partial_columns(shape) < shape.columns  # wgmma may lack a half
        return rows, _PART_COLUMNS if is_cut else shape.columns, group

    @classmethod
    def in_flight(cls, config: MatmulTiling) -> int:
        """On an H100 a second one helps only among several that are narrow and deep."""
        product, shape, (rows, _, group) = config.product, config.shape, cls.partial_shape(config)
        are_several = shape.rows * len(product.operands) > rows and config.threads <= _TWO_GROUPS
        pays = are_several and shape.columns <= _MOST_PAIRED and group == GROUPS[-1]
        return 2 if pays or not product.is_asynchronous else 1

    def multiply(self, partial: lang.Tensor, a: Any, b: Any, start: int, end: int) -> None:
        """An instruction that is deeper than a group gets zeros for the other weights."""

        def read(row: Index, column: Index, width: int) -> lang.Value:
            tests = self.emitter.below(column, end), self.emitter.below(Index.of(start), column + 1)
            return lang.select(lang.all_of(*tests), a.read(row, column, width), 0)

        is_cut = self.partial_shape(self.config)[2] < self.config.product.atom.warp.k
        own = lang.LazyTile(a.dtype, a.extents, read) if is_cut else a
        super().multiply(partial, own, b, start, end)

    def factors(self, staged: Staged, piece: PartialSum, partial: lang.Tensor) -> list[lang.Value]:
        if not (scaling := self.config.product.scaling):
            return []
        places = [self.mma.place(partial, n) for n in range(partial.size)]

        def scale(side: int, tables: Sequence[Lines], line: Index) -> lang.Value:
            at = line + (piece.top, piece.left)[side], Index.of(piece.start)
            found = (each.entry(staged[side, each].read, *at, DType.F32) for each in tables)
            return functools.reduce(operator.mul, found)

        found = []
        for side, tables in enumerate(scaling.tables[piece.dot]):
            if tables:
                lines = [*dict.fromkeys(place[side] for place in places)]
                values = [scale(side, tables, line) for line in lines]
                found.append(lang.permute(values, (lines.index(place[side]) for place in places)))
        return found
