"""A plan: the launches that compute a graph, and the buffers between them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fusewright.fusion.buffer import Buffer
from fusewright.kernel.arguments import Collective
from fusewright.kernel.ir import Kernel, Scalar


@dataclass(frozen=True, eq=False)
class Launch:
    """Launches of the same loop nest share one `Kernel` object."""

    kernel: Kernel
    arguments: tuple[Buffer, ...]  # one for each parameter
    origins: tuple[str, ...] = ()  # the model's nodes that it computes
    traffic: int = 0  # the bytes that it must read and write, each counted once
    config: str = ""  # of its schedule, as text
    scalars: tuple[Scalar, ...] = ()  # of the plan's, one for each of the kernel's
    blocks: Scalar | None = None  # of the plan's, an int32 that takes the place of the kernel's
    checked: tuple[str, ...] = ()  # the accesses that its fault flag numbers, from 1
    others: tuple[Launch, ...] = ()  # variants that do the same, and are quicker at other sizes
    choice: Scalar | None = None  # of the plan's: the place among `variants` of the one to run
    collective: Collective | None = None  # the ranks run it, and the kernel is only its signature

    @property
    def variants(self) -> tuple[Launch, ...]:
        return self, *self.others


@dataclass(frozen=True, eq=False)
class Plan:
    """A run supplies an address for each output and then each input, and its scalars.

    Outputs come first because they move most often, so comparing two runs' addresses ends early.
    """

    inputs: tuple[Buffer, ...]  # unused ones too
    outputs: tuple[Buffer, ...]  # no launch writes an empty one
    setup: tuple[Launch, ...]  # run once, at load: each writes a PACKED buffer from CONSTANT ones
    launches: tuple[Launch, ...]
    scalars: tuple[Scalar, ...] = ()  # that launches take by value

    @property
    def variants(self) -> list[Launch]:
        """All that any run may launch."""
        return [each for launch in self.launches for each in launch.variants]

    def chosen(self, scalars: Sequence[Any]) -> list[Launch]:
        """What a run with these scalars launches."""
        values = dict(zip(self.scalars, scalars, strict=True))
        return [x.variants[values[x.choice]] if x.choice else x for x in self.launches]

    @property
    def has_extents(self) -> bool:
        """Whether its scalars follow from a run's sizes, and not from a caller's arguments."""
        return any(each.extent is not None for each in self.scalars)

    def __str__(self) -> str:
        return "\n".join(
            f"{'collective' if launch.collective else when} {launch.kernel.name}"
            f"({', '.join(map(repr, launch.arguments))})"
            for when, launches in (("at load", self.setup), ("launch", self.launches))
            for launch in launches
        )
