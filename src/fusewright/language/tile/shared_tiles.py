"""Tiles in shared memory, swizzled so that neither rows nor columns collide in its banks."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from fusewright.core.dtypes import DType
from fusewright.core.index import Index
from fusewright.core.layout import Layout, make_layout
from fusewright.core.swizzle import Swizzle, swizzled
from fusewright.kernel.atom import MmaAtom, fma_atom, run_in
from fusewright.kernel.ir import (
    BOX_ALIGNMENT,
    SWIZZLE_ROW,
    SWIZZLE_ROWS,
    SWIZZLE_UNIT,
    SWIZZLE_WIDTHS,
    TRANSPOSED_BYTES,
    TRANSPOSED_COLUMNS,
)
from fusewright.language.indices import IndexEmitter
from fusewright.language.memory import Array
from fusewright.language.values import Value, permute
from fusewright.target.chip import Chip

T = TypeVar("T")
WarpAccess = tuple[int, Callable[[int], int]]  # a vector's length, and each lane's offset

_BANK_BYTES = 4
LONGEST_BOX = 256
# A thread that turns a block has so many lines of it, and so many neighbours share those lines.
TURNED_DEPTH, TURNING_LANES = 4, 8


def flipped(flip: bool, a: T, b: T) -> tuple[T, T]:
    return (b, a) if flip else (a, b)


def standard_swizzle(dtype: DType, row_bytes: int = SWIZZLE_ROW) -> Swizzle:
    """The one that TMA writes and wgmma reads."""
    counts = row_bytes // SWIZZLE_UNIT, SWIZZLE_UNIT // dtype.bytes, SWIZZLE_ROWS
    return Swizzle(*(each.bit_length() - 1 for each in counts))


def spreading(
    accesses: Sequence[WarpAccess], dtype: DType, size: int, chip: Chip
) -> tuple[Swizzle, ...]:
    """Swizzles under which these accesses, the first above all, have no bank conflict.

    The lanes that are served together have none if each bit of their number moves the bank in a
    way that the other bits cannot. So each high bit of an offset flips low bits that do that.
    """
    span, best = chip.banks * _BANK_BYTES // dtype.bytes, []
    # Half a vector is the last resort, and none where asynchronous copies write whole ones.
    for unit in (16,) if chip.async_copy and 16 in chip.async_copy_bytes else (16, 8):
        unit, reached, flips, misses = unit // dtype.bytes, [], list[tuple[int, int]](), 0
        for length, offset in accesses:
            word = max(min(length, unit), _BANK_BYTES // dtype.bytes)
            moves = {offset(1 << n) for n in range(min(span // word, chip.lanes).bit_length() - 1)}
            banks = set(range(word))
            for move in (each for each in moves if each < span):
                banks |= {each ^ move for each in banks}
            reached.append((moves, banks))
        for bit in range(span.bit_length() - 1, (size - 1).bit_length()):
            # The moves whose highest bit this is, each with the bank that its lower bits reach.
            taken = [
                (banks, _bank(move ^ 1 << bit, flips, span))
                for moves, banks in reached
                for move in moves
                if move >> bit == 1
            ]
            mask = min(
                range(0, span, unit), key=lambda mask: [mask ^ x in used for used, x in taken]
            )
            misses += sum(mask ^ rest in banks for banks, rest in taken)
            for banks, rest in taken:
                banks |= {each ^ mask ^ rest for each in banks}
            flips += [(bit - low, low) for low in range(mask.bit_length()) if mask >> low & 1]
        best.append((misses, -unit, sorted(flips)))
    runs = itertools.groupby(enumerate(min(best)[2]), lambda n: (n[1][0], n[1][1] - n[0]))
    fields = ([flip for _, flip in run] for _, run in runs)
    return tuple(Swizzle(len(field), field[0][1], field[0][0]) for field in fields)


def _bank(offset: int, flips: Sequence[tuple[int, int]], span: int) -> int:
    flipped_bits = ((offset >> shift + low & 1) << low for shift, low in flips)
    return functools.reduce(operator.xor, flipped_bits, offset % span)


@dataclass(frozen=True)
class TileShape:
    """`outer` by `depth` elements, in lines along depth, or along outer if `transposed`.

    Lines longer than `pitch` are cut into panels, which lie one after another. A copy that cannot
    swizzle leaves a gap of `padding` after each line instead.
    """

    dtype: DType
    outer: int
    depth: int
    transposed: bool
    pitch: int
    swizzles: tuple[Swizzle, ...] = ()
    padding: int = 0
    alignment: int = 1  # of each panel, if it has no swizzle

    @staticmethod
    def of(
        dtype: DType,
        outer: int,
        depth: int,
        transposed: bool,
        dense: bool,
        row_bytes: int = SWIZZLE_ROW,
    ) -> TileShape:
        """As TMA and wgmma have it. A `dense` tile's lines are not rounded up to swizzle rows."""
        row_bytes, length = (SWIZZLE_ROW, outer) if transposed else (row_bytes, depth)
        row, swizzle = row_bytes // dtype.bytes, standard_swizzle(dtype, row_bytes)
        is_whole = length % row if dense else row % length == 0 and not transposed
        pitch = length if is_whole else row
        return TileShape(dtype, outer, depth, transposed, pitch, (swizzle,))

    @staticmethod
    def plain(dtype: DType, outer: int, depth: int, transposed: bool) -> TileShape:
        """With no swizzle. A line that is too long for one box is cut into equal parts."""
        unit, length = SWIZZLE_UNIT // dtype.bytes, outer if transposed else depth
        pitch = next((n for n in range(LONGEST_BOX, 0, -unit) if length % n == 0), length)
        alignment = BOX_ALIGNMENT // dtype.bytes
        return TileShape(dtype, outer, depth, transposed, pitch, alignment=alignment)

    def suited_to(
        self, chip: Chip, reader: MmaAtom | None = None, *, is_turned: bool = False
    ) -> TileShape:
        """By default, its reader is the chip's usual atom. Threads may write it turned."""
        if chip.matrix_loads or chip.lanes == 1:
            return self
        return _for_plain_loads(self, chip, reader, is_turned)

    @property
    def lines(self) -> int:
        return self.depth if self.transposed else self.outer

    @property
    def length(self) -> int:
        return self.outer if self.transposed else self.depth

    @property
    def has_whole_rows(self) -> bool:
        row = self.pitch * self.dtype.bytes
        is_short = row in SWIZZLE_WIDTHS and self.swizzles == (standard_swizzle(self.dtype, row),)
        return row == SWIZZLE_ROW or is_short

    @functools.cached_property
    def panel(self) -> int:
        period = max((each.period for each in self.swizzles), default=self.alignment)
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

    @functools.cached_property
    def layout(self) -> Layout:
        """From `(outer, depth)` to an offset before swizzling."""
        panels = Layout((self.pitch, self.panels), (1, self.panel))
        along = panels if self.panels > 1 else panels.modes[0]
        across = Layout(self.lines, self.pitch + self.padding)
        return make_layout(*flipped(self.transposed, across, along))

    def slot(self, array: Array, number: Index, sharing: int = 1) -> SharedTile:
        """The nth in an array. So many neighbours along a line may share each element."""
        down, across = flipped(self.transposed, 1, sharing)
        extents, start = (self.outer * down, self.depth * across), number * self.size
        return SharedTile(
            array, extents, lambda i, k: self.layout(i // down, k // across), self.swizzles, start
        )

    def element_at(self, offset: Index) -> tuple[Index, Index]:
        """The line that an offset holds, and the place along it. Either may be padding."""
        plain = swizzled(offset, self.swizzles)
        along = plain // self.panel * self.pitch + plain % self.panel % self.pitch
        return plain % self.panel // self.pitch, along


@functools.lru_cache(maxsize=1024)
def _for_plain_loads(
    shape: TileShape, chip: Chip, reader: MmaAtom | None, is_turned: bool
) -> TileShape:
    """Without ldmatrix, the swizzle must suit the atom's lanes, whichever way they read a tile."""
    dtype, length = shape.dtype, shape.length
    pitch = shape.pitch if length & length - 1 else length
    atoms = (each.warp for each in chip.atoms if each.operand is dtype)
    usual = min(atoms, key=lambda each: (each.m, -each.k), default=fma_atom(dtype, chip.lanes))
    atom = reader if reader and reader.operand.bits == dtype.bits else usual
    width = math.gcd(SWIZZLE_UNIT // dtype.bytes, length)
    accesses: list[WarpAccess] = [
        (run_in(atom.a, atom.m), lambda n: atom.a(n, 0) % atom.m * pitch + atom.a(n, 0) // atom.m),
        (1, lambda n: atom.a(n, 0) // atom.m * pitch + atom.a(n, 0) % atom.m),
        # Threads fill it along its lines or across them, and turn it by reading across.
        (width, lambda n: n * width),
        (width, lambda n: n * pitch),
        (1, lambda n: n // pitch * width * pitch + n % pitch),
    ]
    along = accesses[0]
    if is_turned:

        def in_blocks(across: int) -> WarpAccess:
            side = TURNING_LANES
            return TURNED_DEPTH, lambda n: n % side * across * pitch + n // side * TURNED_DEPTH

        accesses[1:] = (in_blocks(width >> n) for n in range(width.bit_length() - 1))
    elif chip.transposing_loads and dtype.bits <= 16 and not atom.is_fma:
        run, columns = TRANSPOSED_BYTES // dtype.bytes, TRANSPOSED_COLUMNS

        def named(lane: int) -> int:
            line, along = divmod(lane % columns * run, columns)
            k, row = divmod(atom.a(lane - lane % columns, 0), atom.m)
            return int((k + line) * pitch + row + along)

        accesses[1] = run, named
        accesses[:2] = flipped(shape.transposed, *accesses[:2])
    if chip.read_together and along[0] * dtype.bytes == SWIZZLE_UNIT and not shape.transposed:
        lanes = {1 << bit: lane for bit, lane in enumerate(chip.read_together)}
        accesses.insert(0, (along[0], lambda n: along[1](lanes.get(n, 0))))
    swizzles = spreading(accesses, dtype, shape.lines * pitch, chip)
    return replace(shape, pitch=pitch, swizzles=swizzles)


@dataclass(frozen=True)
class SharedTile:
    """A matrix whose element lies at `start`, plus its `plain` offset under the swizzles."""

    array: Array
    extents: tuple[int, ...]
    plain: Callable[[Index, Index], Index]
    swizzles: tuple[Swizzle, ...]
    start: Index

    @property
    def dtype(self) -> DType:
        return self.array.dtype

    @property
    def unit(self) -> int:
        """The longest vector that stays together."""
        kept = (1 << each.base for each in self.swizzles if each.bits)
        return min([SWIZZLE_UNIT // self.dtype.bytes, *kept])

    def offset(self, outer: Index, depth: Index) -> Index:
        return self._true(self.plain(outer, depth))

    def read(self, outer: Index, depth: Index, width: int = 1, *, down: bool = False) -> Value:
        """Neighbouring elements along depth, or `down` the outer mode."""
        places = [(outer + n, depth) if down else (outer, depth + n) for n in range(width)]
        offsets = [self.plain(*place) for place in places]
        distinct, load = list(dict.fromkeys(offsets)), IndexEmitter.current().load
        run = self._run(distinct)
        parts = [load(self.array, self._true(first), run) for first in distinct[::run]]
        return permute(parts, map(distinct.index, offsets))

    def write(self, outer: Index, depth: Index, value: Value) -> None:
        offsets = [self.plain(outer, depth + n) for n in range(value.width)]
        run, indices = self._run(offsets), IndexEmitter.current()
        for n in range(0, value.width, run):
            at = self._true(offsets[n])
            self.array.store(indices.index(at), value[n : n + run], alignment=indices.alignment(at))

    def _true(self, plain: Index) -> Index:
        offset: Index = self.start + swizzled(plain, self.swizzles)
        return offset

    def _run(self, offsets: Sequence[Index]) -> int:
        """The length of the aligned vectors that these offsets make."""
        run = math.gcd(len(offsets), self.unit)
        while any(each.alignment % run for each in offsets[::run]) or any(
            each is not offsets[n - n % run] + n % run for n, each in enumerate(offsets)
        ):
            run //= 2
        return run
