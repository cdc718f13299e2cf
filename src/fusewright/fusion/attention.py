"""Attention is dots, a pointwise map and a dot, with optional row state. It stores no scores."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from fusewright.core.dtypes import DType
from fusewright.core.extents import is_dynamic, likely
from fusewright.core.index import Axis, Division, Index
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.band import Band, find_band, hardened
from fusewright.fusion.cost import inner_loops
from fusewright.fusion.held import held, held_in
from fusewright.fusion.masks import normal_masks
from fusewright.fusion.matmul import Dot, split_dot, stand_in
from fusewright.fusion.nest import Nest
from fusewright.fusion.normal import ONE, powers_of, uncast
from fusewright.fusion.online import online
from fusewright.fusion.rewrite import rewrite
from fusewright.fusion.scales import pinned_factors
from fusewright.fusion.splitting import point_at, position_of, size_of
from fusewright.fusion.sums import SHORT_LOOP, factors, product, unwidened

PV, ROW_MAX, ROW_SUM, FIRST_DOT = range(4)
"""The held tensors: the sum over keys of `weight * gate * values`; a row's greatest score; the sum
of its weights; and from there on each dot of a query and a key."""

WIDEST_HEAD = 256
# Stored scores would span all that a page table can hold, so there a head may be wider.
WIDEST_PAGED_HEAD = 512
_MOST_DOTS = 3
_LONG_AXIS = 32
_FULL_TILES = 256  # rows
_LEAST_RATE = 1 / 64  # below it, a finite mask may leave a key some weight
_MOST_TEMPERATURE = 2.0**64
_MOST_MOVED = 256  # a scale this mild is not what keeps a dot finite
_SMOOTH = Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.MAX, Op.MIN, Op.TANH


@dataclass(frozen=True)
class Attention:
    """`value`, made from PV and the row state, is stored at `place`. No other loop is long.

    With a `rate`, a weight is `exp(rate * (score - ROW_MAX))`, in which a maximum that is not
    finite counts as zero. Without one, it is the score itself.
    """

    batch: Axis
    row: Axis
    key: Axis
    column: Axis
    dots: tuple[tuple[Axis, Dot], ...]  # each over its own depth; the "column" is `key`
    score: e.Expr  # of the dots, batch, row and key
    rate: float | None
    gate: e.Expr  # of batch, row and key
    values: e.Expr  # of batch, key and column
    value: e.Expr
    place: Index
    band: Band

    @property
    def depth(self) -> int:
        return sum(depth.size for depth, _ in self.dots)

    @property
    def operands(self) -> list[e.Expr]:
        """All that a matrix instruction must hold. Exponentials are at most 1, and fit any."""
        sides = [side for _, dot in self.dots for side in (dot.left, dot.right)]
        weights = [] if self.rate else [self.score]
        return [*sides, self.values, *weights, *([] if self.gate is ONE else [self.gate])]


def find_attention(nest: Nest) -> Attention | None:
    def anonymous(node: e.Expr) -> e.Expr:
        return node.over(node.axis, node.body, 0) if isinstance(node, e.Loop) else node

    if not any(loop.free == set(nest.axes) and any(inner_loops(loop)) for loop in nest.loops):
        return None
    # Two nodes of the graph may take the same maximum.
    nest = nest.holding(rewrite(nest.value, anonymous))
    loops = {loop for loop in nest.loops if any(inner_loops(loop))}
    key = Axis.of("key", min(loop.axis.size for loop in loops))
    if any(loop.dtype.wide is not DType.F32 for loop in loops):
        return None
    nest = nest.holding(online(nest.value, loops, key, lambda part: _is_scored(part, key)))
    state = [loop for loop in nest.loops if any(inner_loops(loop))]
    widest = [loop for loop in state if loop.free == set(nest.axes)]
    is_one = len(widest) == 1 and all(loop.axis.size == key.size for loop in state)
    return _attention(nest, key, widest[0], state) if is_one else None


def _attention(nest: Nest, key: Axis, pv: e.Loop, state: list[e.Loop]) -> Attention | None:
    if not (summand := _summand(pv, key)):
        return None
    score, rate, parts = summand
    columns = [axis for axis in nest.axes if axis not in score.free]
    gates = [part for part in parts if part.free.isdisjoint(columns)]
    mixed = _product([part for part in parts if part not in gates])
    if key not in mixed.free:
        return None
    values, scale = _unscaled(mixed, key)
    row_axes = score.free - {key}
    stand_ins: dict[e.Expr, e.Expr] = {
        pv: product([scale, held(PV, DType.F32, nest.axes)], DType.F32)
    }
    for loop in (each for each in state if each is not pv):
        if rate and loop is e.reduce(Op.MAX, key, score, 0):
            stand_ins[loop] = held(ROW_MAX, loop.dtype, row_axes)
        elif _is_row_sum(loop, key, score, rate):
            stand_ins[loop] = held(ROW_SUM, loop.dtype, row_axes)
        else:
            return None

    dots: list[tuple[Axis, Dot]] = []
    queries = [axis for axis in row_axes if axis not in values.free]
    for total in (node for node in e.walk(score) if isinstance(node, e.Fold) and key in node.free):
        depth = Axis.of("depth", total.axis.extent)
        # Heads may share their values, and still have a copy of the keys each.
        keyed = {axis for part in factors(total.body) if key in part.free for axis in part.free}
        own = [axis for axis in queries if axis not in keyed] or queries
        bare, temperature = _without_temperatures(total)
        found = split_dot(bare, depth, own, [key], _is_temperature)
        if not found or total.op is not Op.ADD or not total.dtype.is_float:
            return None
        factor = e.apply(Op.MUL, found[1], e.const(temperature, found[1].dtype))
        stand_ins[total] = stand_in(FIRST_DOT + len(dots), total, factor, [*row_axes, key])
        dots.append((depth, found[0]))
    shared = {*columns, *values.free, *(axis for _, dot in dots for axis in dot.right.free)}
    rows = _rows([axis for axis in nest.axes if axis not in shared], score, dots)
    batches = [axis for axis in nest.axes if axis not in (*rows, *columns)]
    width = size_of(columns)
    widest = WIDEST_PAGED_HEAD if rate and e.lookups(values) else WIDEST_HEAD
    widths = width, *(depth.size for depth, _ in dots)
    if is_dynamic(*widths) or max(widths) > widest:
        return None
    # The sums of a wider head would not fit in registers, so each half finds the scores for itself.
    halves = 2 if width > WIDEST_HEAD else 1
    if width % halves:
        return None
    sizes = size_of(batches) * halves, size_of(rows), width // halves
    batch, row, column = map(Axis.of, ("batch", "row", "column"), sizes)
    point = point_at(batch.index // halves, batches) | point_at(row.index, rows)
    point |= point_at(batch.index % halves * column.size + column.index, columns)

    def placed(part: e.Expr) -> e.Expr:
        return e.substitute(rewrite(part, replaced=stand_ins), point)

    dots = [(depth, Dot(placed(dot.left), placed(dot.right))) for depth, dot in dots]
    score, gate, values, value = map(placed, (score, _product(gates), values, nest.value))
    loaded = [values, gate, *(side for _, dot in dots for side in (dot.left, dot.right))]
    loops = [node for node in e.walk(score, value, *loaded) if isinstance(node, e.Loop)]
    is_misplaced = (
        held_in(*loaded, *loops)
        or any(number < FIRST_DOT for number in held_in(score).values())
        or any(number >= FIRST_DOT for number in held_in(value).values())
    )
    if is_misplaced or not 0 < len(dots) <= _MOST_DOTS:
        return None
    if any(loop.axis.size > SHORT_LOOP for loop in loops):
        return None
    score = normal_masks(score, row, key) if rate else score
    score = hardened(score, row, key) if rate and rate >= _LEAST_RATE else score
    band = find_band(score if rate else e.apply(Op.LOG, score), row, key)
    band = Band() if rate and rate < _LEAST_RATE else band
    place, axes = position_of(nest.axes).substitute(point), (batch, row, key, column)
    score = _undivided(score) if rate else score
    return Attention(*axes, tuple(dots), score, rate, gate, values, value, place, band)


def _rows(axes: list[Axis], score: e.Expr, dots: list[tuple[Axis, Dot]]) -> list[Axis]:
    """Those of the axes that share keys along which a tile of queries runs.

    Heads stay apart, so that a mask and the queries keep their shapes. But the digits that blocks
    or an image have cut the queries' own axis into go together again.
    """
    tests = (n for n in e.walk(score) if isinstance(n, e.Negative) and not e.lookups(n))
    in_tests = {axis for test in tests for axis in test.free}
    tested = [axis for axis in axes if axis in in_tests]
    if len(tested) > 1 and likely(size_of(tested)) >= _LONG_AXIS:
        return tested[-1:] if likely(tested[-1].size) >= _FULL_TILES else tested
    if not axes or (longest := max(axes, key=lambda axis: axis.size)).size < _LONG_AXIS:
        return axes
    is_digit = not tested and likely(longest.size) < _FULL_TILES and _lie_evenly(axes, dots)
    return axes if is_digit else [longest]


def _lie_evenly(rows: list[Axis], dots: list[tuple[Axis, Dot]]) -> bool:
    row = Axis.of("row", size_of(rows))
    merged = (e.substitute(dot.left, point_at(row.index, rows)) for _, dot in dots)
    atoms = (atom for index in e.indices(*merged) for atom in index.atoms())
    return not any(isinstance(atom, Division) and row in atom.free for atom in atoms)


def _summand(loop: e.Loop, key: Axis) -> tuple[e.Expr, float | None, list[e.Expr]] | None:
    """A sum's score and rate, and its other factors."""
    body = loop.at(key.index)
    if isinstance(loop, e.OnlineSum):
        score, *parts = e.apart(body)
        return score, loop.rate, list(map(unwidened, parts))
    parts = factors(body, lambda part: part.free == body.free and _is_scored(part, key))
    scored = [part for part in parts if _is_scored(part, key)]
    if isinstance(loop, e.Fold) and loop.op is Op.ADD and scored:
        return _product(scored), None, [part for part in parts if part not in scored]
    return None


