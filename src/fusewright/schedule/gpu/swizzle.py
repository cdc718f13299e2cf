"""Tiles in shared memory, swizzled so that neither rows nor columns collide in its banks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.index import Index
from fusewright.core.swizzle import xor
from fusewright.kernel.ir import SWIZZLE_ROW, SWIZZLE_ROWS, SWIZZLE_UNIT

T = TypeVar("T")


def flipped(flip: bool, a: T, b: T) -> tuple[T, T]:
    return (b, a) if flip else (a, b)


@dataclass(frozen=True)
class TileShape:
    """`outer` by `depth` elements, in lines along depth, or along outer if `transposed`.

    Lines longer than a swizzle row are cut into panels, which lie one after another. An engine
    that cannot swizzle leaves a gap of `padding` after each row instead.
    """

    dtype: DType
    outer: int
    depth: int
    transposed: bool = False
    padding: int = 0

    @property
    def row(self) -> int:
        """Elements in a swizzle row."""
        return SWIZZLE_ROW // self.dtype.bytes

    @property
    def lines(self) -> int:
        return self.depth if self.transposed else self.outer

    @property
    def length(self) -> int:
        return self.outer if self.transposed else self.depth

    @property
    def pitch(self) -> int:
        """From line to line. Short lines share a row, unless an instruction needs whole rows."""
        return self.length if self.row % self.length == 0 and not self.transposed else self.row

    @property
    def panel(self) -> int:
        period = self.row * SWIZZLE_ROWS
        return -(-self.lines * (self.pitch + self.padding) // period) * period

    @property
    def panels(self) -> int:
        return -(-self.length // self.pitch)

    @property
    def size(self) -> int:
        return self.panels * self.panel

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.bytes

    def plain(self, outer: Index, depth: Index) -> Index:
        """An element's offset before swizzling."""
        line, along = flipped(self.transposed, outer, depth)
        return (
            along // self.pitch * self.panel
            + line * (self.pitch + self.padding)
            + along % self.pitch
        )

    def offset(self, outer: Index, depth: Index) -> Index:
        plain = self.plain(outer, depth)
        return plain if self.padding else self._swizzled(plain)

    def element_at(self, offset: Index) -> tuple[Index, Index]:
        """The line that an offset holds, and the place along it. Either may be padding."""
        plain = self._swizzled(offset)
        return (
            plain % self.panel // self.pitch,
            plain // self.panel * self.pitch + plain % self.pitch,
        )

    def _swizzled(self, offset: Index) -> Index:
        """It is its own inverse."""
        row, within, unit = offset // self.row, offset % self.row, SWIZZLE_UNIT // self.dtype.bytes
        turned: Index = xor(within // unit, row % SWIZZLE_ROWS)
        return row * self.row + turned * unit + within % unit


@dataclass(frozen=True)
class SharedTiles:
    """Some tiles of one shape, as a tensor that expressions can load from."""

    array: lang.Array
    shape: TileShape
    is_constant = False

    @staticmethod
    def declare(name: str, shape: TileShape, count: int) -> SharedTiles:
        size = shape.size * count
        return SharedTiles(
            lang.shared(name, shape.dtype, size, disjoint=True, swizzled=True), shape
        )

    @property
    def dtype(self) -> DType:
        return self.shape.dtype

    @property
    def size(self) -> int:
        return self.array.memory.size

    def offset(self, slot: Index, outer: Index, depth: Index) -> Index:
        return slot * self.shape.size + self.shape.offset(outer, depth)

    def __str__(self) -> str:
        return self.array.memory.name
