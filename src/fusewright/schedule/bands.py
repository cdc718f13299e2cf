"""Which tiles of keys a block of queries must visit."""

from __future__ import annotations

from collections.abc import Mapping

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.index import Axis, Index
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.band import Band, Edge
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.loops import evaluate


def visible_tiles(
    emitter: Emitter,
    band: Band,
    keys: int,
    point: Mapping[Axis, Index],
    rows: tuple[Index, Index],
    step: int,
) -> tuple[lang.Value, lang.Value]:
    """The first and the last tile of `step` keys for the first to the last row; at least one."""

    def tile(edge: Edge, row: Index, otherwise: lang.Value) -> lang.Value:
        key = edge.base.substitute(point) + row * edge.slope
        found = evaluate(emitter, e.index_value(key // step)).to(DType.I32)
        if not edge.exempt:
            return found
        low, high = (each.substitute(point) for each in edge.exempt)
        holds = e.apply(Op.OR, e.negative(rows[1] - low), e.negative(high - rows[0]))
        return lang.select(evaluate(emitter, holds), found, otherwise)

    first, last = (emitter.index(Index.of(n)).to(DType.I32) for n in (0, (keys - 1) // step))
    for edge in band.firsts:
        first = lang.minimum(lang.maximum(first, tile(edge, rows[0], first)), last)
    for edge in band.lasts:
        last = lang.maximum(lang.minimum(last, tile(edge, rows[1], last)), first)
    return first, last
