"""What is stored for attention to read: its queries, keys and values, and a bias that is costly.

Each tile of queries reads all keys, and each score a bias, so what is inlined there is repeated.
A plain load is also all that a chip's own copies can bring.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fusewright.core.dtypes import DType
from fusewright.core.extents import likely
from fusewright.core.index import Index
from fusewright.core.scalar import Op
from fusewright.fusion import cuts
from fusewright.fusion import expr as e
from fusewright.fusion.band import has_fill
from fusewright.fusion.buffer import Buffer, Role
from fusewright.fusion.cost import FEW_ROWS, instructions, operations
from fusewright.fusion.inlining import Inliner
from fusewright.fusion.splitting import size_of
from fusewright.fusion.sums import unwidened
from fusewright.graph import nodes as g
from fusewright.graph.stretches import Stretch

_TILE = 128
_LAUNCHES = 4  # what storing an operand costs, with its trip through memory
_LOAD = 4  # instructions' worth
_CHEAP_BIAS = 2 * _LOAD - 1  # for each score
_LARGEST_BIAS = 1 << 30
_JOINS = Op.ADD, Op.SUB, Op.SELECT, Op.CAST, Op.AND, Op.OR, Op.NOT
_OPERAND = "attention reads it many times"
_LENGTH = "it is smaller than the mask that is made from it"
_SKEWED = "attention reads it by relative position"
_BIAS = "attention would compute it for each score"


class _Reader(NamedTuple):
    rows: int  # of queries
    tiles: int  # of scores that each element meets
    is_widened: bool


class AttentionInputs:
    def __init__(self, inliner: Inliner, stretches: Sequence[Stretch], launch_cost: int) -> None:
        self._inliner, self._launch_cost = inliner, launch_cost
        self._operands: dict[g.Node, _Reader] = {}
        self._scores: dict[g.Node, Stretch] = {}
        self._lengths: set[g.Node] = set()
        self._skewed = {dot for each in stretches for dot in each.skewed}
        self._operations = inliner.once(self._count_operations)
        self._dense = inliner.once(self._dense_parts)
        self._may_hide = inliner.once(lambda node: _may_hide(inliner.use(node)))
        inside = {node for each in stretches for node in (*each.dots, *each.nodes)}
        for stretch in (each for each in stretches if each.folds):
            self._lengths |= {n.operands[0] for n in stretch.sides() if _spreads_integers(n)}
            self._scores |= dict.fromkeys(stretch.weighing, stretch)
            for total in (*stretch.dots, stretch.pv):
                for side in g.underlying(total.source).operands:
                    node, is_widened = self._bare(side, is_scaled=total is not stretch.pv)
                    if node.operands and node not in inside and _size(node):
                        self._operands[node] = _reader(stretch, total, node, is_widened)

    def after(self, node: g.Node) -> Iterator[tuple[g.Node, str]]:
        """What to store once placement has come to a node, and why."""
        stored = self._inliner.stored
        if node in self._lengths and self._inliner.loop_origins(node):
            yield node, _LENGTH
        if node in self._skewed and node not in stored:
            yield node, _SKEWED
        if node in self._operands and node not in stored and self._is_worth_storing(node):
            yield node, _OPERAND
        if (stretch := self._scores.get(node)) and isinstance(node, g.Map):
            for side in node.operands:
                if side not in stretch.nodes and side not in stretch.dots:
                    yield from ((each, _BIAS) for each in self._biases(side, stretch))

    def _bare(self, node: g.Node, is_scaled: bool) -> tuple[g.Node, bool]:
        """An operand without what attention gets for free: views, a scale, and a wider type."""
        is_widened = False
        while True:
            match node:
                case g.Read(source=part) if len(node.operands) == 1:
                    if _size(part) > _size(node) and len(self._inliner.users[part]) == 1:
                        return node, is_widened
                case g.Map(op=Op.CAST, arguments=(part,)) if part.dtype.wide is node.dtype:
                    is_widened = True
                case g.Map(op=Op.MUL, arguments=(part, scale)) if is_scaled and _is_number(scale):
                    pass
                case g.Map(op=Op.MUL, arguments=(scale, part)) if is_scaled and _is_number(scale):
                    pass
                case g.Map() if is_scaled and (side := _before_temperature(node)):
                    part = side
                case _:
                    return node, is_widened
            node = part

    def _is_worth_storing(self, node: g.Node) -> bool:
        reader = self._operands[node]
        if self._inliner.loop_origins(node):
            # Something is stored in any case. Later it would be wide, or have a copy for each head.
            return reader.rows > FEW_ROWS or reader.is_widened
        work = self._operations(node) * _size(node) * reader.tiles
        return reader.rows > FEW_ROWS and work > _LAUNCHES * self._launch_cost

    def _count_operations(self, node: g.Node) -> int:
        """None for a view, nor for a cache, of which attention may read little."""
        value = self._inliner.use(node)
        tensors = e.tensors(value)
        is_cache = any(isinstance(each, Buffer) and each.role is Role.STATE for each in tensors)
        if is_cache or isinstance(unwidened(value), e.Element) or cuts.repeats(node):
            return 0
        return operations(value)

    def _biases(self, node: g.Node, stretch: Stretch, is_shared: bool = False) -> Iterator[g.Node]:
        """The parts of a bias to store, which leave its masks and its broadcasts to the kernel."""
        inliner, scores = self._inliner, max(map(_size, stretch.dots))
        plane = _rows(stretch) * _keys(stretch)
        if node in inliner.stored or not node.operands or inliner.loop_origins(node):
            return
        if (cost := self._cost(node, plane)) <= _CHEAP_BIAS:
            return
        is_shared |= len(inliner.users[node]) > 1
        is_reused = 2 * _size(node) <= scores
        may_store = is_reused or is_shared
        pays = (cost - _LOAD) * scores > self._launch_cost and _size(node) <= _LARGEST_BIAS
        if isinstance(node, g.Read):
            is_view = len(node.operands) == 1
            goes_on = is_view and (cuts.repeats(node) or _keeps_lines(node) or not may_store)
            if not (is_view or may_store) and pays and _size(node.source) >= plane:
                # A warp's scores lie in many rows, so it would gather from as many cache lines.
                for index in node.operands[1:]:
                    yield from self._biases(index, stretch)
                may_store = True
        else:
            assert isinstance(node, g.Map)
            dense = [each for each in node.operands if self._cost(each, plane) >= _LOAD]
            is_whole = len(dense) > 1 and is_reused and not self._may_hide(node)
            goes_on = bool(dense) and not is_whole and (node.op in _JOINS or not may_store)
        if goes_on:
            for each in node.operands:
                yield from self._biases(each, stretch, is_shared)
        elif may_store and pays:
            yield node

    def _cost(self, node: g.Node, plane: int) -> int:
        """The instructions that differ from score to score."""
        return sum(cost for points, cost in self._dense(node) if points >= plane)

    def _dense_parts(self, node: g.Node) -> tuple[tuple[int, int], ...]:
        """For each step of a node's expression, at how many points it differs, and its cost."""
        steps = e.walk(self._inliner.use(node))
        return tuple((likely(size_of(each.free)), _step_cost(each)) for each in steps)


