"""Which of a nest's results each block and each thread makes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from fusewright.core.extents import divides
from fusewright.core.index import Axis, Index, unflatten
from fusewright.fusion.window import SlidingWindow
from fusewright.schedule.spans import ceiling


@dataclass(frozen=True)
class AxisTiling:
    """A block has `tile` results along an axis, `spacing` apart, and a thread `own` of those."""

    axis: Axis
    tile: int
    own: int
    spacing: int

    @cached_property
    def local(self) -> Axis:
        """A result's place in its block."""
        return Axis.of(f"local_{self.axis}", self.tile)

    @cached_property
    def block(self) -> Axis:
        count = ceiling(ceiling(self.axis.size, self.spacing), self.tile) * self.spacing
        return Axis.of(f"block_{self.axis}", count)

    @property
    def origin(self) -> Index:
        block, spacing = self.block.index, self.spacing
        return block // spacing * (self.tile * spacing) + block % spacing

    @property
    def threads(self) -> int:
        return self.tile // self.own

    @property
    def is_whole(self) -> bool:
        """Whether a thread has all of its results, or none."""
        return self.spacing == 1 and divides(self.own, self.axis.size)


@dataclass(frozen=True)
class BlockTiling:
    """A thread has a run of results along one axis, and vectors of `width` along the last."""

    axes: tuple[AxisTiling, ...]
    along: AxisTiling
    width: int

    @property
    def last(self) -> AxisTiling:
        return self.axes[-1]

    @property
    def workers(self) -> int:
        """The threads that make results."""
        return math.prod(each.threads for each in self.axes)

    @property
    def steps(self) -> range:
        """Where each of a thread's vectors lies in its run."""
        return range(0, self.along.own, self.width if self.along is self.last else 1)

    def firsts(self, thread: Index) -> dict[Axis, Index]:
        """A thread's first result in its block. Runs lie far apart, so they count the slowest."""
        order = sorted(self.axes, key=lambda each: each is not self.along or each is self.last)
        numbers = unflatten(thread, [each.threads for each in order])
        return {each.local: n * each.own for each, n in zip(order, numbers, strict=True)}


def spacing_of(axis: Axis, axes: Sequence[Axis], windows: Sequence[SlidingWindow]) -> int:
    """Results a dilation apart share their taps, but along the last axis neighbours come first."""
    dilations = (x.dilation for each in windows for x in each.slides if x.axis is axis)
    return 1 if axis is axes[-1] else math.gcd(*dilations) or 1
