"""Swizzles: permutations of offsets that spread a tile's columns over shared memory's banks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fusewright.core.drawing import Drawable
from fusewright.core.index import Atom, Axis, Index, Substitution
from fusewright.core.layout import Layout, Nested, keeps_modes
from fusewright.errors import KernelError


@dataclass(frozen=True, eq=False)
class Xor(Atom):
    """Of two indices that are not negative."""

    a: Index
    b: Index

    @property
    def bounds(self) -> tuple[int, int]:
        return 0, (1 << max(self.a.bounds[1], self.b.bounds[1]).bit_length()) - 1

    @property
    def free(self) -> frozenset[Axis]:
        return self.a.free | self.b.free

    @property
    def is_plain(self) -> bool:
        return self.a.is_plain and self.b.is_plain

    def substituted(self, substitution: Substitution) -> Index:
        result: Index = xor(substitution.index(self.a), substitution.index(self.b))
        return result

    def __str__(self) -> str:
        return f"({self.a} ^ {self.b})"


def xor(a: Any, b: Any) -> Any:
    if not isinstance(a, Index):
        return a ^ b
    if not a.terms and not b.terms:
        return Index.of(a.constant ^ b.constant)
    return a + b if Index.of(0) in (a, b) else Xor(a, b).index


def swizzled(offset: Any, swizzles: Sequence[Swizzle]) -> Any:
    """An integer, an array or an index under swizzles of which none flips a bit that one reads."""
    if not (active := [each for each in swizzles if each.bits]):
        return offset
    low, high = min(s.flipped for s in active), max(s.flipped << s.bits for s in active)
    flips = (offset // s.read % (1 << s.bits) * (s.flipped // low) for s in active)
    field = xor(offset % high // low, functools.reduce(xor, flips))
    return offset // high * high + field * low + offset % low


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

    @property
    def flipped(self) -> int:
        """The worth of the lowest bit that it flips."""
        return 1 << self.base + max(-self.shift, 0)

    @property
    def read(self) -> int:
        return 1 << self.base + max(self.shift, 0)

    def __call__(self, offset: Any) -> Any:
        return swizzled(offset, [self])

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
