"""Cuts a traced program into compiled regions, between the nodes that PyTorch runs.

Those keep their order, so collectives and random numbers do too. Each region is as late as it can
be, and holds all that the next of them needs. A view is made anew wherever it is used: within a
region it is index arithmetic, and outside it is PyTorch's own, so it aliases as it should.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, cast

import sympy
import torch
from torch import fx

from fusewright.frontend.aten.model import AtenModel
from fusewright.frontend.aten.specs import expression_of, is_number, symbols_in, traced
from fusewright.torch_backend.kinds import (
    Kinds,
    device_of,
    is_view,
    launches_a_kernel,
    tensor_inputs,
)
from fusewright.torch_backend.refusals import Refusals
from fusewright.torch_backend.region import Region

_aten = torch.ops.aten


def partitioned(
    module: fx.GraphModule, returned: Iterable[fx.Node], refusals: Refusals, *, tune: bool
) -> fx.GraphModule:
    """The caller sees the strides of what is `returned`."""
    for node in module.graph.find_nodes(
        op="call_function", target=_aten._assert_tensor_metadata.default
    ):
        module.graph.erase_node(node)  # tracing has checked it
    kinds = Kinds(module.graph, returned)
    refusals.report(kinds.refused)
    return fx.GraphModule(module, _Cutter(module.graph, kinds, refusals, tune).outer)


class _Cutter:
    def __init__(self, graph: fx.Graph, kinds: Kinds, refusals: Refusals, tune: bool) -> None:
        self._tune = tune
        self.outer, self._kinds, self._refusals = fx.Graph(), kinds, refusals
        self._order = {node: place for place, node in enumerate(graph.nodes)}
        self._made: dict[fx.Node, fx.Node] = {}  # in the outer graph
        self._symbols: dict[sympy.Symbol, Callable[[], fx.Node]] = {}
        anchors = [node for node in graph.nodes if self._is_anchor(node)]
        self._live = set(anchors)
        for node in reversed(graph.nodes):
            if node in self._live:
                self._live.update(self._operands(node))
        for node in anchors:
            self._compute(self._awaited(node))
            self._note_symbols(traced(node), self._copied(node))
            if launches_a_kernel(node) and "_all_bases" in node.kwargs:
                self._write_in_place(node)

    def _write_in_place(self, launch: fx.Node) -> None:
        """PyTorch copies what a kernel stores to, which is needless for a result it alone uses."""
        bases = enumerate(cast(list[fx.Node], launch.kwargs["_all_bases"]))
        copied = tuple(n for n, base in bases if not self._is_only_for(base, launch))
        self._made[launch].update_kwarg("_only_clone_these_bases", copied)

    def _is_only_for(self, node: fx.Node, launch: fx.Node) -> bool:
        is_fresh = node in self._kinds.compiled and not is_view(node)
        is_read = node in cast(list[fx.Node], launch.kwargs["read"])
        return is_fresh and not is_read and self._live.intersection(node.users) == {launch}

    def _is_anchor(self, node: fx.Node) -> bool:
        is_measure = getattr(node.target, "_opname", "sym_").startswith(("sym_", "__"))
        is_arithmetic = node.op == "call_function" and is_number(node) and is_measure
        is_result = node.target is operator.getitem  # of an operator that gives numbers too
        return node not in self._kinds.compiled and (is_result or not is_arithmetic)

    def _operands(self, node: fx.Node) -> list[fx.Node]:
        is_inside = node in self._kinds.compiled and not is_view(node)
        return tensor_inputs(node) if is_inside else node.all_input_nodes

    def _awaited(self, node: fx.Node) -> list[fx.Node]:
        """What regions have yet to compute before PyTorch can run a node."""
        found = []
        for each in node.all_input_nodes:
            if each not in self._made:
                is_computed = each in self._kinds.compiled and not is_view(each)
                found += [each] if is_computed else self._awaited(each)
        return found

    def _copied(self, node: fx.Node) -> fx.Node:
        if node not in self._made:
            self._made[node] = self.outer.node_copy(node, self._copied)
        return self._made[node]

    def _compute(self, wanted: Iterable[fx.Node]) -> None:
        wanted = list(dict.fromkeys(wanted))
        for device in dict.fromkeys(map(device_of, wanted)):
            if own := [n for n in wanted if device_of(n) == device and n not in self._made]:
                self._add_region(own, device)

    def _is_repeated(self, node: fx.Node) -> bool:
        """Whether each region that needs it makes its own."""
        return node in self._kinds.portable or (node in self._kinds.compiled and is_view(node))

    def _add_region(self, wanted: list[fx.Node], device: torch.device) -> None:
        inside, inputs, pending = set[fx.Node](), set[fx.Node](), list(wanted)
        while pending:
            node = pending.pop()
            is_new = node in self._kinds.compiled and node not in self._made
            if not (self._is_repeated(node) or (is_new and device_of(node) == device)):
                inputs.add(node)
            elif node not in inside:
                inside.add(node)
                pending += tensor_inputs(node)
                if not self._is_repeated(node):
                    pending += (user for user in node.users if user.target is operator.getitem)
        self._compute(node for node in inputs if node not in self._made)  # on other devices
        shared = (n for n in inside if not self._is_repeated(n) and self._escapes(n, inside))
        parts = (inputs, inside, {*wanted, *shared})
        model = AtenModel(*(sorted(each, key=self._order.__getitem__) for each in parts))
        region = Region(model, device, self._refusals, self._tune)
        arguments = [self._made[node] for node in model.inputs]
        arguments += (self._symbols[symbol]() for symbol in region.symbols)
        results = self.outer.call_function(region.function(), tuple(arguments))
        for place, node in enumerate(model.outputs):
            self._made[node] = self.outer.call_function(operator.getitem, (results, place))

    def _escapes(self, node: fx.Node, inside: set[fx.Node]) -> bool:
        return any(
            user not in inside or (is_view(user) and self._escapes(user, inside))
            for user in node.users
            if user in self._live
        )

    def _note_symbols(self, value: Any, node: fx.Node) -> None:
        """Remembers where the outer graph can find each size."""
        call = self.outer.call_function
        if isinstance(value, torch.SymInt):
            self._note(value, lambda: node)
        elif isinstance(value, torch.Tensor) and value.layout is torch.strided:
            for axis in range(value.ndim):
                self._note(value.shape[axis], partial(call, _aten.sym_size.int, (node, axis)))
                self._note(value.stride(axis), partial(call, _aten.sym_stride.int, (node, axis)))

    def _note(self, size: Any, find: Callable[[], fx.Node]) -> None:
        expression, call = expression_of(size), self.outer.call_function
        for symbol in symbols_in(expression) - self._symbols.keys():
            factor = expression.coeff(symbol)
            rest = expression - factor * symbol
            if expression == symbol:
                self._symbols[symbol] = find
            elif factor.is_Integer and factor and rest.is_Integer:
                solve = partial(_solved, call, find, int(factor), int(rest))
                self._symbols[symbol] = solve


def _solved(
    call: Callable[..., fx.Node], find: Callable[[], fx.Node], factor: int, rest: int
) -> fx.Node:
    return call(operator.floordiv, (call(operator.sub, (find(), rest)), factor))
