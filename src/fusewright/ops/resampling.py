"""Resizing, one axis at a time. Coordinates are floats that count elements of the input."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusewright.core.dtypes import DType
from fusewright.core.extents import is_dynamic
from fusewright.core.scalar import Op
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy
from fusewright.ops.activations import relu
from fusewright.ops.known import known_value

Stretch = tuple[Any, Any] | None  # a ratio of at least 1, of floats or of run-time extents


@dataclass(frozen=True)
class Filter:
    """An element's weight by its distance from a coordinate, which is zero from `radius` on."""

    radius: int
    weight: Callable[[Proxy], Proxy]


LINEAR = Filter(1, lambda distance: relu(1 - distance))


def cubic(a: float = -0.75) -> Filter:
    """Keys' cubic convolution, in factors, so that whole distances give exactly 1 and 0."""

    def weight(d: Proxy) -> Proxy:
        near, far = (d - 1) * ((d * (a + 2) - 1) * d - 1), (d - 1) * (d - 2) * (d - 2) * a
        return b.where(d <= 1, near, b.where(d >= 2, 0, far))

    return Filter(2, weight)


def clamped(places: Proxy, extent: int) -> Proxy:
    """Whole floats as the nearest indices that are in range. NaN gives 0."""
    return b.clip(places.cast(DType.I32), 0, b.constant(extent - 1, DType.I32))


def neighbours(at: Proxy, filter_: Filter, stretch: Stretch = None) -> tuple[Proxy, Proxy]:
    """The places that a filter covers, as floats, and their weights, along a new last axis."""
    wide, narrow = stretch or (1, 1)
    if is_dynamic(wide, narrow):
        reach = (filter_.radius * wide + narrow - 1) // narrow
        shrink: b.Operand = b.constant(narrow, at.dtype) / b.constant(wide, at.dtype)
    else:
        reach, shrink = math.ceil(filter_.radius * (wide / narrow)), 1 / (wide / narrow)
    at, steps = b.unsqueeze(at, -1), b.arange(2 * reach, at.dtype) - (reach - 1)
    distances = abs(at - b.floor(at) - steps)
    return b.floor(at) + steps, filter_.weight(distances * shrink)


def tabulated(x: Proxy) -> Proxy:
    """A constant if no input or run-time extent has a say, so that no kernel repeats the work."""
    value = known_value(x)
    return x if value is None else b.constant(value)


def as_stairs(places: Proxy) -> Proxy:
    """Known positions that each repeat as often, as an index. Nothing then has to look them up."""
    long = [axis for axis, extent in enumerate(places.shape) if is_dynamic(extent) or extent != 1]
    if len(long) != 1 or (values := known_value(places)) is None or not values.size:
        return places
    first, count = int(values.flat[0]), int(np.count_nonzero(values == values.flat[0]))
    if not np.array_equal(values.ravel(), first + np.arange(values.size) // count):
        return places
    return b.iota(places.shape, first + b.indices_of(places.shape)[long[0]] // count)


def pick_nearest(x: Proxy, axis: int, places: Proxy) -> Proxy:
    """`x` at a vector of whole coordinates. Those beyond an edge take the edge."""
    return b.gather(x, as_stairs(tabulated(clamped(places, x.shape[axis]))), axis)


def interpolate(
    x: Proxy,
    axis: int,
    at: Proxy,
    filter_: Filter,
    stretch: Stretch = None,
    exclude_outside: bool = False,
) -> Proxy:
    """Floats `x` at a vector of coordinates. A `stretch` widens the filter, to antialias.

    Elements beyond an edge repeat it, or else are left out. The weights always add up to 1.
    """
    places, weights = neighbours(at, filter_, stretch)
    if exclude_outside:
        weights = b.where(
            (places >= 0) & (places < b.constant(x.shape[axis], at.dtype)), weights, 0
        )
    if exclude_outside or stretch:
        total = b.reduce(Op.ADD, weights, -1, keep=True)
        weights /= b.where(total.equals(0), 1, total)
    # With the taps first, neighbouring results read neighbouring entries of the tables.
    chosen = tabulated(b.move_axis(clamped(places, x.shape[axis]), 1, 0))
    weights = tabulated(b.move_axis(weights, 1, 0).cast(x.dtype))
    taps = b.gather(x, chosen, axis)
    return b.reduce(Op.ADD, taps * b.arrange(weights, taps.shape, [axis, axis + 1]), axis)
