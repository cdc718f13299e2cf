"""Which tiles of keys a block of queries must visit."""

from __future__ import annotations

from collections.abc import Mapping

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.index import Axis, Index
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

    def tile(edge: Edge, row: Index) -> lang.Value:
        key = edge.base.substitute(point) + row * edge.slope
        return evaluate(emitter, e.index_value(key // step)).to(DType.I32)

    first, last = (emitter.index(Index.of(n)).to(DType.I32) for n in (0, (keys - 1) // step))
    for edge in band.firsts:
        first = lang.minimum(lang.maximum(first, tile(edge, rows[0])), last)
    for edge in band.lasts:
        last = lang.maximum(lang.minimum(last, tile(edge, rows[1])), first)
    return first, last
