"""Matrices in a block's own memory, and their transposition in registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.index import Index
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.spans import Span, ceiling
from fusewright.schedule.vectors import vector_index
from fusewright.target.chip import Chip

INTERLEAVED = 4  # registers that are worked on as one vector, so that long chains overlap

Read = Callable[[Index, Index, int], lang.Value]
"""Gives so many elements of a matrix, from a major position and along the minor axis."""

Write = Callable[[Index, Index, lang.Value], None]


def lanes_of(dtype: DType, chip: Chip) -> int:
    return chip.arithmetic_bytes // max(dtype.wide.bytes, 4)


def filling(dtype: DType, chip: Chip) -> int:
    """The elements that fill a register. Arithmetic widens narrow ones, but a copy does not."""
    return chip.arithmetic_bytes // dtype.wide.bytes


def pitch_of(minors: int, lanes: int) -> int:
    """Whole vectors. Long rows get an odd number, so that they fall in different cache sets."""
    vectors = ceiling(minors, lanes)
    return (vectors | 1 if vectors > 4 else vectors) * lanes


def padded(vector: lang.Value, width: int) -> lang.Value:
    zeros = width - vector.width
    return lang.join([vector, lang.spread(0, vector.dtype, zeros)]) if zeros else vector


@dataclass(frozen=True)
class Panel:
    """A window on a matrix, which is addressed by the matrix's own positions."""

    emitter: Emitter
    array: lang.Array
    pitch: int
    origin: Index

    @staticmethod
    def new(emitter: Emitter, name: str, dtype: DType, majors: int, minors: int) -> Panel:
        pitch = pitch_of(minors, filling(dtype, emitter.chip))
        return Panel(emitter, lang.shared(name, dtype, majors * pitch), pitch, Index.of(0))

    def at(self, major: Index, minor: Index) -> Panel:
        """The same memory, with this position in its corner."""
        return replace(self, origin=major * self.pitch + minor)

    def read(self, major: Index, minor: Index, width: int) -> lang.Value:
        mask = self.emitter.exists(vector_index(width))
        return self.emitter.load(self.array, self._offset(major, minor), int(width), mask=mask)

    def read_whole(self, major: Index, minor: Index, width: int) -> lang.Value:
        """Without a mask, from a panel that was filled in whole vectors."""
        return self.read(major, minor, int(width))

    def write(self, major: Index, minor: Index, value: lang.Value) -> None:
        offset = self._offset(major, minor)
        alignment = self.emitter.alignment(offset)
        self.array.store(self.emitter.index(offset), value, alignment=alignment)

    def _offset(self, major: Index, minor: Index) -> Index:
        return major * self.pitch + minor - self.origin


def copy(
    emitter: Emitter,
    majors: Span,
    minors: Span,
    lanes: int,
    read: Read,
    write: Write,
    begin: Callable[[Index], None] = lambda _: None,
) -> None:
    with majors.positions(emitter) as major:
        begin(major)
        for minor, width in minors.vectors(emitter, lanes):
            write(major, minor, read(major, minor, width))


class Turner:
    """Transposes a matrix one square of vectors at a time."""

    def __init__(self, emitter: Emitter, dtype: DType) -> None:
        self.emitter, self.lanes = emitter, lanes_of(dtype, emitter.chip)
        self.square = Panel.new(emitter, "square", dtype, self.lanes, self.lanes)
        # A ragged square is turned whole.
        with Span.of(self.lanes).positions(emitter) as major:
            self.square.write(major, Index.of(0), lang.spread(0, dtype, self.lanes))

    def turn(self, majors: Span, minors: Span, read: Read, turned: Panel) -> None:
        """Fills a panel whose major axis is the source's minor one, in whole squares."""
        emitter, lanes = self.emitter, self.lanes
        with majors.pieces(emitter, lanes) as rows, minors.pieces(emitter, lanes) as columns:
            square = self.square.at(rows.first, columns.first)
            for length in columns.cases(emitter, lanes):
                width = columns.width(0, lanes, length)
                with rows.positions(emitter, unroll=4) as row:
                    square.write(row, columns.first, read(row, columns.first, width))
            vectors = [square.read(rows.first + n, columns.first, lanes) for n in range(lanes)]
            for n, vector in enumerate(transposed(vectors)):
                turned.write(columns.first + n, rows.first, vector)


def transposed(rows: Sequence[lang.Value]) -> list[lang.Value]:
    """A square whose side is a power of two. Each round swaps one bit of row and column."""
    side, bit = len(rows), 1
    while bit < side:
        low = [side + n - bit if n & bit else n for n in range(side)]
        high = [pick + bit for pick in low]
        rows = [
            lang.permute([rows[n & ~bit], rows[n | bit]], high if n & bit else low)
            for n in range(side)
        ]
        bit *= 2
    return list(rows)


def lane_sums(vectors: Sequence[lang.Value]) -> lang.Value:
    """The sum of each vector's elements, side by side. Vectors share the steps."""
    count, width = len(vectors), vectors[0].width
    whole = lang.join(vectors)
    while width > 1:
        width //= 2
        low = [2 * width * line + n for line in range(count) for n in range(width)]
        whole = whole[low] + whole[[each + width for each in low]]
    return whole
