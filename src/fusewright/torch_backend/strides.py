"""Gives each output the strides that it has in eager mode, which a decomposition may have lost."""

from __future__ import annotations

from collections import Counter

import torch
from torch import fx

from fusewright.frontend.aten.specs import examples_in, expression_of, measure, traced
from fusewright.torch_backend.kinds import base_of


def _layout(value: torch.Tensor) -> list[tuple[int, int]]:
    """The extents and strides that matter, at the sizes that were traced."""
    sizes = examples_in(value)
    axes = zip(value.shape, value.stride(), strict=True)
    pairs = [[measure(expression_of(each), sizes) for each in axis] for axis in axes]
    return [(extent, stride) for extent, stride in pairs if extent > 1]


def _is_dense(layout: list[tuple[int, int]]) -> bool:
    expected = 1
    for extent, stride in sorted(layout, key=lambda axis: axis[1]):
        if stride != expected:
            return False
        expected *= extent
    return True


def keep_eager_strides(aten: fx.Graph, original: fx.Graph) -> None:
    """The new values of mutated inputs come first in `aten`, and then the outputs of `original`."""
    output = aten.output_node()
    results = list(output.args[0])
    bases = Counter(base_of(each) for each in results if isinstance(each, fx.Node))
    for place, wanted in enumerate(reversed(original.output_node().args[0]), 1):
        node = results[-place] if place <= len(results) else None
        if not (isinstance(node, fx.Node) and isinstance(wanted, fx.Node)):
            continue
        pair = traced(node), wanted.meta.get("example_value")
        if not all(isinstance(x, torch.Tensor) and x.layout is torch.strided for x in pair):
            continue
        is_alias = bases[base_of(node)] > 1 or base_of(node).op != "call_function"
        now, eager = map(_layout, pair)
        is_same_tensor = [n for n, _ in now] == [n for n, _ in eager] and pair[0].ndim == pair[
            1
        ].ndim
        if now != eager and is_same_tensor and _is_dense(eager) and not is_alias:
            with aten.inserting_before(output):
                results[-place] = _laid_out(aten, node, pair[1])
    output.args = (tuple(results),)


def _laid_out(graph: fx.Graph, node: fx.Node, like: torch.Tensor) -> fx.Node:
    """A copy in ordinary operators, so that it is right whoever runs it."""
    sizes, aten = examples_in(like), torch.ops.aten
    order = sorted(range(like.ndim), key=lambda a: -measure(expression_of(like.stride(a)), sizes))
    steps = [
        (aten.permute.default, [order], {}),
        (aten.clone.default, [], {"memory_format": torch.contiguous_format}),
        (aten.permute.default, [[*map(order.index, range(like.ndim))]], {}),
    ]
    for op, given, named in steps:
        value = op(traced(node), *given, **named)
        node = graph.call_function(op, (node, *given), named)
        node.meta["val"] = value
    return node
