"""Rebuilds a graph in the types that were chosen for it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.core.scalar import COMPARISONS, Op
from fusewright.errors import InputError
from fusewright.graph import nodes as g
from fusewright.graph.precision.choice import Choice
from fusewright.graph.precision.products import with_scales_outside
from fusewright.graph.precision.ranges import is_exact_cast

_PRECISIONS = {"f16": DType.F16, "bf16": DType.BF16}


class Narrower:
    """Gives graphs with the same inputs and outputs, which share their converted weights."""

    def __init__(self, precision: str) -> None:
        if not isinstance(precision, str) or precision not in _PRECISIONS:
            known = '"f16" or "bf16", or else "tf32"'
            cure = "; `fw.quantize` makes such a model" * (str(precision) in ("int8", "fp8"))
            raise InputError(f"the precision must be {known}, not {precision!r}{cure}")
        self._dtype = _PRECISIONS[precision]
        self._weights: dict[int, tuple[weakref.ref[Array], Array]] = {}

    def __call__(self, graph: g.Graph) -> g.Graph:
        self._weights = {key: kept for key, kept in self._weights.items() if kept[0]() is not None}
        return _Rebuilder(graph.rewritten(with_scales_outside), self._dtype, self.converted).graph

    def converted(self, values: Array) -> Array:
        """A finite mask stays finite."""
        if id(values) not in self._weights:
            lowest = -self._dtype.largest_finite
            clamped = values
            if not values.min(initial=0) >= lowest:
                clamped = np.where(np.isneginf(values), values, np.maximum(values, lowest))
            self._weights[id(values)] = weakref.ref(values), clamped.astype(self._dtype.numpy)
        return self._weights[id(values)][1]


class _Rebuilder:
    """Makes up to two versions of each node. Those that no output needs fall away."""

    def __init__(self, graph: g.Graph, dtype: DType, convert: Callable[[Array], Array]) -> None:
        order = g.in_order(graph.roots)
        choice = self._choice = Choice(order, dtype)
        self._dtype, self._convert = dtype, convert
        self._wide: dict[g.Node, g.Node] = {}  # in the node's own type
        self._narrow: dict[g.Node, g.Node] = {}
        unrounded: dict[g.Node, g.Node] = {}
        for node in order:
            self._wide[node] = self._in_own_type(node)
            if node in choice.rounded:
                unrounded[node] = self._wide[node]
            if node in choice.narrow or node in choice.lossless or node in choice.wanted:
                self._narrow[node] = self._narrowed(node)
            if node in choice.narrow:
                self._wide[node] = g.converted(self._narrow[node], DType.F32)
        results = self._wide | unrounded
        self.graph = graph.rebuilt(results)

    def _in_own_type(self, node: g.Node) -> g.Node:
        orders = isinstance(node, g.TopK) or (isinstance(node, g.Map) and node.op in COMPARISONS)
        if orders and self._choice.has_narrow_operands(node):
            return g.with_operands(node, self._narrow_operands(node))
        return g.with_operands(node, [self._wide[each] for each in node.operands])

    def _narrow_operands(self, node: g.Node) -> list[g.Node]:
        return [(self._narrow if n.dtype is DType.F32 else self._wide)[n] for n in node.operands]

    def _narrowed(self, node: g.Node) -> g.Node:
        choice = self._choice
        if isinstance(node, g.Constant):
            return replace(node, dtype=self._dtype, value=self._convert(node.value))
        if isinstance(node, g.Map) and node.op is Op.CAST:
            (source,) = self._narrow_operands(node)
            if source.dtype is self._dtype:
                return source
        is_computed_narrow = node in choice.narrow and node not in choice.rounded
        if is_computed_narrow or is_exact_cast(node) or choice.only_moves(node):
            return replace(g.with_operands(node, self._narrow_operands(node)), dtype=self._dtype)
        return g.converted(self._wide[node], self._dtype)
