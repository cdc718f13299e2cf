"""Vectors of consecutive indices, and the widest loads that serve them."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from fusewright.core.index import Axis, Index
from fusewright.fusion import expr as e
from fusewright.target.chip import Chip

_MOST_STRIDE = 4
_MOST_ELEMENTS = 32


@dataclass(frozen=True, eq=False)
class VectorAxis(Axis):
    """An axis that lies across the elements of one thread's vector."""


def vector_index(width: int) -> Index:
    return VectorAxis(f"v{width}", Index.of(width)).index


def vector_axis(free: frozenset[Axis]) -> VectorAxis | None:
    return next((axis for axis in free if isinstance(axis, VectorAxis)), None)


def pattern(index: Index, axis: Axis) -> tuple[Index, list[int]] | None:
    """The index as a scalar plus a constant for each element, if it is that."""
    base, varying = index.separate(axis)
    if varying.free - {axis} or any(isinstance(atom, e.Lookup) for atom in varying.atoms()):
        return None
    steps = varying.evaluate({axis: np.arange(axis.size)}) + np.zeros(axis.size, np.int64)
    return base, steps.tolist()


def floor_power_of_two(number: int) -> int:
    return 1 << max(number, 1).bit_length() - 1


def window(load: e.Element, axis: Axis, chip: Chip) -> tuple[Index, int, list[int]] | None:
    """An aligned run of elements that covers a load with a small stride, within its buffer.

    Gives its start, its length, and the places in it that the load wants.
    """
    found = pattern(load.offset, axis)
    if found is None:
        return None
    base, steps = found
    moving = base - base.constant
    wanted = [base.constant + step for step in steps]
    low, high = min(wanted), max(wanted) + 1
    if high - low > _MOST_STRIDE * axis.size:
        return None
    widest = min(chip.vector_bytes // load.dtype.bytes, floor_power_of_two(high - low + 3))
    # Rounding out lets strided neighbours share a load. A CPU needs no alignment beyond that.
    unit = math.gcd(moving.alignment, widest if chip.lanes > 1 else _MOST_STRIDE)
    if chip.lanes == 1 and high - low <= axis.size:
        unit = 1
    while True:
        first, end = low // unit * unit, -(-high // unit) * unit
        least, most = moving.bounds
        if unit == 1 or (least + first >= 0 and most + end <= load.tensor.size):
            return moving + first, end - first, [each - first for each in wanted]
        unit //= 2


def contiguous_bytes(value: e.Expr, axis: Axis) -> dict[e.Element, float | None]:
    """For each load that moves along an axis, its bytes per step, or None if it jumps."""
    probe = Axis.of("probe", min(axis.size, _MOST_ELEMENTS))
    found: dict[e.Element, float | None] = {}
    for node in e.walk(value):
        if isinstance(node, e.Element) and axis in node.free:
            moved = node.offset.substitute(dict.fromkeys(node.free, 0) | {axis: probe.index})
            steps = pattern(moved, probe)
            span = max(steps[1]) - min(steps[1]) + 1 if steps else None
            near = span is not None and span <= _MOST_STRIDE * probe.size
            found[node] = span * node.dtype.bytes / probe.size if span and near else None
    return found


def _aligned_step(step: float, element: int) -> float:
    """Only the even part of a stride brings a vector's end closer to an aligned address."""
    stride = math.ceil(step / element)
    return element * (stride & -stride) if stride > 1 else step


def vector_width(value: e.Expr, axis: Axis, chip: Chip) -> int:
    """How many steps along an axis fill the chip's widest load from the densest stream."""
    streams = [
        _aligned_step(step, load.dtype.bytes)
        for load, step in contiguous_bytes(value, axis).items()
        if step is not None and step * 4 >= load.dtype.bytes  # not a scale that a group shares
    ]
    width = int(chip.vector_bytes / min(streams, default=max(value.dtype.bytes, 4)))
    return floor_power_of_two(min(width, _MOST_ELEMENTS, axis.size))
