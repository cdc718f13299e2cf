"""What fusion gives: the graph as groups, each of which becomes a kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from fusewright.core.extents import likely
from fusewright.errors import DeviceError
from fusewright.fusion import expr as e
from fusewright.fusion.algorithm import Algorithm
from fusewright.fusion.buffer import Buffer, Role
from fusewright.fusion.nest import Nest
from fusewright.fusion.orders import AxisOrder
from fusewright.fusion.repeats import RepeatedNest
from fusewright.graph import nodes as g

MOST_TENSOR_BYTES = 1 << 40


@dataclass(frozen=True, eq=False)
class Group:
    """One kernel's worth of the graph."""

    body: Nest | RepeatedNest
    buffer: Buffer
    origins: tuple[str, ...]
    reason: str  # why its result is stored
    holds: g.Node | None = None  # what its buffer has afterwards
    siblings: tuple[Group, ...] = ()  # those that the nest's other stores stand for
    beside: tuple[Group, ...] = ()  # other nests, which the same launch has blocks for
    order: AxisOrder | None = None  # in which the buffer holds that node, unless row-major

    @property
    def nest(self) -> Nest:
        """Over its buffers. That of the `algorithm` costs a repeated layer nothing."""
        return self.body.nest if isinstance(self.body, RepeatedNest) else self.body

    @cached_property
    def contents(self) -> dict[Buffer, g.Node | None]:
        """A buffer for each store."""
        nests = (self, *self.beside)
        return {each.buffer: each.holds for nest in nests for each in (nest, *nest.siblings)}

    @cached_property
    def operands(self) -> tuple[e.Source, ...]:
        """A buffer for each of the algorithm's slots."""
        body = self.body
        return body.operands if isinstance(body, RepeatedNest) else tuple(e.tensors(*body.roots))

    @cached_property
    def algorithm(self) -> Algorithm:
        body = self.body
        return (
            body.first.algorithm if isinstance(body, RepeatedNest) else Algorithm(body.abstracted())
        )

    def __str__(self) -> str:
        stored = ", ".join(each.buffer.name for each in (self, *self.siblings))
        return "\nbeside ".join([f"{stored}: {self.nest}  # {self.reason}", *map(str, self.beside)])


@dataclass(frozen=True)
class Fused:
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    groups: tuple[Group | OpaqueGroup, ...]

    def __str__(self) -> str:
        return "\n".join(map(str, self.groups))


def check_sizes(fused: Fused) -> None:
    """Refuses a tensor that no device could hold, whether or not the target is present."""
    named = {each: f"the input {each.name!r}" for each in fused.inputs}
    named |= {each: f"the output {each.name!r}" for each in fused.outputs}
    for group in fused.groups:
        if isinstance(group, Group) and group.buffer.role is Role.TEMPORARY:
            origins = group.origins
            named[group.buffer] = f"a result of node {origins[-1]!r}" if origins else "a temporary"
    for buffer, name in named.items():
        if likely(buffer.bytes) > MOST_TENSOR_BYTES:
            shape, size = [*map(likely, buffer.shape)], likely(buffer.bytes)
            raise DeviceError(
                f"{name} is {buffer.dtype}{shape} and needs {size:,} bytes, "
                "which is more memory than any device has; use smaller shapes"
            )


def conflict(first: Group | OpaqueGroup, second: Group | OpaqueGroup) -> bool:
    """Whether two groups must keep their order."""
    written, later = first.contents.keys(), second.contents.keys()
    return not (written.isdisjoint([*second.operands, *later]) and later.isdisjoint(first.operands))


def needed(
    groups: list[Group | OpaqueGroup], read: set[e.Source]
) -> tuple[Group | OpaqueGroup, ...]:
    kept: list[Group | OpaqueGroup] = []
    for group in reversed(groups):
        if not read.isdisjoint(group.contents):
            kept.append(group)
            read.update(group.operands)
    return tuple(reversed(kept))


@dataclass(frozen=True, eq=False)
class OpaqueGroup:
    routine: g.Routine
    operands: tuple[Buffer, ...]
    results: tuple[Buffer, ...]
    origins: tuple[str, ...]
    holds: tuple[g.Opaque, ...] = ()  # the results that are used

    @property
    def contents(self) -> dict[Buffer, g.Node | None]:
        return dict.fromkeys(self.results) | {self.results[n.place]: n for n in self.holds}

    def __str__(self) -> str:
        return f"{', '.join(map(repr, self.results))}: {self.routine.name}{list(self.operands)}"


def opaque_group(
    nodes: Sequence[g.Opaque], operands: Sequence[g.Node], stored: Mapping[g.Node, Buffer]
) -> OpaqueGroup:
    """`nodes` are the results of one routine that the graph uses."""
    routine, origin = nodes[0].routine, nodes[0].origin
    used = {place: stored[operands[place]] for place in range(routine.states)}
    used |= {node.place: stored[node] for node in nodes}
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
