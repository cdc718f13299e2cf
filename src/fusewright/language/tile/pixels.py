"""A load as TMA's im2col mode sees it: runs of channels, from pixels that a window slides over."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fusewright.core.extents import divides, identical, is_dynamic
from fusewright.core.index import ZERO, Atom, Axis, Index, Quotient, Remainder
from fusewright.core.strides import is_nonnegative, span
from fusewright.kernel.ir import LONGEST_STEP, TAP_BITS
from fusewright.language.tile.sources import Box, Fetch, Obstacle, is_steady


@dataclass(frozen=True)
class _Dimension:
    """Its coordinate is `lower + step * position + taps`, for `count` positions."""

    stride: int
    position: Index = ZERO
    count: int = 1
    step: int = 1
    lower: int = 0
    taps: Index = ZERO
    padded: Index | None = None  # its extent, if zeros lie around that

    @property
    def last(self) -> Index:
        return Index.of(self.lower + (self.count - 1) * self.step)

    @property
    def extent(self) -> Index:
        return self.padded or self.last + self.taps.bounds[1] + 1

    @property
    def upper(self) -> Index:
        return self.last + 1 - self.extent

    def with_taps(self, atom: Atom, stride: int) -> _Dimension:
        unit = math.gcd(self.stride, stride)
        finer = self.stride // unit
        taps = self.taps * finer + atom.index * (stride // unit)
        return replace(self, stride=unit, step=self.step * finer, taps=taps)


def pixel_box(fetch: Fetch, depth: Axis, pixels: Axis, width: int) -> Box:
    """The channels, up to three dimensions with windows, and the images.

    `pixels` counts the positions in all but the first, and a tile is `width` deep.
    """
    if fetch.padding is None:
        raise Obstacle("its zeros are not those around an image")
    rest, edges = fetch.padding
    channel, run = _channel([*rest.terms, *_alone(edges)], depth, width)
    ragged = [extent for index, extent, _ in edges if index is channel]
    edges = [each for each in edges if each[0] is not channel]
    rest -= ZERO if ragged else channel
    found = [_padded(*each, pixels) for each in edges]
    for atom, stride in (term for term in rest.terms if pixels in term[0].free):
        found.append(_Dimension(stride, atom.index, _digit(atom, pixels)[1]))
    dimensions = _in_order(found, pixels)
    others, taps = rest.separate(pixels)[0].separate(depth)
    for atom, stride in taps.terms:
        _place(dimensions, atom, stride)
    if dimensions[-1].padded or dimensions[-1].taps.terms:
        dimensions.append(_Dimension(max(each.stride for each in dimensions)))
    *space, images = dimensions
    if not all(is_steady(each.taps, depth, run) for each in space):
        raise Obstacle("its taps change within a run of channels")
    if not is_nonnegative(others) or (others is not ZERO and (ragged or not divides(width, run))):
        raise Obstacle("other data lies beside its channels, where a tile needs zeros")
    channels = ragged[0] if ragged else span(others)[1] + run
    return Box(
        (channels, *(each.extent for each in (*space, images))),
        (1, *(each.stride for each in (*space, images))),
        (channel + others, *(x.position * x.step + x.lower for x in (*space, images))),
        tuple(_windows(space)),
        tuple(each.taps for each in space),
    )


def _alone(edges: list[tuple[Index, Index, int]]) -> Iterator[tuple[Atom, int]]:
    """The coordinates that are one atom, with their strides."""
    return ((x.terms[0][0], stride) for x, _, stride in edges if x is x.terms[0][0].index)


def _channel(terms: list[tuple[Atom, int]], depth: Axis, width: int) -> tuple[Index, int]:
    """The lowest digit of the depth, and its extent."""
    for atom in (atom for atom, stride in terms if identical(stride, 1)):
        if atom is depth:
            return depth.index, depth.size
        is_lowest = isinstance(atom, Remainder) and atom.dividend is depth.index
        if is_lowest and divides(width, run := _digit(atom, depth)[1]):
            return atom.index, run
    raise Obstacle(f"it has no runs of {width} channels")


def _digit(atom: Atom, axis: Axis) -> tuple[int, int]:
    """The weight and the extent of one of an axis's digits."""
    upper = atom.dividend if isinstance(atom, Remainder) else atom.index
    match upper.terms:
        case ((Quotient(dividend, weight), 1),) if dividend is axis.index and not upper.constant:
            pass
        case _ if upper is axis.index:
            weight = 1
        case _:
            raise Obstacle(f"{atom} is no digit of {axis}")
    return weight, atom.divisor if isinstance(atom, Remainder) else -(-axis.size // weight)


def _padded(index: Index, extent: Index, stride: int, pixels: Axis) -> _Dimension:
    rest, moving = index.separate(pixels)
    lower = rest.bounds[0]
    dimension = _Dimension(stride, lower=lower, taps=rest - lower, padded=extent)
    match moving.terms:
        case ():
            return dimension
        case ((atom, step),) if step > 0:
            return replace(dimension, position=atom.index, count=_digit(atom, pixels)[1], step=step)
    raise Obstacle(f"{index} does not advance by one digit of {pixels}")


def _in_order(dimensions: list[_Dimension], pixels: Axis) -> list[_Dimension]:
    """As TMA counts through them, which must be how `pixels` does."""
    if is_dynamic(*(each.stride for each in dimensions)):
        raise Obstacle("its strides are not known")
    ordered, weight = [each for each in dimensions if each.position is ZERO], 1
    left = {each.position: each for each in dimensions if each.position is not ZERO}
    while left:
        weights = (x for x in left if identical(_digit(x.terms[0][0], pixels)[0], weight))
        if (position := next(weights, None)) is None:
            break
        ordered.append(left.pop(position))
        weight *= ordered[-1].count
    if len(ordered) < len(dimensions) or not ordered or not identical(weight, pixels.size):
        raise Obstacle(f"it does not use each digit of {pixels} once")
    return ordered


def _place(dimensions: list[_Dimension], atom: Atom, stride: int) -> None:
    """Taps that meet no padding may move along any dimension that has none."""
    if stride <= 0 or atom.bounds[0] < 0 or atom.is_strided:
        raise Obstacle("its taps go backwards")
    for place in reversed(range(len(dimensions))):
        if not dimensions[place].padded:
            wider = dimensions[place].with_taps(atom, stride)
            if wider.step <= LONGEST_STEP and wider.taps.bounds[1] < 1 << min(TAP_BITS) - 1:
                dimensions[place] = wider
                return
    dimensions.insert(0, _Dimension(stride, taps=atom.index))


def _windows(space: list[_Dimension]) -> Iterator[tuple[int, int, int]]:
    if not 0 < len(space) <= len(TAP_BITS):
        raise Obstacle(f"it has windows along {len(space)} dimensions")
    half = 1 << TAP_BITS[len(space) - 1] - 1
    for each in space:
        if each.upper.terms or each.step > LONGEST_STEP or each.taps.bounds[1] >= 2 * half:
            raise Obstacle("its windows are too wide, too far apart, or depend on a run's sizes")
        if not all(-half <= corner < half for corner in (each.lower, each.upper.constant)):
            raise Obstacle("its padding is too wide")
        yield each.lower, each.upper.constant, each.step
