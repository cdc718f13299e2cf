"""Gives a row's statistics launches of their own, where one GPU kernel cannot keep memory busy.

That is so if the rows are few and long, if they are interleaved in memory, as the groups of a
channels-last image are, or if they are read one way and written another. The first launch reduces
short parts of the rows in the order in which they lie, and the second combines the parts. What is
left is pointwise.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from fusewright.core.extents import choosing, divides, greatest, is_dynamic, likely
from fusewright.core.index import Axis, Index
from fusewright.fusion import expr as e
from fusewright.fusion.algorithm import Algorithm
from fusewright.fusion.buffer import Buffer, Role
from fusewright.fusion.groups import Fused, Group, OpaqueGroup
from fusewright.fusion.nest import Destination, Nest
from fusewright.fusion.parts import Part, combinable, in_parts
from fusewright.fusion.rewrite import rewrite
from fusewright.fusion.splitting import periods, point_at, position_of, size_of
from fusewright.fusion.sums import SHORT_LOOP
from fusewright.schedule.generic.crosswise import step_of
from fusewright.schedule.generic.reduction import rereads
from fusewright.schedule.vectors import MOST_STRIDE
from fusewright.target.chip import Chip

_LEAST_ELEMENTS = 1 << 11  # for each processor. Fewer take less time than a launch
_LINE_BYTES = 128
_LONG, _UNCACHED = 1 << 14, 1 << 16  # a row that a block is slow to read, or to read again
_LONG_ACROSS = 1 << 10
_PART, _LEAST_PART = 8192, 2048  # elements along a row
_PART_ACROSS, _LEAST_PART_ACROSS = 256, 32
_BUSY_ACROSS = 1 << 15  # elements for each processor, from which parts have their full length
_VECTOR = 8
BY_PARTS = "it reduces a part of each row"
SHARED = "many blocks need a row's statistics"


@dataclass(frozen=True)
class _Cut:
    """A loop's axis as digits, and how it is cut into parts."""

    digits: tuple[Axis, ...]
    beside: tuple[Axis, ...]  # those at each point of which there are other parts
    count: int = 1  # of the parts along the other digits
    unit: int = 1  # which divides their lengths
    by_passes: bool = False  # no law joins its passes, so each is a launch that blocks can share


def separate_statistics(fused: Fused, chip: Chip) -> Fused:
    if chip.lanes == 1:
        return fused
    cut_of = functools.cache(lambda algorithm: _cut(algorithm, chip))
    groups: list[Group | OpaqueGroup] = []
    for group in fused.groups:
        cut = cut_of(group.algorithm) if isinstance(group, Group) else None
        groups += _separated(group, cut) if cut and isinstance(group, Group) else [group]
    return replace(fused, groups=tuple(groups))


