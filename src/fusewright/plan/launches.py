"""A plan: the launches that compute a graph, and the buffers between them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from fusewright.fusion.buffer import Buffer
from fusewright.graph.nodes import Limit
from fusewright.kernel.ir import Kernel


@dataclass(frozen=True, eq=False)
class Launch:
    """Launches of the same loop nest share one `Kernel` object."""

    kernel: Kernel
    arguments: tuple[Buffer, ...]  # one for each parameter
    origins: tuple[str, ...] = ()  # the model's nodes that it computes
    traffic: int = 0  # the bytes that it must read and write, each counted once
    config: str = ""  # of its schedule, as text


@dataclass(frozen=True, eq=False)
class Plan:
    inputs: tuple[Buffer, ...]  # unused ones too
    outputs: tuple[Buffer, ...]  # no launch writes an empty one
    setup: tuple[Launch, ...]  # run once, at load: each writes a PACKED buffer from CONSTANT ones
    launches: tuple[Launch, ...]
    limits: Mapping[Buffer, tuple[Limit, ...]] = field(default_factory=dict)  # of what is written

    def __str__(self) -> str:
        return "\n".join(
            f"{when} {launch.kernel.name}({', '.join(map(repr, launch.arguments))})"
            for when, launches in (("at load", self.setup), ("launch", self.launches))
            for launch in launches
        )
