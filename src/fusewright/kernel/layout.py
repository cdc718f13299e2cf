"""Layouts: functions from a coordinate to an offset, given as nested shapes and strides."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from fusewright.errors import KernelError

Nested: TypeAlias = "int | tuple[Nested, ...]"


def _leaves(nested: Nested) -> Iterator[int]:
    if isinstance(nested, int):
        yield nested
    else:
        for part in nested:
            yield from _leaves(part)


def _congruent(a: Nested, b: Nested) -> bool:
    if isinstance(a, int) or isinstance(b, int):
        return isinstance(a, int) and isinstance(b, int)
    return len(a) == len(b) and all(map(_congruent, a, b))


@dataclass(frozen=True)
class Layout:
    """As in CuTe, the first mode varies fastest, and a number stands for a nested coordinate.

    Coordinates may be integers, integer arrays or index expressions.
    """

    shape: Nested
    stride: Nested

    def __post_init__(self) -> None:
        if not _congruent(self.shape, self.stride):
            raise KernelError(f"shape {self.shape} and stride {self.stride} are nested differently")

    @property
    def size(self) -> int:
        return math.prod(_leaves(self.shape))

    @property
    def cosize(self) -> int:
        """One more than the largest offset."""
        return 1 + sum((extent - 1) * stride for extent, stride in self._flat())

    @property
    def modes(self) -> tuple[Layout, ...]:
        if isinstance(self.shape, int) or isinstance(self.stride, int):
            return (self,)
        return tuple(map(Layout, self.shape, self.stride))

    def __call__(self, *coordinate: Any) -> Any:
        position = coordinate[0] if len(coordinate) == 1 else coordinate
        if isinstance(position, tuple):
            return sum(mode(part) for mode, part in zip(self.modes, position, strict=True))
        *inner, (_, last_stride) = self._flat()
        offset = 0
        for extent, stride in inner:
            offset, position = offset + position % extent * stride, position // extent
        return offset + position * last_stride

    def right_inverse(self) -> Layout:
        """The longest layout `r` for which `self(r(i)) == i`."""
        places, place = [], 1
        for extent, stride in self._flat():
            places.append((stride, extent, place))
            place *= extent
        shape, strides, reached = [], [], 1
        for stride, extent, place in sorted(places):
            if stride == reached and extent > 1:
                shape.append(extent)
                strides.append(place)
                reached *= extent
        return Layout(tuple(shape), tuple(strides)) if shape else Layout(1, 0)

    def _flat(self) -> list[tuple[int, int]]:
        return list(zip(_leaves(self.shape), _leaves(self.stride), strict=True))

    def __str__(self) -> str:
        return f"{self.shape}:{self.stride}".replace(" ", "")
