"""Swizzles: permutations of offsets that spread a tile's columns over shared memory's banks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fusewright.core.drawing import Drawable
from fusewright.core.layout import Layout, Nested, keeps_modes
from fusewright.errors import KernelError


@dataclass(frozen=True)
class Swizzle:
    """Flips the `bits` bits above the lowest `base` by those that lie `shift` higher.

    With a negative shift, the higher bits are flipped by the lower. It is its own inverse.
    """

    bits: int
    base: int
    shift: int

    def __post_init__(self) -> None:
        if self.bits < 0 or self.base < 0 or abs(self.shift) < self.bits:
            raise KernelError(f"{self} needs bits >= 0, base >= 0 and abs(shift) >= bits")

    @property
    def period(self) -> int:
        """It permutes each aligned run of so many offsets alike."""
        return 1 << self.base + abs(self.shift) + self.bits

    def __call__(self, offset: Any) -> Any:
        mask = (1 << self.bits) - 1 << self.base
        if self.shift < 0:
            return offset ^ (offset & mask) << -self.shift
        return offset ^ offset >> self.shift & mask

    def __str__(self) -> str:
        return f"Swizzle({self.bits},{self.base},{self.shift})"


@dataclass(frozen=True)
class SwizzledLayout(Drawable):
    """`swizzle(layout(coordinate))`, which `composition` makes."""

    swizzle: Swizzle
    layout: Layout

    @property
    def shape(self) -> Nested:
        return self.layout.shape

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def cosize(self) -> int:
        """The layout's, rounded up to a run that the swizzle keeps to itself."""
        swizzle = self.swizzle
        run = swizzle.period if swizzle.shift < 0 else 1 << swizzle.base + swizzle.bits
        return -(-self.layout.cosize // run) * run

    @property
    def modes(self) -> tuple[Layout, ...]:
        return self.layout.modes

    def __call__(self, *coordinate: Any) -> Any:
        if keeps_modes(coordinate):
            raise KernelError("a slice of a swizzled layout depends on its offset: slice a tensor")
        return self.swizzle(self.layout(*coordinate))

    def rearranged(self, change: Callable[[Layout], Layout]) -> SwizzledLayout:
        return SwizzledLayout(self.swizzle, change(self.layout))

    def __str__(self) -> str:
        return f"{self.swizzle} o {self.layout}"
