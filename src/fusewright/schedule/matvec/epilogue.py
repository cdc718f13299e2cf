"""The end of a matvec's block: its warps' sums become results."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fusewright import lang
from fusewright.dtypes import DType
from fusewright.fusion import expr as e
from fusewright.fusion.held import held
from fusewright.fusion.rewrite import rewrite
from fusewright.fusion.splitting import point_at, position_of, size_of
from fusewright.index import Index, unflatten
from fusewright.scalar import Op
from fusewright.schedule.loops import evaluate
from fusewright.schedule.matvec.tiling import TILE_ROWS
from fusewright.schedule.team import Team

if TYPE_CHECKING:
    from fusewright.schedule.matvec.kernel import MatvecKernel


class Epilogue:
    """The first warp adds up all warps' sums, a few lanes to a result, and finishes each."""

    def __init__(self, kernel: MatvecKernel) -> None:
        self.kernel, shares = kernel, kernel.shares
        self.results = shares.tiles * shares.vectors * TILE_ROWS
        self.team = Team.of(kernel.lane, kernel.tiling.lanes // self.results)
        tile, self.vector, row = unflatten(
            self.team.number, (shares.tiles, shares.vectors, TILE_ROWS)
        )
        tiling = kernel.tiling
        self.row = tile * TILE_ROWS + tiling.sums(row * (tiling.lanes // TILE_ROWS))[0].row
        self.sums: dict[e.Expr, e.Expr] = {
            term.reduce: held(n, term.reduce.dtype, ())
            for n, term in enumerate(kernel.contraction.terms)
        }
        # Several results may be made from the same sums, as a rotary embedding's pair is.
        nest, value = kernel.nest, rewrite(kernel.nest.value, replaced=self.sums)
        columns = (point_at(Index.of(n), nest.columns) for n in range(size_of(nest.columns)))
        points = [kernel.point(self.row, self.vector) | column for column in columns]
        self.values = {position_of(nest.axes).substitute(p): e.substitute(value, p) for p in points}

    def emit(self, totals: dict[tuple[int, ...], list[lang.Value]]) -> None:
        kernel, team, emitter = self.kernel, self.team, self.kernel.emitter
        lanes, warps = kernel.tiling.lanes, kernel.shares.warps
        size = len(totals) * lanes  # for each warp: [term, tile, vector, lane]
        board = lang.shared("sums", DType.F32, warps * size)
        places = [
            emitter.index(kernel.warp * size + kernel.lane + n) for n in range(0, size, lanes)
        ]
        board.store(
            lang.join(places), lang.join([lang.fold(Op.ADD, lang.join(x)) for x in totals.values()])
        )
        with emitter.when(emitter.below(kernel.warp, 1)):
            width = self.results // TILE_ROWS
            for term, placeholder in enumerate(self.sums.values()):
                start = (kernel.lane + term * lanes) * width
                pieces = [emitter.load(board, start + n * size, width) for n in range(warps)]
                total = lang.fold(Op.ADD, lang.join(pieces))
                emitter.known[placeholder] = lang.lane_reduce(Op.ADD, total, team.size)
            for value in self.values.values():
                evaluate(emitter, value)
            with emitter.when(
                emitter.below(team.rank, 1),
                emitter.below(
                    kernel.first_tile * TILE_ROWS + self.row, size_of(kernel.contraction.rows)
                ),
                emitter.below(
                    kernel.first_vector + self.vector, size_of(kernel.contraction.vectors)
                ),
            ):
                for place, value in self.values.items():
                    emitter.store(place, value)
