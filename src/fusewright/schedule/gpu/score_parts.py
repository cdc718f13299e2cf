"""Takes attention's score and gate apart, by how a kernel best gets each part for a tile."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from fusewright.core.dtypes import DType
from fusewright.core.extents import greatest
from fusewright.core.index import Axis, Index
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.attention import Attention
from fusewright.fusion.held import held_in
from fusewright.fusion.normal import uncast
from fusewright.fusion.rewrite import rewrite

_MOST_TESTS = 4
_SINKS = -1e4  # a constant that is this low is a mask
_MOST_SCALE = 2.0**20


class Scaled(NamedTuple):
    """A score without a positive factor, which the exponent takes instead."""

    value: e.Expr
    scale: float


@dataclass(frozen=True)
class ScoreParts:
    attention: Attention

    @cached_property
    def anywhere(self) -> Scaled:
        return self._scaled(self.attention.score)

    @cached_property
    def inside(self) -> Scaled:
        """The score in a tile where all is as `usual`."""
        return self._scaled(assuming(self.attention.score, self.usual))

    @cached_property
    def lines(self) -> dict[e.Expr, int]:
        """The parts that load or compute a function of `key - slope * row`, each with its slope.

        A padding mask has none, and a bias by relative position has 1.
        """
        slopes = {node: self._slope(node) for node in e.walk(*self._roots)}
        found = _outermost(self._roots, lambda node: slopes[node] is not None)
        return {node: slopes[node] or 0 for node in found}

    @cached_property
    def dense(self) -> list[e.Element]:
        """The other loads that vary along both queries and keys."""
        axes = {self.attention.row, self.attention.key}
        nodes = e.walk(*self._roots, enter=lambda x: not (x in self.lines or isinstance(x, e.Loop)))
        loads = (node for node in nodes if isinstance(node, e.Element) and node not in self.lines)
        return [x for x in loads if axes <= x.free and not held_in(x) and not e.lookups(x)]

    @cached_property
    def gathers(self) -> list[e.Element]:
        """The loads along both queries and keys whose places are looked up."""
        axes = {self.attention.row, self.attention.key}
        nodes = e.walk(*self._roots, enter=lambda x: x not in self.lines)
        loads = (node for node in nodes if isinstance(node, e.Element) and node not in self.lines)
        return [x for x in loads if axes <= x.free and e.lookups(x)]

    @cached_property
    def places(self) -> dict[e.Expr, e.Lookup]:
        """The lines that are only looked up, so that their bounds are checked once."""
        every = [x for x in e.lookups(*self._roots) if x.value in self.lines]
        every = [x for x in every if greatest(x.extent) < 2**31]
        rest = (rewrite(x, atoms=dict.fromkeys(every, Index.of(0))) for x in self._roots)
        others, values = set(e.walk(*rest)), [x.value for x in every]
        return {x.value: x for x in every if x.value not in others and values.count(x.value) == 1}

    @cached_property
    def usual(self) -> dict[e.Expr, e.Expr]:
        """Tests on positions and lines that may be masks, each with its value where none hides."""
        score, key, lines = self.attention.score, self.attention.key, self.lines
        nodes = list(e.walk(score, enter=lambda x: not (x in lines or isinstance(x, e.Loop))))
        tests: list[e.Expr] = [x for x in nodes if x in lines and x.dtype is DType.BOOL]
        for node in nodes:
            if isinstance(node, e.Negative) and node not in lines:
                tests += [node] * (node.index.separate(key)[1] in (key.index, -key.index))
        sums = (x for x in nodes if isinstance(x, e.Apply) and x.op is Op.ADD and held_in(x))
        added = (x for each in sums for x in each.operands if lines.get(x) == 0)
        zeros: dict[e.Expr, e.Expr] = {x: e.const(0, x.dtype) for x in added}
        truths: list[e.Expr] = [e.const(each, DType.BOOL) for each in (True, False)]
        outcomes = itertools.product(truths, repeat=min(len(tests), _MOST_TESTS))
        every = ({**dict(zip(tests, each, strict=False)), **zeros} for each in outcomes)
        return min(every, key=lambda known: _maskedness(assuming(score, known)))

    @property
    def _roots(self) -> tuple[e.Expr, e.Expr]:
        return self.attention.score, self.attention.gate

    def _scaled(self, score: e.Expr) -> Scaled:
        return Scaled(*_unscaled(score)) if self.attention.rate else Scaled(score, 1)

    def _slope(self, node: e.Expr) -> int | None:
        row, key = self.attention.row, self.attention.key
        if key not in node.free or not node.free <= {self.attention.batch, row, key}:
            return None
        # Tests on positions alone are no line, as most tiles need none.
        work = (x for x in e.walk(node) if isinstance(x, e.Element | e.IndexValue))
        if held_in(node) or not any(key in x.free for x in work):
            return None
        if row not in node.free:
            return 0
        along = Axis.of("along", 2).index
        moved = e.substitute(node, {row: row.index + along, key: key.index + along})
        return 1 if moved is node else None


def assuming(score: e.Expr, known: Mapping[e.Expr, e.Expr]) -> e.Expr:
    return rewrite(score, _without_zero, replaced=known)


def contracted(score: e.Expr) -> e.Expr:
    """A scale and a bias as one multiply-add."""
    match score:
        case e.Apply(DType.F32, Op.ADD, (a, b)):
            for scaled, bias in ((a, b), (b, a)):
                if held_in(scaled) and (found := _factored(scaled)):
                    return e.apply(Op.FMA, found[0], e.const(found[1], DType.F32), _term(bias))
            return _term(score)
    return score


def _term(part: e.Expr) -> e.Expr:
    """A sum with factors for its temperatures. An exact division branches, so loads take turns."""
    match part if part.dtype.wide is DType.F32 else None:
        case e.Apply(_, Op.DIV, (a, e.Const(number=n))) if 1 < n < _MOST_SCALE:
            return e.apply(Op.MUL, _term(a), e.const(1 / n, DType.F32))
        case e.Apply(DType.F32, Op.CAST, (a,)) if a.dtype.wide is DType.F32:
            return _term(a)
        case e.Apply(_, Op.ADD, terms):
            return e.apply(Op.ADD, *map(_term, terms))
    return e.cast(part, DType.F32)


def _outermost(roots: Sequence[e.Expr], suits: Callable[[e.Expr], bool]) -> Iterator[e.Expr]:
    nodes = e.walk(*roots, enter=lambda node: not (suits(node) or isinstance(node, e.Loop)))
    return filter(suits, nodes)


def _factored(score: e.Expr) -> tuple[e.Expr, float] | None:
    match score:
        case e.Apply(DType.F32, Op.MUL, (a, e.Const(number=n)) | (e.Const(number=n), a)):
            return a, n
    return None


def _unscaled(score: e.Expr) -> tuple[e.Expr, float]:
    """Minus infinity stays as it is under any scale."""
    if (found := _factored(score)) and 1 / _MOST_SCALE < found[1] < _MOST_SCALE:
        return found
    match score:
        case e.Apply(DType.F32, Op.SELECT | Op.ADD as op, (*test, a, b)):
            if _only_hides(a) != _only_hides(b):
                inner, scale = _unscaled(b if _only_hides(a) else a)
                return e.apply(op, *test, *((a, inner) if _only_hides(a) else (inner, b))), scale
    return score, 1


def _only_hides(mask: e.Expr) -> bool:
    match uncast(mask):
        case e.Const() as constant:
            return constant.number in (0, -math.inf)
        case e.Apply(_, Op.SELECT, (_, a, b)) | e.Apply(_, Op.ADD | Op.MIN, (a, b)):
            return _only_hides(a) and _only_hides(b)
    return False


def _without_zero(node: e.Expr) -> e.Expr:
    match node:
        case e.Apply(_, Op.ADD, (a, e.Const(number=0)) | (e.Const(number=0), a)):
            return a
    return node


def _maskedness(score: e.Expr) -> tuple[bool, bool, int]:
    def is_sunk(node: e.Expr) -> bool:
        match uncast(node):
            case e.Const() as constant:
                return constant.number <= _SINKS
            case e.Apply(_, Op.ADD | Op.MUL, operands):
                return any(map(is_sunk, operands))
        return False

    return not held_in(score), is_sunk(score), len(list(e.walk(score)))