@choosing()
def _cut(algorithm: Algorithm, chip: Chip) -> _Cut | None:
    nest = algorithm.nest
    if _scales_channels(nest, chip) and not (algorithm.matmul or algorithm.attention):
        return _Cut((), ())
    if not _has_only_statistics(nest):
        return None
    rows, length = likely(size_of(nest.rows)), likely(nest.loops[0].axis.size)
    is_small = rows * length < _LEAST_ELEMENTS * chip.processors and length < _UNCACHED
    if is_small or algorithm.attention or algorithm.matmul:
        return None
    digits = _digits(nest.loops)
    if (load := _main_load(nest.loops, digits)) is None:
        return None
    order = [axis for axis in _in_memory([*nest.rows, *digits], load) if axis in load.free]
    if step_of(load, order[-1]) > MOST_STRIDE:
        return None
    inner = order[max((n + 1 for n, axis in enumerate(order) if axis in nest.rows), default=0) :]
    is_short = likely(size_of(inner)) * load.dtype.bytes < _LINE_BYTES and len(inner) < len(digits)
    beside = tuple(inner) if is_short else ()
    is_reread = any(map(rereads, nest.loops))
    has_passes = is_reread or bool(nest.columns)
    along = likely(size_of(axis for axis in digits if axis not in beside))
    is_slow = rows < chip.processors * (_VECTOR if is_short else 1) and length >= _LONG
    if is_short:
        wanted = length > _LONG_ACROSS and (has_passes or bool(beside))
        busy = rows * length / (_BUSY_ACROSS * chip.processors)
        part = max(_LEAST_PART_ACROSS, int(_PART_ACROSS * min(busy, 1)))
    else:
        wanted = has_passes and (is_slow or (is_reread and length > _UNCACHED))
        part = min(max(rows * length // (2 * chip.processors), _LEAST_PART), _PART)
    if wanted and along > SHORT_LOOP and not algorithm.matvec:
        if not combinable(nest):
            return _Cut(digits, (), by_passes=True) if is_slow else None
        extent = size_of(axis for axis in digits if axis not in beside)
        unit = 1 if is_short else math.gcd(Index.of(extent).alignment, _VECTOR)
        return _Cut(digits, beside, _count(extent, part, unit), unit)
    is_turned = nest.columns and (nest.axes[-1] in nest.rows) != (not inner)
    return _Cut(digits, ()) if is_turned and length > SHORT_LOOP else None


def _scales_channels(nest: Nest, chip: Chip) -> bool:
    """Whether short loops make values along the last axis, which many blocks would repeat."""
    if not nest.rows or nest.axes[-1] is not nest.rows[-1]:
        return False
    longest = max(loop.axis.size for loop in nest.loops)
    is_large = likely(nest.size) >= _LEAST_ELEMENTS * chip.processors
    return is_large and size_of(nest.columns) > max(2 * longest, SHORT_LOOP)


def _has_only_statistics(nest: Nest) -> bool:
    """Whether its loops all fold the same rows, which are as long as what is made from them."""
    if not nest.loops:
        return False
    first = nest.loops[0]
    alike = (
        isinstance(loop, e.Fold) and (loop.axis, loop.free) == (first.axis, first.free)
        for loop in nest.loops
    )
    return all(alike) and (not nest.columns or 2 * size_of(nest.columns) > first.axis.size)


def _digits(loops: Sequence[e.Loop]) -> tuple[Axis, ...]:
    """The loops' axis, split where their indices divide it."""
    axis, sizes = loops[0].axis, [1]
    for period in periods(axis, e.indices(*loops)):
        if divides(sizes[-1], period):
            sizes.append(period)
    extents = [outer // inner for inner, outer in zip(sizes, [*sizes[1:], axis.size], strict=True)]
    return tuple(Axis.of(f"digit{n}", extent) for n, extent in enumerate(reversed(extents)))


def _main_load(loops: Sequence[e.Loop], digits: Sequence[Axis]) -> e.Element | None:
    """Of the largest tensor that they run along."""
    terms = (loop.at(position_of(digits)) for loop in loops)
    nodes = e.walk(*terms, enter=lambda node: not isinstance(node, e.Loop))
    loads = (n for n in nodes if isinstance(n, e.Element) and not n.free.isdisjoint(digits))
    return max(loads, key=lambda load: likely(load.tensor.size), default=None)


def _in_memory(axes: Sequence[Axis], load: e.Element) -> list[Axis]:
    """From the outermost, as a load has them."""
    moving = [axis for axis in axes if axis in load.free and greatest(axis.size) > 1]
    others = [axis for axis in axes if axis not in moving]
    return others + sorted(moving, key=lambda axis: -step_of(load, axis))


def _count(extent: int, part: int, unit: int) -> int:
    """Parts of at most a length, which are equal if they can be."""
    least = -(-likely(extent) // part)
    return next((n for n in range(least, 2 * least) if divides(n * unit, extent)), least)


def _separated(group: Group, cut: _Cut) -> Iterator[Group]:
    nest = group.nest
    load = _main_load(nest.loops, cut.digits) if cut.digits else None
    if load and (cut.beside or cut.count > 1):
        part, digits, axes = _part(cut)
        outline = e.substitute(load, digits)
        assert isinstance(outline, e.Element)
        with choosing():
            order = _in_memory([*nest.rows, *axes], outline)
        partials, combined = in_parts(nest, part)
        stored, loads = _stored(group, "parts", order, partials, BY_PARTS)
        yield stored
        nest = nest.holding(combined(loads, [axis for axis in order if axis in axes]))
    for number in itertools.count() if cut.by_passes else ():
        if not any(map(rereads, nest.loops)):
            break
        first = [loop for loop in nest.loops if not rereads(loop)]
        stored, loads = _stored(group, f"pass{number}_", nest.rows, first, SHARED)
        yield stored
        nest = nest.holding(_loading(nest.value, first, loads))
    if nest.columns:
        values = _of_whole_rows(nest)
        with choosing():
            order = [*(_in_memory(nest.rows, load) if load else nest.rows), *_within_a_vector(nest)]
        stored, loads = _stored(group, "rows", order, values, SHARED)
        yield stored
        nest = Nest.over(nest.axes, _loading(nest.value, values, loads), nest.stores)
    yield replace(group, body=nest)


def _loading(value: e.Expr, stored: Sequence[e.Expr], loads: Sequence[e.Expr]) -> e.Expr:
    pairs = zip(stored, loads, strict=True)
    return rewrite(value, replaced={each: e.cast(load, each.dtype) for each, load in pairs})


def _part(cut: _Cut) -> tuple[Part, dict[Axis, Index], list[Axis]]:
    """Parts differ in length by one unit at most, and a longest one fits where each starts."""
    along = [axis for axis in cut.digits if axis not in cut.beside]
    units, number = size_of(along) // cut.unit, Axis.of("part", cut.count)
    start, end = ((number.index + n) * units // cut.count * cut.unit for n in (0, 1))
    length = (units + cut.count - 1) // cut.count * cut.unit
    step = Axis.of("step", length)
    digits = {axis: axis.index for axis in cut.beside} | point_at(start + step.index, along)
    position = position_of(cut.digits).substitute(digits)
    return Part(step, position, end - start), digits, [number, *cut.beside]


def _of_whole_rows(nest: Nest) -> list[e.Expr]:
    """The largest expressions that are made of loops, and are the same all along a row."""
    rows = frozenset(nest.rows)

    def is_outside(node: e.Expr) -> bool:
        return isinstance(node, e.Several) or not node.free <= rows or node.dtype.bits < 16

    nodes = (node for node in e.walk(nest.value, enter=is_outside))
    found = (n for n in nodes if isinstance(n, e.Loop) or not is_outside(n))
    return [node for node in found if any(isinstance(x, e.Loop) for x in e.walk(node))]


def _within_a_vector(nest: Nest) -> Sequence[Axis]:
    """Last axes so short that a vector would span rows. Statistics are repeated along them."""
    last = nest.axes[max((nest.axes.index(axis) + 1 for axis in nest.rows), default=0) :]
    size = size_of(last)
    return () if is_dynamic(size) or size % _VECTOR == 0 or size > 8 * _VECTOR else last


def _stored(
    group: Group, name: str, axes: Sequence[Axis], values: Sequence[e.Expr], reason: str
) -> tuple[Group, list[e.Expr]]:
    """A group that stores these in their wide types, and a load of each."""
    size, wide = size_of(axes), [e.cast(value, value.dtype.wide) for value in values]
    stores = [Destination.at(Axis.of("flat", size).index, size)] * len(values)
    nest = Nest.over(axes, e.together(wide), stores)
    buffers = [
        Buffer(f"{group.buffer}.{name}{n}", Role.TEMPORARY, value.dtype, (size,))
        for n, value in enumerate(wide)
    ]
    first, *others = (Group(nest, buffer, group.origins, reason) for buffer in buffers)
    loads: list[e.Expr] = [e.load(buffer, position_of(axes)) for buffer in buffers]
    return replace(first, siblings=tuple(others)), loads