def _reader(stretch: Stretch, total: g.Reduce, operand: g.Node, is_widened: bool) -> _Reader:
    uses = _size(total.source) // _size(operand)
    return _Reader(_rows(stretch), -(-uses // _TILE), is_widened)


def _size(node: g.Node) -> int:
    return math.prod(map(likely, node.extents))


def _keys(stretch: Stretch) -> int:
    return likely(stretch.pv.source.extents[-1])


def _rows(stretch: Stretch) -> int:
    """The queries of one head, which are the last axis of its row state."""
    return max(math.prod(map(likely, fold.extents[-1:])) for fold in stretch.folds)


def _may_hide(value: e.Expr) -> bool:
    """Whether its tests on indices may give a band."""
    is_mask = value.dtype is DType.BOOL or has_fill(value)
    return is_mask and any(isinstance(each, e.Negative) for each in e.walk(value))


def _step_cost(step: e.Expr) -> int:
    """Masks count for nothing, as most tiles need none."""
    if isinstance(step, e.Element):
        return _LOAD * (2 if step.children else 1)
    is_free = not isinstance(step, e.Apply) or step.op is Op.CAST or step.dtype is DType.BOOL
    return 0 if is_free else instructions(step)


def _spreads_integers(node: g.Node) -> bool:
    is_view = isinstance(node, g.Read) and len(node.operands) == 1
    return is_view and not node.dtype.is_float and _size(node) > _size(node.operands[0])


def _before_temperature(node: g.Node) -> g.Node | None:
    """What was divided by a number, or scaled in a wider type, to give a node."""
    match _uncast(node):
        case g.Map(op=Op.MUL | Op.DIV, arguments=(side, scale)) if _is_number(scale):
            return _uncast(side) if _uncast(side).dtype is node.dtype else None
    return None


def _uncast(node: g.Node) -> g.Node:
    while isinstance(node, g.Map) and node.op is Op.CAST and node.arguments[0].dtype.is_float:
        node = node.arguments[0]
    return node


def _is_number(node: g.Node) -> bool:
    return g.number_of(node) is not None


def _keeps_lines(view: g.Read) -> bool:
    """Whether its last axis is its source's."""
    last = view.coordinates[-1]
    return isinstance(last, Index) and view.axes[-1] in last.free
