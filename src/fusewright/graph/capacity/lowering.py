"""Rebuilds each primitive at its capacity, such that dead elements do no harm."""

from __future__ import annotations

import math
from dataclasses import replace

from fusewright.core.dtypes import DType
from fusewright.core.extents import NeedsSizes, dimensions_in, is_dynamic
from fusewright.core.index import Index, flatten
from fusewright.core.scalar import Op, identity
from fusewright.graph import builder as b
from fusewright.graph import nodes as g
from fusewright.graph.builder import Proxy
from fusewright.graph.builder.shapes import extents_of
from fusewright.graph.builder.tensor import empty, indices_of
from fusewright.graph.capacity.facts import Facts
from fusewright.graph.capacity.parameters import Parameters, capacity_of


def at_capacity(graph: g.Graph) -> g.Graph:
    if not any(map(g.dimensions_of, g.in_order([*graph.inputs, *graph.roots]))):
        return graph
    dense = replace(graph, outputs={name: _dense(node) for name, node in graph.outputs.items()})
    order = g.in_order([*dense.inputs, *dense.roots])
    lowering = _Lowering(order)
    inputs = [*(lowering.inputs[node] for node in graph.inputs), lowering.parameters.input]
    stored: list[list[g.Node]] = [[node] for node in order if isinstance(node, g.Reduce)]
    stored.append([*graph.inputs, *graph.roots])
    live = g.LiveShapes(
        tuple(lowering.parameters.slots),
        {name: node.extents for name, node in graph.outputs.items()},
        frozenset(Index.of(sum(n.size * n.dtype.bytes for n in nodes)) for nodes in stored),
    )
    lowered = dense.rebuilt({node: tensor.node for node, tensor in lowering.made.items()})
    return replace(lowered, inputs=b.finish(inputs, {}).inputs, live=live)


def _outer_rank(node: g.Node) -> int:
    """How many axes lead up to the last dynamic one."""
    return max((axis + 1 for axis, extent in enumerate(node.extents) if extent.terms), default=0)


def _dense(node: g.Node) -> g.Node:
    """The same elements in a shape whose dead ones all come last."""
    outer = _outer_rank(node)
    if not outer or all(extent == 1 for extent in node.shape[: outer - 1]) or not node.size:
        return node
    with b.originating_in(node.origin):
        return b.reshape(Proxy(node), (math.prod(node.shape[:outer]), *node.shape[outer:])).node


class _Lowering:
    def __init__(self, order: list[g.Node]) -> None:
        self.parameters, self._facts = Parameters(), Facts(order)
        self.inputs: dict[g.Node, Proxy] = {}
        self.made: dict[g.Node, Proxy] = {}
        for node in order:
            with b.originating_in(node.origin):
                result = self._lowered(node)
                if node in self._facts.scores:
                    result = self._filled(node, result, -math.inf)
            is_own = all(result.node is not self.made[each].node for each in node.operands)
            if is_own and result.node.operands and (limits := self._limits(node)):
                result = Proxy(replace(result.node, limits=limits))
            self.made[node] = result

    def _limits(self, node: g.Node) -> tuple[g.Limit, ...]:
        """Dead elements whose value is counted on must be made like any others."""
        shape = capacity_of(node)
        return tuple(
            g.Limit(math.prod(shape[axis + 1 :]), shape[axis], self.parameters.slot(extent))
            for axis, extent in enumerate(node.extents)
            if extent.terms and axis in self._facts.varying[node] - self._facts.dead[node].keys()
        )

    def _lowered(self, node: g.Node) -> Proxy:
        shape = capacity_of(node)
        if isinstance(node, g.Input):
            return self._input(node)
        if 0 in shape:
            return empty(shape, node.dtype)
        operands = [self.made[each].node for each in node.operands]
        match node:
            case g.Iota():
                return self.parameters.value(node.index, node)
            case g.Read():
                at = [self._coordinate(node, axis) for axis in range(node.source.rank)]
                return b.read(self.made[node.source], shape, at)
            case g.Reduce() if node.source.extents[-1].terms:
                operands = [self._terms(node).node]
            case g.TopK() if node.source.extents[-1].terms:
                last = identity(Op.MAX if node.largest else Op.MIN, node.source.dtype)
                last = math.nan if last == math.inf else last  # it ranks above infinity
                operands = [self._filled(node.source, self.made[node.source], last).node]
            case g.Update() | g.Opaque():
                extents = (extent for each in (node, *node.operands) for extent in each.extents)
                if names := set().union(*map(dimensions_in, extents)):
                    raise NeedsSizes(names)
        result = g.with_operands(node, operands)
        is_static = not is_dynamic(*node.shape)
        return Proxy(result if is_static else replace(result, extents=extents_of(shape)))

    def _input(self, node: g.Input) -> Proxy:
        """Reads nothing past the live elements, where the caller's memory ends."""
        shape, outer = capacity_of(node), _outer_rank(node)
        whole = self.inputs[node] = Proxy(replace(node, extents=extents_of(shape)))
        if not outer or 0 in shape:
            return whole
        if node.mutable:
            raise NeedsSizes(set().union(*map(dimensions_in, node.extents)))
        row = flatten([axis.index for axis in node.axes[:outer]], node.shape[:outer])
        last = Index.of(math.prod(node.shape[:outer]) - 1)
        row_value, last_value = self.parameters.value(row, node), self.parameters.load(last)
        clamped = b.minimum(row_value.cast(DType.I32), last_value.cast(DType.I32))
        rows = b.reshape(whole, (-1, *shape[outer:]))
        return b.read(rows, shape, [clamped, *indices_of(shape)[outer:]])

    def _coordinate(self, node: g.Read, axis: int) -> Index | Proxy:
        given, extent = node.coordinates[axis], node.source.extents[axis]
        if isinstance(given, Index):
            return self.parameters.coordinate(given, node, extent.bounds[1])
        chosen = self.made[given]
        if extent.terms:
            live, chosen = self.parameters.load(extent), chosen.cast(DType.I64)
            chosen = b.where(chosen < 0, chosen + live, chosen)
            chosen = b.where((chosen >= 0) & (chosen < live), chosen, extent.bounds[1])  # a fault
        for place in sorted(self._facts.varying[given]):
            if given.extents[place].terms:
                chosen = b.where(self.parameters.alive(given, place), chosen, 0)
        return chosen

    def _terms(self, node: g.Reduce) -> Proxy:
        """What a reduction folds, with its identity in dead places."""
        source, neutral = node.source, identity(node.op, node.dtype)
        last = source.rank - 1

        def masked(part: g.Node) -> Proxy:
            is_neutral = self._facts.dead[part].get(last) == neutral
            return self.made[part] if is_neutral else self._filled(part, self.made[part], neutral)

        is_product = node.op is Op.ADD and isinstance(source, g.Map) and source.op is Op.MUL
        if is_product and all(last in self._facts.varying[each] for each in source.operands):
            # Each factor is masked alone, which leaves a contraction. Zero times NaN is NaN.
            left, right = map(masked, source.operands)
            return left * right
        return masked(source)

    def _filled(self, node: g.Node, values: Proxy, fill: float) -> Proxy:
        return b.where(self.parameters.alive(node, node.rank - 1), values, fill)
