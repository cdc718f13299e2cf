"""What fusion gives: the graph as groups, each of which becomes a kernel."""

from __future__ import annotations

from dataclasses import dataclass, field

from fusewright.errors import DeviceError
from fusewright.fusion import expr as e
from fusewright.fusion.buffer import Buffer, Role
from fusewright.fusion.nest import Nest
from fusewright.fusion.opaque import OpaqueGroup
from fusewright.graph import nodes as g

MOST_TENSOR_BYTES = 1 << 40


@dataclass(frozen=True)
class Group:
    """One kernel's worth of the graph."""

    nest: Nest
    buffer: Buffer
    origins: tuple[str, ...]
    reason: str  # why its result is stored
    limits: tuple[g.Limit, ...] = ()
    holds: g.Node | None = field(default=None, compare=False)  # what its buffer has afterwards

    @property
    def contents(self) -> dict[Buffer, g.Node | None]:
        return {self.buffer: self.holds}

    def __str__(self) -> str:
        return f"{self.buffer}: {self.nest}  # {self.reason}"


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
        if buffer.bytes > MOST_TENSOR_BYTES:
            raise DeviceError(
                f"{name} is {buffer.dtype}{list(buffer.shape)} and needs {buffer.bytes:,} bytes, "
                "which is more memory than any device has; use smaller shapes"
            )


def needed(
    groups: list[Group | OpaqueGroup], read: set[e.Tensor]
) -> tuple[Group | OpaqueGroup, ...]:
    kept: list[Group | OpaqueGroup] = []
    for group in reversed(groups):
        if isinstance(group, OpaqueGroup):
            if not read.isdisjoint(group.results):
                kept.append(group)
                read.update(group.inputs)
        elif group.buffer in read:
            kept.append(group)
            read.update(e.tensors(*group.nest.roots))
    return tuple(reversed(kept))
