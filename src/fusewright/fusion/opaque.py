"""Launches of users' own kernels, which nothing fuses into."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fusewright.fusion.buffer import Buffer, Role
from fusewright.graph import nodes as g


@dataclass(frozen=True)
class OpaqueGroup:
    routine: g.Routine
    inputs: tuple[Buffer, ...]
    results: tuple[Buffer, ...]
    origins: tuple[str, ...]
    holds: tuple[g.Opaque, ...] = field(default=(), compare=False)  # the results that are used

    @property
    def contents(self) -> dict[Buffer, g.Node | None]:
        return dict.fromkeys(self.results) | {self.results[n.place]: n for n in self.holds}

    def __str__(self) -> str:
        return f"{', '.join(map(repr, self.results))}: {self.routine.name}{list(self.inputs)}"


def opaque_group(
    nodes: Sequence[g.Opaque], operands: Sequence[g.Node], stored: Mapping[g.Node, Buffer]
) -> OpaqueGroup:
    """`nodes` are the results of one routine that the graph uses."""
    routine, origin = nodes[0].routine, nodes[0].origin
    used = {node.place: stored[node] for node in nodes}
    results = (
        used.get(place) or Buffer(f"{stored[nodes[0]]}.{place}", Role.TEMPORARY, *type_)
        for place, type_ in enumerate(routine.results)
    )
    inputs = (
        Buffer(f"{origin}.constant{place}", Role.CONSTANT, node.dtype, node.shape, node.value)
        if isinstance(node, g.Constant)
        else stored[node]
        for place, node in enumerate(operands)
    )
    return OpaqueGroup(routine, tuple(inputs), tuple(results), (origin,), tuple(nodes))
