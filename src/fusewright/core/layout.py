"""Layouts: functions from a coordinate to an offset, given as nested shapes and strides."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from fusewright.core.drawing import Drawable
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


def _nested_like(shape: Nested, leaves: Iterator[int]) -> Nested:
    if isinstance(shape, int):
        return next(leaves)
    return tuple(_nested_like(part, leaves) for part in shape)


def _checked(nested: Any) -> Nested:
    if isinstance(nested, tuple | list):
        return tuple(map(_checked, nested))
    try:
        return operator.index(nested)
    except TypeError:
        kind = type(nested).__name__
        raise KernelError(f"a layout is made of compile-time integers, not of {kind}") from None


def keeps_modes(coordinate: Any) -> bool:
    """Whether a coordinate has a `None`, and so names a slice."""
    if isinstance(coordinate, tuple):
        return any(map(keeps_modes, coordinate))
    return coordinate is None


@dataclass(frozen=True, init=False)
class Layout(Drawable):
    """As in CuTe, the first mode varies fastest, and a number stands for a nested coordinate.

    Without a stride it is compact. Coordinates may be integers, integer arrays or index
    expressions, and a `None` among them gives the layout of the modes that it stands for.
    """

    shape: Nested
    stride: Nested

    def __init__(self, shape: Nested, stride: Nested | None = None) -> None:
        shape = _checked(shape)
        extents = list(_leaves(shape))
        if stride is None:
            stride = _nested_like(shape, (math.prod(extents[:n]) for n in range(len(extents))))
        stride = _checked(stride)
        if not _congruent(shape, stride):
            raise KernelError(f"shape {shape} and stride {stride} are nested differently")
        if any(extent < 0 for extent in extents):
            raise KernelError(f"shape {shape} has a negative extent")
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "stride", stride)

    @cached_property
    def size(self) -> int:
        return math.prod(_leaves(self.shape))

    @property
    def cosize(self) -> int:
        """The length of the span of its offsets."""
        return self.size and 1 + sum((extent - 1) * abs(stride) for extent, stride in self.leaves)

    @cached_property
    def modes(self) -> tuple[Layout, ...]:
        if isinstance(self.shape, int) or isinstance(self.stride, int):
            return (self,)
        return tuple(map(Layout, self.shape, self.stride))

    @cached_property
    def leaves(self) -> tuple[tuple[int, int], ...]:
        """Each innermost mode's extent and stride."""
        return tuple(zip(_leaves(self.shape), _leaves(self.stride), strict=True))

    def __call__(self, *coordinate: Any) -> Any:
        position = coordinate[0] if len(coordinate) == 1 else coordinate
        kept, offset = self._cut(position)
        return make_layout(*kept) if keeps_modes(position) else offset

    def _cut(self, position: Any) -> tuple[list[Layout], Any]:
        if position is None:
            return [self], 0
        if not isinstance(position, tuple):
            *inner, (_, last_stride) = self.leaves or [(1, 0)]
            offset = 0
            for extent, stride in inner:
                offset, position = offset + position % extent * stride, position // extent
            return [], offset + position * last_stride
        if len(position) != len(self.modes):
            raise KernelError(f"{len(position)} coordinates do not fit the shape {self.shape}")
        cuts = [mode._cut(part) for mode, part in zip(self.modes, position, strict=True)]
        return [mode for kept, _ in cuts for mode in kept], sum(offset for _, offset in cuts)

    def with_strides(self, strides: Iterable[int]) -> Layout:
        """The same shape, with a new stride for each leaf."""
        return Layout(self.shape, _nested_like(self.shape, iter(strides)))

    def rearranged(self, change: Callable[[Layout], Layout]) -> Layout:
        return change(self)

    def __str__(self) -> str:
        return f"{self.shape}:{self.stride}".replace(" ", "")

    def __repr__(self) -> str:
        return f"Layout({self.shape}, {self.stride})"


def make_layout(*modes: Layout) -> Layout:
    """The layout whose modes these are."""
    return Layout(tuple(mode.shape for mode in modes), tuple(mode.stride for mode in modes))


def row_major(*shape: int) -> Layout:
    """The compact layout whose last mode varies fastest, as a NumPy array's does."""
    extents = Layout(shape).modes
    return Layout(
        shape, tuple(math.prod(mode.size for mode in extents[n + 1 :]) for n in range(len(shape)))
    )


def slice_and_offset(coordinate: Any, layout: Layout) -> tuple[Layout, Any]:
    """The modes at each `None` of a coordinate, and the offset of the rest of it."""
    kept, offset = layout._cut(coordinate)
    return make_layout(*kept), offset
