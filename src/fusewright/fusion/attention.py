"""Finds attention in a loop nest: a softmax has an online form, so its scores need no storing."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from fusewright.core.dtypes import DType
from fusewright.core.index import Axis, Index
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.band import Band, find_band, uncast
from fusewright.fusion.held import held, held_in
from fusewright.fusion.matmul import Dot, split_dot, stand_in
from fusewright.fusion.nest import Nest
from fusewright.fusion.rewrite import rewrite
from fusewright.fusion.scales import is_bounded, pinned_factors
from fusewright.fusion.splitting import point_at, position_of, size_of
from fusewright.fusion.sums import SHORT_LOOP, factors, product

DOT, PEAK, MIXED, TOTAL = range(4)
"""The held tensors: a query times a key; a row's greatest score; and with `w = exp(score - peak)`,
the sums over keys of `w * values` and of `w`. Both are NaN for a row whose peak is not finite."""

WIDEST_HEAD = 256
_LONG_AXIS = 32


@dataclass(frozen=True)
class Attention:
    """`value`, made from PEAK, MIXED and TOTAL, is stored at `place`. No other loop is long."""

    batch: Axis
    row: Axis
    key: Axis
    column: Axis
    depth: Axis
    dot: Dot  # the queries and the keys, whose "column" is `key`
    score: e.Expr  # of DOT, batch, row and key
    values: e.Expr  # of batch, key and column
    value: e.Expr
    place: Index
    band: Band


def find_attention(nest: Nest) -> Attention | None:
    sums = [loop for loop in nest.loops if isinstance(loop, e.Fold)]
    for peak in (loop for loop in sums if loop.op is Op.MAX and loop.dtype.wide is DType.F32):
        same = [loop for loop in sums if loop.op is Op.ADD and loop.axis.size == peak.axis.size]
        totals = [loop for loop in same if loop.free == peak.free]
        mixes = [loop for loop in same if loop.free == set(nest.axes) != peak.free]
        if len(totals) == len(mixes) == 1 and (found := _match(nest, peak, *totals, *mixes)):
            return found
    return None


def _match(nest: Nest, peak: e.Fold, total: e.Fold, mix: e.Fold) -> Attention | None:
    key = Axis.of("key", peak.axis.extent)
    score = uncast(peak.at(key.index))

    def is_weight(part: e.Expr) -> bool:
        match uncast(part):
            case e.Apply(_, Op.EXP, (exponent,)):
                match uncast(exponent):
                    case e.Apply(_, Op.SUB, (minuend, subtrahend)):
                        return uncast(minuend) is score and uncast(subtrahend) is peak
        return False

    body = mix.at(key.index)

    def varies(part: e.Expr) -> bool:
        return key in part.free

    def is_scaled(part: e.Expr) -> bool:
        return sum(map(varies, factors(part))) == 1 and not pinned_factors(part, varies)

    def may_move(factor: e.Expr) -> bool:
        """Any other factor of the weights may be all that keeps the mixed values finite."""
        return _is_temperature(factor) or peak in e.walk(factor) or is_bounded(values[0], varies)

    parts = factors(body, lambda part: part is body or peak in e.walk(part) or is_scaled(part))
    weights = [part for part in parts if key in part.free and peak in e.walk(part)]
    values = [part for part in parts if key in part.free and part not in weights]
    dots = [n for n in e.walk(score) if isinstance(n, e.Fold) and key in n.free]
    if (len(weights), len(values), len(dots)) != (1, 1, 1) or not is_weight(total.at(key.index)):
        return None
    mixed = _normalised(
        weights[0], held(MIXED, DType.F32, nest.axes), key, total, is_weight, may_move
    )
    columns = [axis for axis in nest.axes if axis not in peak.free]
    depth = Axis.of("depth", dots[0].axis.extent)
    queries = [axis for axis in peak.free if axis not in values[0].free]
    found = split_dot(dots[0], depth, queries, [key], _is_temperature)
    if not mixed or not found or dots[0].op is not Op.ADD or not dots[0].dtype.is_float:
        return None
    shares = factors(body, lambda part: part is body or peak in e.walk(part))
    if not all(may_move(part) for part in shares if not varies(part)):
        return None
    dot, factor = found
    rows = [a for a in nest.axes if a not in {*columns, *values[0].free, *dot.right.free}]
    if rows and (longest := max(rows, key=lambda axis: axis.size)).size >= _LONG_AXIS:
        rows = [longest]  # heads that share keys stay apart, so that a mask keeps its shape
    batches = [axis for axis in nest.axes if axis not in (*rows, *columns)]
    sizes = map(size_of, (batches, rows, columns))
    batch, row, column = map(Axis.of, ("batch", "row", "column"), sizes)
    point = point_at(batch.index, batches) | point_at(row.index, rows)
    point |= point_at(column.index, columns)

    outer = product([mixed, *(part for part in parts if not varies(part))], DType.F32)
    stand_ins: dict[e.Expr, e.Expr] = {
        peak: held(PEAK, peak.dtype, peak.free),
        total: held(TOTAL, total.dtype, peak.free),
        dots[0]: stand_in(DOT, dots[0], factor, [*peak.free, key]),
    }
    stand_ins[mix] = rewrite(outer, replaced=stand_ins)
    score, value = (rewrite(each, replaced=stand_ins) for each in (score, nest.value))
    pieces = [e.substitute(each, point) for each in (dot.left, dot.right, score, values[0], value)]
    loops = [node for node in e.walk(*pieces) if isinstance(node, e.Loop)]
    if max(depth.size, column.size) > WIDEST_HEAD or DOT in held_in(value).values():
        return None
    if any(loop.axis.size > SHORT_LOOP or held_in(loop) for loop in loops):
        return None
    left, right, score, mixing, value = pieces
    place, band = position_of(nest.axes).substitute(point), find_band(score, row, key)
    axes = batch, row, key, column, depth
    return Attention(*axes, Dot(left, right), score, mixing, value, place, band)


def _is_temperature(factor: e.Expr) -> bool:
    """Exporters put the softmax's scale on the queries and the keys."""
    return isinstance(factor, e.Const) and factor.number != 0


