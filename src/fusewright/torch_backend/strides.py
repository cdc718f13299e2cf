"""Gives each output the strides that it has in eager mode, which a decomposition may have lost."""

from __future__ import annotations

import operator
from collections import Counter
from typing import Any

import torch
from torch import fx
from torch._guards import TracingContext

from fusewright.frontend.aten.specs import examples_in, expression_of, measure, traced
from fusewright.torch_backend.kinds import base_of

_aten = torch.ops.aten


def _layout(value: torch.Tensor) -> list[tuple[int, int]]:
    """The extents and strides that matter, at the sizes that were traced."""
    sizes = examples_in(value)
    axes = zip(value.shape, value.stride(), strict=True)
    pairs = [[measure(expression_of(each), sizes) for each in axis] for axis in axes]
    return [(extent, stride) for extent, stride in pairs if extent > 1]


def _gaps(value: torch.Tensor) -> int | None:
    """How many elements would fit between its own, or None if those may overlap."""
    span = count = 1
    for extent, stride in sorted(_layout(value), key=lambda axis: axis[1]):
        if stride < span:
            return None
        span, count = span + (extent - 1) * stride, count * extent
    return span - count


def _name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def _changed_by(node: fx.Node) -> Any:
    """The node whose elements it changes in place, if any, other than by a plain copy."""
    name = _name(node)
    op = getattr(_aten, name, None) if name.endswith("_") and name != "copy_" else None
    moves = op and any(torch.Tag.inplace_view in getattr(op, n).tags for n in op.overloads())
    is_augmented = name.startswith("i") and node.target is getattr(operator, f"__{name}__", None)
    if (op and not moves) or is_augmented or name == "setitem" or node.kwargs.get("inplace"):
        return next(iter(node.args), None)
    return None


def keep_gaps(module: fx.GraphModule) -> None:
    """PyTorch's tracer closes a tensor's gaps at any change but `copy_`, so each becomes that."""

    def storage(node: object) -> int | None:
        value = node.meta.get("example_value") if isinstance(node, fx.Node) else None
        if isinstance(value, torch.Tensor) and value.layout is torch.strided:
            return int(value.untyped_storage()._cdata)
        return None

    graph = module.graph
    # An input's gaps come back by themselves, too late only for what reads its storage.
    is_read = any(_name(node).startswith("as_strided") for node in graph.nodes)
    made = (
        n for n in graph.nodes if "empty_strided" in _name(n) or (is_read and n.op == "placeholder")
    )
    spaced = {storage(n) for n in made if storage(n) and _gaps(n.meta["example_value"])}
    for node in [*graph.nodes] if spaced else ():
        if node.op.startswith("call_") and storage(target := _changed_by(node)) in spaced:
            with graph.inserting_before(node):
                copy = graph.call_method("clone", (target,))
            node.replace_input_with(target, copy)
            with graph.inserting_after(node):
                graph.call_method("copy_", (target, copy))
            node.replace_all_uses_with(target)
            module.recompile()


def keep_eager_strides(aten: fx.Graph, original: fx.Graph) -> list[fx.Node]:
    """Gives the nodes that stand for the outputs of `original`.

    In `aten`, the new values of mutated inputs come before those, and bases of views after them.
    """
    output, wanted = aten.output_node(), original.output_node().args[0]
    results = list(output.args[0])
    end = len(results) - TracingContext.get().fw_metadata.num_intermediate_bases
    places = range(end - len(wanted), end)
    bases = Counter(base_of(each) for each in results if isinstance(each, fx.Node))
    for place, eager_node in zip(places, wanted, strict=True):
        node = results[place] if place >= 0 else None
        if not (isinstance(node, fx.Node) and isinstance(eager_node, fx.Node)):
            continue
        value, like = traced(node), eager_node.meta.get("example_value")
        if not all(
            isinstance(x, torch.Tensor) and x.layout is torch.strided for x in (value, like)
        ):
            continue
        is_alias = bases[base_of(node)] > 1 or base_of(node).op != "call_function"
        now, eager = _layout(value), _layout(like)
        is_same_tensor = [n for n, _ in now] == [n for n, _ in eager] and value.ndim == like.ndim
        if now != eager and is_same_tensor and _gaps(like) == 0 and not is_alias:
            with aten.inserting_before(output):
                results[place] = _laid_out(aten, node, like)
    output.args = (tuple(results),)
    return [each for each in results[max(places.start, 0) :] if isinstance(each, fx.Node)]


def _call(graph: fx.Graph, op: Any, *given: Any, **named: Any) -> fx.Node:
    node = graph.call_function(op, given, named)
    node.meta["val"] = op(*fx.node.map_arg(given, traced), **named)
    return node


def _laid_out(graph: fx.Graph, node: fx.Node, like: torch.Tensor) -> fx.Node:
    """A copy in ordinary operators, so that it is right whoever runs it."""
    sizes = examples_in(like)
    order = sorted(range(like.ndim), key=lambda a: -measure(expression_of(like.stride(a)), sizes))
    node = _call(graph, _aten.permute.default, node, order)
    node = _call(graph, _aten.clone.default, node, memory_format=torch.contiguous_format)
    return _call(graph, _aten.permute.default, node, [*map(order.index, range(like.ndim))])
