"""Finds the operands of pointwise work that lie across its output."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from fusewright.core.extents import greatest, is_dynamic, likely
from fusewright.core.index import Axis
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.nest import Nest
from fusewright.fusion.splitting import size_of
from fusewright.schedule.vectors import MOST_STRIDE, typical_steps

_FEW_BYTES = 16
_SECTOR_BYTES = 32  # the least that memory delivers


@dataclass(frozen=True)
class Crosswise:
    value: e.Expr  # a load, or a choice among loads, as in a concatenation
    order: tuple[Axis, ...]  # its axes as they lie in memory, the innermost last


def step_of(load: e.Element, axis: Axis) -> float:
    """How far a load moves at an ordinary step along an axis."""
    steps = typical_steps(load.offset, axis, min(greatest(axis.size), 8), midway=True)
    return math.inf if steps is None else float(np.median(np.abs(np.diff(steps))))


def crosswise(nest: Nest) -> list[Crosswise]:
    """Those that would be read a part of a sector at a time, in the order of the output."""
    found = []
    for node in e.walk(nest.value, enter=lambda n: bool(n.parts) and not _only_moves(n)):
        orders = (_order(load, nest) for load in moved_loads(node)) if _only_moves(node) else ()
        if order := next(filter(None, orders), None):
            others = (axis for axis in nest.axes if axis in node.free and axis not in order)
            found.append(Crosswise(node, (*others, *order)))
    return [each for each in found if not any(_indexes(other, each) for other in found)]


def moved_loads(value: e.Expr) -> list[e.Element]:
    """The loads in a value, but not those in its indices."""
    nodes = e.walk(value, enter=lambda node: isinstance(node, e.Apply))
    return [node for node in nodes if isinstance(node, e.Element)]


def _indexes(outer: Crosswise, inner: Crosswise) -> bool:
    return outer is not inner and inner.value in e.walk(outer.value)


def _only_moves(node: e.Expr) -> bool:
    match node:
        case e.Apply(_, Op.SELECT, (test, *sides)):
            return not e.tensors(test) and all(map(_only_moves, sides))
    return isinstance(node, e.Element | e.Const)


def _order(load: e.Element, nest: Nest) -> tuple[Axis, ...]:
    """The load's own order of axes, or none if the output's will do."""
    written = [axis for axis in nest.axes if axis in load.free]
    if len(written) < 2:
        return ()
    steps = {axis: step_of(load, axis) for axis in written}
    read = sorted(written, key=lambda axis: -steps[axis])
    common = next((n for n in range(len(read)) if read[~n] is not written[~n]), None)
    if common is None or steps[read[-1]] > MOST_STRIDE:
        return ()
    if nest.value.dtype.bytes == 1 and any(
        0 < steps.get(axis, 0) <= MOST_STRIDE < likely(axis.size)
        and 1 < likely(size_of(nest.axes[place + 1 :])) <= _FEW_BYTES
        for place, axis in enumerate(nest.axes)
    ):
        return ()  # a thread gathers one vector, and its neighbours read beside it
    # These axes are innermost in both orders, or else the load stays put along them.
    kept = nest.axes[nest.axes.index(written[~common]) + 1 :]
    run = size_of(kept)
    is_long = likely(run) * load.dtype.bytes >= _SECTOR_BYTES or (
        is_dynamic(run) and likely(run) > MOST_STRIDE
    )
    return () if is_long else tuple(read)