def _normalised(
    share: e.Expr,
    mixed: e.Expr,
    key: Axis,
    total: e.Fold,
    is_weight: Callable[[e.Expr], bool],
    may_move: Callable[[e.Expr], bool],
) -> e.Expr | None:
    """Does to the sum of weighted values what `share` does to each weight, if that is the same."""
    if is_weight(share):
        return mixed

    def inner(part: e.Expr) -> e.Expr | None:
        return _normalised(part, mixed, key, total, is_weight, may_move)

    def is_zero(part: e.Expr) -> bool:
        return isinstance(part, e.Const) and part.number == 0

    def is_factor(part: e.Expr) -> bool:
        return key not in part.free and may_move(part)

    zero = e.const(0, DType.F32)
    match uncast(share):
        case e.Apply(_, Op.DIV | Op.MUL as op, (part, other)) if is_factor(other):
            return (result := inner(part)) and e.apply(op, result, e.cast(other, DType.F32))
        case e.Apply(_, Op.MUL, (other, part)) if is_factor(other):
            return (result := inner(part)) and e.apply(Op.MUL, result, e.cast(other, DType.F32))
        case e.Apply(_, Op.SELECT, (test, part, other)) if is_zero(other) and key not in test.free:
            return (result := inner(part)) and e.apply(Op.SELECT, test, result, zero)
        case e.Apply(_, Op.SELECT, (test, other, part)) if is_zero(other):
            if test is e.apply(Op.NE, part, part) and total in e.walk(part):
                test = e.apply(Op.NE, total, total)  # one NaN share makes all of its row NaN
            if key not in test.free:
                return (result := inner(part)) and e.apply(Op.SELECT, test, zero, result)
    return None
