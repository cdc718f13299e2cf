"""Builds a layer once, and copies its nodes for each layer like it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from fusewright.core.dtypes import Array
from fusewright.graph.builder.tensor import Proxy
from fusewright.graph.nodes import Constant, Input, Node, Opaque, in_order


class Template:
    """`results` as they were built from `stand_ins`, from the `shared` tensors, and from `weights`.

    Each of those arrays became a constant, and nothing looked at its values.
    """

    def __init__(
        self,
        stand_ins: Sequence[Node],
        results: Sequence[Proxy],
        shared: Sequence[Proxy] = (),
        weights: Sequence[Array] = (),
    ) -> None:
        self._given, self._results = stand_ins, [each.node for each in results]
        self._shared = {each.node: each.node for each in shared}
        self._order = in_order(self._results, without={*self._given, *self._shared})
        places = {id(array): place for place, array in enumerate(weights)}
        constants = (node for node in self._order if isinstance(node, Constant))
        self._weights: dict[Node, int] = {
            node: places[id(node.value)] for node in constants if id(node.value) in places
        }
        assert set(self._weights.values()) == set(places.values()), "a weight was copied"
        self._routines = {node.routine for node in self._order if isinstance(node, Opaque)}
        self.has_routines = bool(self._routines)
        self._holders = {node: _fields_with_nodes(node) for node in self._order}
        for node in self._order:
            _ = node.shape, node.axes  # so that each copy has them

    def copy(
        self, prefix: str, given: Sequence[Proxy], weights: Sequence[Array] = ()
    ) -> list[Proxy]:
        """Its nodes' origins start with `prefix`."""
        launches = {each: replace(each) for each in self._routines}  # a routine is one launch
        made = self._shared | dict(zip(self._given, (each.node for each in given), strict=True))
        for node in self._order:
            # A constructor would take as long as building it, as all that it caches is lost.
            fresh = made[node] = object.__new__(type(node))
            fields = vars(fresh)
            fields.update(vars(node), origin=prefix + node.origin)
            for name in self._holders[node]:
                fields[name] = _moved(fields[name], made)
            if node in self._weights:
                fields["value"] = weights[self._weights[node]]
            elif isinstance(node, Opaque):
                fields["routine"] = launches[node.routine]
        return [Proxy(made[node]) for node in self._results]


def input_like(node: Node) -> Node:
    return Input(node.dtype, node.extents, "", "", isinstance(node, Input) and node.mutable)


def _fields_with_nodes(node: Node) -> list[str]:
    return [
        name
        for name, value in vars(node).items()
        if any(isinstance(x, Node) for x in (value if isinstance(value, tuple) else (value,)))
    ]


def _moved(value: Any, made: Mapping[Node, Node]) -> Any:
    return tuple(map(made.get, value, value)) if isinstance(value, tuple) else made[value]
