"""Rebuilds products that choose their matrices, once `grouping` has found that it pays.

The choices are sorted into tiles that have one matrix each, which makes a batched matrix product.
What lies between two such products, as an expert's activation does, stays in the sorted order.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from fusewright.core.dtypes import DType
from fusewright.core.extents import is_dynamic, likely
from fusewright.core.index import ZERO, Axis, Index, flatten, unflatten
from fusewright.core.scalar import Op
from fusewright.core.strides import is_symbolic
from fusewright.graph import builder as b
from fusewright.graph import nodes as g
from fusewright.graph.builder.shapes import extents_of
from fusewright.graph.builder.tensor import indices_of, positions
from fusewright.graph.gathers import reorders_columns
from fusewright.ops.codes import multiplied_codes
from fusewright.ops.routines import counting_sort

_HEIGHT_UNIT, _TALLEST = 8, 160  # of a tile
_TALLEST_OF_CODES = 128  # which leaves registers for partial sums
DEEPEST = 96  # nodes before a product that move into the sorted order

Point = tuple[Index, ...]


class MatrixChoice(NamedTuple):
    """The nth choice is the element of `indices` at `position`, which is over `axis`."""

    indices: g.Node
    position: Index
    axis: Axis
    matrices: int

    def is_like(self, other: MatrixChoice) -> bool:
        """Each gather may check the same indices for itself."""
        return self[1:] == other[1:] and g.are_alike(self.indices, other.indices)


@dataclass(frozen=True)
class ChosenProduct:
    """A sum whose terms are at `point`, over the choice, the `rest`, and then the summed axis."""

    choice: MatrixChoice
    chosen: tuple[Axis, ...]  # the axes of its results that the choice stands for
    rest: tuple[Axis, ...]
    summed: Axis
    parts: Mapping[Axis, Index]  # each of those axes, as an index over the sum's own
    point: Point
    bytes: int  # of all its matrices
    has_one_vector: bool  # for all choices, which are then one token's and do not repeat

    @property
    def spans_choices(self) -> bool:
        """Whether an axis of its results runs over the choices and their rows."""
        return any(self.parts[axis] != axis.index for axis in self.chosen)


def _height(choices: int, matrices: int, tallest: int) -> int:
    """A few tiles hold what most matrices get, which is two deviations over the mean."""
    mean = choices / matrices
    most = mean + 2 * math.sqrt(mean)
    even = most / math.ceil(most / tallest)
    unit = _HEIGHT_UNIT if even <= _HEIGHT_UNIT else 2 * _HEIGHT_UNIT
    return math.ceil(even / unit) * unit


def _is_statistic(node: g.Node) -> bool:
    """A bound, from which a row or a block between two products gets its scale."""
    return isinstance(node, g.Reduce) and node.op in (Op.MAX, Op.MIN)


def at_point(index: Index, node: g.Node, point: Point) -> Index:
    return index.substitute(dict(zip(node.axes, point, strict=True)))


def under_views(node: g.Node, point: Point) -> tuple[g.Node, Index]:
    """What a node is a view of, and the position there."""
    while isinstance(node, g.Read) and len(node.operands) == 1:
        at = (each for each in node.coordinates if isinstance(each, Index))
        node, point = node.source, tuple(at_point(each, node, point) for each in at)
    return node, flatten(point, node.shape)


def shape_of(axes: Sequence[Axis]) -> g.Shape:
    return tuple(axis.size for axis in axes)


class _Named(NamedTuple):
    """A tensor with a name for each of its axes."""

    tensor: b.Proxy
    axes: tuple[Axis, ...]

    def over(self, axes: Sequence[Axis]) -> b.Proxy:
        return b.arrange(self.tensor, shape_of(axes), [*map(axes.index, self.axes)])


def _ordered(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """The choices come first, so that a stored tensor keeps its rows whole."""
    first = "tile", "slot", "choice", "matrix"
    return tuple(
        sorted(set(axes), key=lambda a: (first.index(a.name) if a.name in first else 4, a.name))
    )


def _read(source: b.Proxy, at: Sequence[Index | _Named]) -> _Named:
    used = (each.axes if isinstance(each, _Named) else each.free for each in at)
    axes = _ordered(axis for each in used for axis in each)
    own = dict(zip(axes, indices_of(shape_of(axes)), strict=True))
    places = [each.over(axes) if isinstance(each, _Named) else each.substitute(own) for each in at]
    return _Named(b.read(source, shape_of(axes), places), axes)


class Sorter:
    """Rebuilds the products of one choice over tiles and their slots."""

    def __init__(
        self,
        products: Mapping[g.Node, ChosenProduct],
        made: Mapping[g.Node, g.Node],
        known: set[g.Node],
    ) -> None:
        self.products, self._made, self._known = products, made, known
        self._choice = next(iter(products.values())).choice
        self._matrix = Axis.of("matrix", self._choice.matrices)
        self._sums: dict[g.Node, _Named] = {}
        self._moved: dict[tuple[g.Node, Point], _Named] = {}
        self._follows: dict[tuple[g.Node, int], bool] = {}

    @cached_property
    def _sorted(self) -> tuple[dict[Axis, _Named], b.Proxy, _Named]:
        """The matrix of each tile and the choice in each slot; the slot of each choice; and whether
        each tile holds any."""
        indices, position, axis, count = self._choice
        chosen = _read(b.Proxy(self._made[indices]), unflatten(position, indices.shape)).over(
            [axis]
        )
        if not (isinstance(indices, g.TopK) and indices.source.shape[-1] == count):
            chosen = b.position(chosen, count)  # which checks it, and counts back a negative one
        tallest = _TALLEST_OF_CODES if any(map(multiplied_codes, self.products)) else _TALLEST
        height = _height(likely(chosen.size), count, tallest)
        tiles = counting_sort.tiles_by_group(chosen, count, height)
        shape = tiles.tile_group.size, height
        tile, slot = map(Axis.of, ("tile", "slot"), extents_of(shape))
        by_axis = {self._matrix: _Named(tiles.tile_group, (tile,))}
        by_axis[axis] = _Named(b.reshape(tiles.slot_choice, shape), (tile, slot))
        is_used = positions(shape[:1], 0).cast(DType.I32) < tiles.used
        return by_axis, tiles.slot, _Named(is_used, (tile,))

    def grouped(self, total: g.Node) -> g.Node:
        product, (by_axis, slots, is_used) = self.products[total], self._sorted
        axes = (*by_axis[self._choice.axis].axes, *product.rest)
        terms = self._in_slots(self._move(total.operands[0], product.point, DEEPEST))
        sums = b.reduce(Op.ADD, terms.over([*axes, product.summed]), -1)
        sums = b.where(is_used.over(axes), sums, 0)  # which lets a schedule skip the other tiles
        self._sums[total] = _Named(sums, axes)
        slot = _Named(b.reshape(slots, shape_of(product.chosen)), product.chosen)
        rows = b.reshape(sums, (sums.shape[0] * sums.shape[1], *sums.shape[2:]))
        results = _read(rows, [slot, *(axis.index for axis in product.rest)])
        results = _read(results.tensor, [product.parts[axis] for axis in results.axes])
        extra = [axis for axis in results.axes if axis not in total.axes]
        whole = results.over([*total.axes, *extra])
        return (b.reduce(Op.ADD, whole, -1) if extra else whole).node

    def _in_slots(self, named: _Named) -> _Named:
        by_axis = self._sorted[0]
        return _read(named.tensor, [by_axis.get(axis, axis.index) for axis in named.axes])

    def _move(self, node: g.Node, point: Point, depth: int) -> _Named:
        """A node at a point over the choice, or over the matrix where it looks that up."""
        if (node, point) not in self._moved:
            with b.originating_in(node.origin):
                found = (
                    self._moved_whole(node, point, depth) if self._is_moved(node, depth) else None
                )
                self._moved[node, point] = found or _read(b.Proxy(self._made[node]), point)
        return self._moved[node, point]

    def _moved_whole(self, node: g.Node, point: Point, depth: int) -> _Named | None:
        """Arithmetic keeps its own axes beside the choice, so that its readers still share it."""
        choice, own, inner = self._choice.axis, list[Index](), dict[Axis, Index]()
        for place, (extent, at) in enumerate(zip(node.extents, point, strict=True)):
            start = (
                at.substitute(dict.fromkeys(at.free - {choice}, 0)) if choice in at.free else ZERO
            )
            rest = at - start  # of an axis that may run over the choices and their columns
            if choice in at.free and rest.terms:
                is_run = choice not in rest.free and not is_symbolic(rest) and rest.bounds[0] == 0
                if not is_run or is_dynamic(*(each.size for each in rest.free)):
                    return self._moved_inside(node, point, depth - 1)
                extent = Index.of(rest.bounds[1] + 1)
            if rest.terms or choice not in at.free:
                inner[axis := Axis.of(f"own{place}", extent)] = rest
                start += axis.index
            own.append(start)
        if tuple(own) == point or isinstance(node, g.Read) or node in self._known:
            return self._moved_inside(node, point, depth - 1)
        whole = self._move(node, tuple(own), depth)
        return _read(whole.tensor, [inner.get(axis, axis.index) for axis in whole.axes])

    def _is_moved(self, node: g.Node, depth: int) -> bool:
        """Whether it needs the choice, or may do without an axis that its shape has."""
        if reorders_columns(node):  # which is done once for each choice, and not for each slot
            return False
        if isinstance(node, g.Read) or node in self._known:
            return depth > 0
        return self._needs_choice(node, depth)

    def _needs_choice(self, node: g.Node, depth: int) -> bool:
        if node in self._sums or g.are_alike(node, self._choice.indices):
            return True
        if (node, depth) not in self._follows:
            is_passed = isinstance(node, g.Map | g.Read) or _is_statistic(node)
            operands = node.operands if is_passed and depth else ()
            self._follows[node, depth] = any(
                self._needs_choice(each, depth - 1) for each in operands
            )
        return self._follows[node, depth]

    def _moved_inside(self, node: g.Node, point: Point, depth: int) -> _Named | None:
        choice = self._choice
        if isinstance(node, g.Map):
            parts = [self._move(each, point, depth) for each in node.arguments]
            axes = {axis for each in parts for axis in each.axes}
            if {choice.axis, self._matrix} <= axes or self._sorted[0][self._matrix].axes[0] in axes:
                parts = list(map(self._in_slots, parts))
            order = _ordered(axis for each in parts for axis in each.axes)
            arguments = tuple(each.over(order).node for each in parts)
            return _Named(
                b.Proxy(replace(node, extents=extents_of(shape_of(order)), arguments=arguments)),
                order,
            )
        if isinstance(node, g.Read):
            at: list[Index | _Named] = []
            for each, extent in zip(node.coordinates, node.source.shape, strict=True):
                if isinstance(each, Index):
                    at.append(at_point(each, node, point))
                elif choice.is_like(MatrixChoice(*under_views(each, point), choice.axis, extent)):
                    at.append(self._matrix.index)
                else:
                    at.append(self._move(each, point, depth))
            plain = tuple(each for each in at if isinstance(each, Index))
            if len(plain) == len(at):
                return self._move(node.source, plain, depth)
            return _read(b.Proxy(self._made[node.source]), at)
        free = {axis for each in point for axis in each.free}
        if isinstance(node, g.Reduce) and _is_statistic(node) and choice.axis in free:
            names = (f"own{n}" for n in itertools.count(node.rank))
            name = next(each for each in names if all(each != axis.name for axis in free))
            along = Axis.of(name, node.source.extents[-1])
            terms = self._move(node.source, (*point, along.index), depth)
            kept = tuple(axis for axis in terms.axes if axis is not along)
            return _Named(b.reduce(node.op, terms.over([*kept, along]), -1), kept)
        if node in self._sums:
            product = self.products[node]
            at_axis = {axis: at_point(part, node, point) for axis, part in product.parts.items()}
            chosen = [at_axis[axis] for axis in product.chosen]
            if flatten(chosen, shape_of(product.chosen)) is choice.axis.index:
                sums = self._sums[node]
                return _read(sums.tensor, [at_axis.get(axis, axis.index) for axis in sums.axes])
        return None
