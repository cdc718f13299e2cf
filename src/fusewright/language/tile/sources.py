"""Where a tile comes from: loads at known offsets, and a function that combines them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fusewright.core.dtypes import DType
from fusewright.core.extents import divides, identical, likely
from fusewright.core.index import (
    Axis,
    Division,
    Index,
    Quotient,
    Remainder,
    has_runs,
    in_runs,
)
from fusewright.core.strides import clamped, is_nonnegative
from fusewright.core.strides import span as span_of
from fusewright.language.memory import Array
from fusewright.language.tile.shared_tiles import SharedTile
from fusewright.language.values import Value, join

Point = Mapping[Axis, Index]
Staged = Mapping["Fetch", SharedTile]


class Obstacle(Exception):
    """Says why a load cannot be copied in some way."""


@dataclass(frozen=True)
class Box:
    """A load as TMA sees it, innermost dimension first. A launch may give an extent."""

    extents: tuple[Index, ...]
    strides: tuple[int, ...]
    corner: tuple[Index, ...]  # over the matrix's axes
    windows: tuple[tuple[int, int, int], ...] = ()  # in im2col mode, as `ir.TensorMapped` has them
    taps: tuple[Index, ...] = ()  # one for each window


class Fetch(ABC):
    """A load from global memory at `offset`. If it `is_guarded`, it is zero in some places.

    Where those are known to lie around an image, `padding` has the offset in parts: for each
    coordinate that may pass an edge its index, its extent and its stride, after all the rest.
    """

    dtype: DType
    offset: Index
    is_guarded: bool
    padding: tuple[Index, list[tuple[Index, Index, int]]] | None = None

    @abstractmethod
    def array(self) -> Array: ...

    @abstractmethod
    def tensor_map(self, box: Box, sizes: tuple[int, ...]) -> Array:
        """The kernel's parameter from which TMA copies boxes of these sizes."""

    @abstractmethod
    def index(self, index: Index) -> Value:
        """The value of its offset, or of a part of that."""

    @abstractmethod
    def start(self, point: Point) -> tuple[Value, Value | bool]:
        """An offset that is safe to read, and whether the guard holds."""

    @abstractmethod
    def guard_varies(self, point: Point, axis: Axis) -> bool:
        """Whether the guard may change along an axis of the point."""

    def has_runs(self, along: Axis, width: int, sharing: int = 1) -> bool:
        """Whether its offset has such runs along an axis, with one guard for each."""
        is_made_of_runs = has_runs(self.offset, along, width, sharing)
        return is_made_of_runs and not self.guard_varies(*in_runs(along, width * sharing))

    def box(self, along: Axis, across: Axis, spans: tuple[int, int]) -> Box:
        """Two dimensions for a tile of `spans`, and a third for whatever else moves the offset."""
        rest, edges = self.padding or (self.offset, [])
        ends, dimensions = {index: extent for index, extent, _ in edges}, []
        rest = sum((index * stride for index, _, stride in edges), rest)
        for axis, span in zip((along, across), spans, strict=True):
            digit, extent, stride = _lowest_digit(rest, axis, span)
            rest -= digit * stride
            dimensions.append((ends.pop(digit, Index.of(extent)), stride, digit))
        if ends or (self.is_guarded and not self.padding):
            raise Obstacle("a box has no padding")
        if not is_nonnegative(rest):
            raise Obstacle("its strides are not positive")
        if rest.bounds != (0, 0):
            step = rest.alignment
            dimensions.append((span_of(rest // step)[1] + 1, step, rest // step))
        return Box(*zip(*dimensions, strict=True))


def _lowest_digit(offset: Index, axis: Axis, span: int) -> tuple[Index, int, int]:
    """The digit of an axis that moves within a tile: its index, its extent and its stride."""
    for atom, stride in offset.terms:
        if atom is axis or (isinstance(atom, Remainder) and atom.dividend is axis.index):
            extent = atom.divisor if isinstance(atom, Remainder) else axis.size
            whole = atom is axis or (divides(span, extent) and divides(span, axis.size))
            if whole and is_steady(offset - atom.index * stride, axis, extent):
                return atom.index, extent, stride
    raise Obstacle(f"it is not strided along {axis} for {span} elements at a time")


def is_steady(index: Index, axis: Axis, run: int) -> bool:
    """Whether it stays the same along each run of an axis, as the number of a page does."""
    for atom, _ in index.terms:
        if axis not in atom.free:
            continue
        if isinstance(atom, Quotient) and atom.dividend is axis.index:
            if not divides(run, atom.divisor):
                return False
        elif atom.parts:
            if not all(is_steady(part, axis, run) for part in atom.parts):
                return False
        elif atom is axis or not identical(run, likely(run)):
            return False
        else:  # a lookup
            point, within = in_runs(axis, run)
            if within in atom.index.substitute(point).free:
                return False
    return True


class TileFunction(ABC):
    """A matrix over `outer` and `depth`. Any other axis of its loads chooses among matrices."""

    dtype: DType
    outer: Axis
    depth: Axis
    fetches: Sequence[Fetch]  # the loads that could be copied ahead
    plain: Fetch | None  # the load that it is, if it is no more than that

    def moved(self, corner: Point, outer: Index, depth: Index) -> Point:
        """The point at a place in a tile. One that is past an end stands for another."""
        sides = (self.outer, outer), (self.depth, depth)
        return {**corner, **{axis: self._wrapped(corner[axis] + at, axis) for axis, at in sides}}

    def _wrapped(self, index: Index, axis: Axis) -> Index:
        """Of an image's pixel in a batch of any size, only the image is clamped."""
        unit = axis.extent.alignment
        atoms = (atom for fetch in self.fetches for atom in fetch.offset.atoms())
        if axis.extent.terms and any(isinstance(a, Division) and axis in a.free for a in atoms):
            return clamped(index // unit, axis.size // unit) * unit + index % unit
        return clamped(index, axis.extent)

    @abstractmethod
    def jumps(self, axis: Axis) -> int:
        """How many of its loads are far from contiguous along an axis."""

    @abstractmethod
    def read(self, corner: Point, staged: Staged, outer: Index, depth: Index, width: int) -> Value:
        """A vector along depth, from a place in the tile at `corner`. It is zero past depth's end.

        Some of its loads may be `staged`, as tiles with the same corner.
        """

    def read_down(self, corner: Point, outer: Index, depth: Index, width: int) -> Value:
        """A vector along the outer mode."""
        return join([self.read(corner, {}, outer + n, depth, 1) for n in range(width)])
