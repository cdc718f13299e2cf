"""Stores a tile of attention's results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.index import Index
from fusewright.core.scalar import Op
from fusewright.core.strides import clamped
from fusewright.fusion import expr as e
from fusewright.fusion.attention import PV
from fusewright.fusion.held import held, held_in
from fusewright.fusion.rewrite import rewrite
from fusewright.schedule.gpu.epilogue import TileStore
from fusewright.schedule.loops import evaluate
from fusewright.schedule.vectors import vector_index


def store_results(
    results: TileStore, mma: lang.TiledMma, pv: lang.Tensor, rows: Mapping[int, lang.Value]
) -> None:
    """A result that needs only PV and its row's own values is made where PV lies.

    So a lane divides once for each of its rows, and turns half as many bytes around.
    """
    value, (row, column), emitter = results.value, results.axes, results.emitter
    others = (x for x in e.walk(value) if not (held_in(x) or isinstance(x, e.Apply)))
    is_plain = value.dtype in (DType.F16, DType.BF16, DType.F32) and len(e.apart(value)) == 1
    if not is_plain or any(column in x.free for x in others) or _needs_places(value):
        results.store(mma, {PV: pv}, rows)
        return
    dtype = value.dtype
    match value:
        case e.Apply(_, Op.CAST, (wide,)) if wide.dtype.wide is DType.F32:
            value = wide  # rounded last, so that neighbours are packed at once
    sums, count, own = pv.load(), pv.shape[0] * pv.shape[1], dict[Index, list[int]]()
    for number in range(pv.size):
        own.setdefault(mma.place(pv, number % count)[0], []).append(number)
    made: dict[int, lang.Value] = {}
    for turn, (at, numbers) in enumerate(own.items()):
        with emitter.scope():
            stand_ins: dict[e.Expr, e.Expr] = {}
            for load, n in held_in(value).items():
                axes = vector_index(len(numbers)).free if n == PV else ()
                stand_ins[load] = held(n, load.dtype, axes)
                emitter.known[stand_ins[load]] = sums[numbers] if n == PV else rows[n][turn]
            point = {row: clamped(results.corner[0] + at, row.extent)}
            line = evaluate(emitter, e.substitute(rewrite(value, replaced=stand_ins), point))
            made |= zip(numbers, lang.spread(line, DType.F32, len(numbers)), strict=True)
    narrow = lang.register_tensor(dtype, pv.shape)
    narrow.store(lang.join([made[number] for number in range(pv.size)]).to(dtype))

    def take(down: Index, across: Index, values: Sequence[lang.Value]) -> None:
        vector, is_down = vector_index(results.epilogue.width), results.epilogue.down
        starts = results.corner[0] + down, across
        ends = (starts[0] + vector, across) if is_down else (starts[0], across + vector)
        point = {x: clamped(at, x.extent) for x, at in zip(results.axes, ends, strict=True)}
        inside = (emitter.below(at, x.size) for x, at in zip(results.axes, starts, strict=True))
        with emitter.when(*inside):
            emitter.known[ready := held(PV, dtype, vector.free)] = values[0]
            emitter.store(results.place.substitute(point), ready)

    mma.store([narrow], replace(results.epilogue, take=take, prefetch=lambda places: None))


def _needs_places(value: e.Expr) -> bool:
    """Whether a held value is inside a loop or an index."""
    return any(
        held_in(x) and x not in held_in(x) and not isinstance(x, e.Apply) for x in e.walk(value)
    )