def _is_row_sum(loop: e.Loop, key: Axis, score: e.Expr, rate: float | None) -> bool:
    if rate:
        return _summand(loop, key) == (score, rate, [])
    own, other = (powers_of(each, lambda _: True) for each in (score, loop.at(key.index)))
    return isinstance(loop, e.Fold) and loop.op is Op.ADD and own == other


def _product(parts: list[e.Expr]) -> e.Expr:
    return parts[0] if len(parts) == 1 else product(parts, DType.F32)


def _unscaled(values: e.Expr, key: Axis) -> tuple[e.Expr, e.Expr]:
    """The values, and a scale of theirs that can move out of the sum."""

    def varies(part: e.Expr) -> bool:
        return key in part.free

    def is_scaled(part: e.Expr) -> bool:
        return sum(map(varies, factors(part))) == 1 and not pinned_factors(part, varies)

    parts = factors(values, is_scaled)
    return next(filter(varies, parts)), product([p for p in parts if not varies(p)], DType.F32)


def _undivided(score: e.Expr) -> e.Expr:
    """A temperature as a factor. An exact division branches, which makes a mask's loads take turns.

    It stops at whatever could make much of the last bit, such as a floor or a comparison.
    """

    def divides(part: e.Expr) -> bool:
        steps = e.walk(part, enter=lambda node: isinstance(node, e.Apply))
        return any(isinstance(step, e.Apply) and step.op is Op.DIV for step in steps)

    @functools.cache
    def wide(part: e.Expr) -> e.Expr:
        match part if part.dtype.wide is DType.F32 and (held_in(part) or divides(part)) else None:
            case e.Apply(_, Op.DIV, (a, e.Const(number=n))) if 1 < n < _MOST_TEMPERATURE:
                return e.apply(Op.MUL, wide(a), e.const(1 / n, DType.F32))
            case e.Apply(dtype, Op.CAST, (a,)) if a.dtype.wide is DType.F32:
                return e.cast(e.cast(wide(a), dtype), DType.F32)
            case e.Apply(_, Op.SELECT, (test, a, b)):
                return e.apply(Op.SELECT, test, wide(a), wide(b))
            case e.Apply(_, op, operands) if op in _SMOOTH:
                return e.apply(op, *map(wide, operands))
        return e.cast(part, DType.F32)

    return wide(score)


def _without_temperatures(total: e.Fold) -> tuple[e.Fold, float]:
    """A dot whose sides are not divided by a number, nor scaled in a wider type; and the factor."""
    parts, temperature = [], 1.0
    for part in factors(total.body):
        match uncast(part):
            case e.Apply(_, Op.MUL | Op.DIV as op, (side, e.Const(number=n))) if (
                part.dtype.is_float
            ):
                if uncast(side).dtype is part.dtype and 1 / _MOST_MOVED < n < _MOST_MOVED:
                    part = uncast(side)
                    temperature *= n if op is Op.MUL else 1 / n
        parts.append(part)
    body = total.body if temperature == 1 else product(parts, total.dtype)
    return e.Fold(total.dtype, total.axis, body, total.origin, total.op), temperature


def _is_temperature(factor: e.Expr) -> bool:
    """Exporters put the softmax's scale on the queries and the keys."""
    return isinstance(factor, e.Const) and factor.number != 0


def _is_scored(value: e.Expr, key: Axis) -> bool:
    """Whether it is made from a sum that differs from key to key."""
    nodes = e.walk(value, enter=lambda node: key in node.free)
    return any(isinstance(node, e.Loop) and key in node.free for node in nodes)
