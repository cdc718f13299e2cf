"""How large a model may be. Each limit is well above what real models have."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto

from fusewright.core.extents import is_dynamic
from fusewright.errors import ModelError, UnsupportedError
from fusewright.graph.nodes import Constant, Node, Shape

MOST_NODES = 500_000  # with those of subgraphs, and those of a function once for each call
MOST_RANK = 16
MOST_ELEMENTS = 1 << 48  # of a result, which fusion may never store
MOST_FOLDED = 1 << 28  # elements of a value on the way to a shape
MOST_NESTING = 24  # subgraphs and calls within each other

_Name = tuple[str, str, str]  # a function's domain, name and overload


class _Size(NamedTuple):
    nodes: int
    nesting: int


def check_limits(model: ModelProto) -> None:
    """Looks at each node once, however often its function is called."""
    _Survey(model).graph(model.graph, 0)


def check_result(shape: Shape) -> None:
    check_rank(len(shape), "its result")
    if not is_dynamic(*shape) and math.prod(filter(None, shape)) > MOST_ELEMENTS:
        raise UnsupportedError(
            f"its result has the shape {list(shape)}, which no device has the memory for; "
            "use smaller shapes"
        )


def check_folded(nodes: Iterable[Node]) -> None:
    """For the nodes that are about to be evaluated on the host."""
    for node in nodes:
        if not isinstance(node, Constant) and node.size > MOST_FOLDED:
            raise UnsupportedError(
                f"it needs a value that is computed from {node.size:,} elements in "
                f"{node.origin!r}, and the limit is {MOST_FOLDED:,}; store that value as a constant"
            )


def check_rank(rank: int, subject: str) -> None:
    if rank > MOST_RANK:
        raise UnsupportedError(
            f"{subject} has rank {rank:,}, and the limit is {MOST_RANK}; merge some of its axes"
        )


def too_deep() -> UnsupportedError:
    return UnsupportedError(
        f"the model's subgraphs and functions are nested more than {MOST_NESTING} deep, which "
        "is the limit; inline its functions, or flatten its branches"
    )


def _checked(size: _Size, depth: int) -> _Size:
    if size.nodes > MOST_NODES:
        raise UnsupportedError(
            f"the model has at least {size.nodes:,} nodes, counting those in its subgraphs and "
            f"calls, and the limit is {MOST_NODES:,}; split it, or export one step of its loop"
        )
    if depth + size.nesting > MOST_NESTING:
        raise too_deep()
    return size


def _subgraphs(attributes: Iterable[AttributeProto]) -> Iterator[GraphProto]:
    for attribute in attributes:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


class _Survey:
    def __init__(self, model: ModelProto) -> None:
        self._functions = {
            (each.domain, each.name, each.overload): each for each in model.functions
        }
        self._sizes: dict[_Name, _Size] = {}
        self._callers: list[_Name] = []

    def graph(self, graph: GraphProto, depth: int) -> _Size:
        size = self._body(graph.node, depth)
        for value in (*graph.input, *graph.output):
            check_rank(len(value.type.tensor_type.shape.dim), repr(value.name))
        for weight in graph.initializer:
            check_rank(len(weight.dims), repr(weight.name))
        return size

    def _body(self, nodes: Sequence[NodeProto], depth: int) -> _Size:
        size = _checked(_Size(len(nodes), 0), depth)
        for node in nodes:
            inner = [self.graph(each, depth + 1) for each in _subgraphs(node.attribute)]
            if self._functions and (name := _name_of(node)) in self._functions:
                inner.append(self._function(name, depth + 1))
            for each in inner:
                total = _Size(size.nodes + each.nodes, max(size.nesting, each.nesting + 1))
                size = _checked(total, depth)
        return size

    def _function(self, name: _Name, depth: int) -> _Size:
        if name in self._callers:
            cycle = [*self._callers[self._callers.index(name) :], name]
            raise ModelError(
                f"a function calls itself, which ONNX forbids: "
                f"{' -> '.join(repr(each[1]) for each in cycle)}; write it as a Loop"
            )
        if name not in self._sizes:
            self._callers.append(name)
            function = self._functions[name]
            parts = [self._body(function.node, depth)]
            parts += (self.graph(each, depth) for each in _subgraphs(function.attribute_proto))
            self._sizes[name] = _Size(sum(p.nodes for p in parts), max(p.nesting for p in parts))
            self._callers.pop()
        return self._sizes[name]


def _name_of(node: NodeProto) -> _Name:
    return node.domain, node.op_type, node.overload
