"""Engines multiply two tiles into accumulators. They differ in the atom, and in how it is fed.

An accumulator is a list with one variable for each *band* of `atom.m` rows that a warp has. A
variable is a run of the atom's `c` fragments, one for each `atom.n` columns.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.index import Index
from fusewright.core.layout import Layout, Nested
from fusewright.kernel.atom import MmaAtom, WgmmaAtom
from fusewright.kernel.ir import SWIZZLE_UNIT
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.gpu.rings import Elements, Tile
from fusewright.schedule.gpu.swizzle import flipped
from fusewright.schedule.loops import evaluate, evaluate_narrow
from fusewright.schedule.vectors import vector_index
from fusewright.target.chip import Chip

Atom = MmaAtom | WgmmaAtom
Accumulator = list[lang.Variable]
Left = Elements | lang.Value  # a value is one band's `a` fragments, all along depth

_FMA = "fma"
_MATRIX_ROWS, _MOST_MATRICES, _REGISTER_BYTES = 8, 4, 4


def fma_atom(dtype: DType, lanes: int) -> MmaAtom:
    """Plain multiply-adds, for the types and chips that have no exact matrix instruction."""
    m, none = lanes // 2, Layout(1, 0)
    c = Layout(((4, lanes // 4), (2, 2)), ((2 * m, 1), (m, m // 2)))
    return MmaAtom(_FMA, m, 8, SWIZZLE_UNIT // dtype.bytes, dtype, dtype.wide, none, none, c)


@functools.cache
def warp_atom(atom: Atom) -> MmaAtom:
    """One warp's part, as the engines see it: a lane's sums lie along rows.

    An instruction whose sums lie down columns computes the transpose, with its operands exchanged.
    """
    if isinstance(atom, WgmmaAtom):
        return atom.warp
    if not is_exchanged(atom):
        return atom
    lanes, values = (Layout(mode.shape, _transposed(mode.stride, atom)) for mode in atom.c.modes)
    c = Layout((lanes.shape, values.shape), (lanes.stride, values.stride))
    right, left = atom.operands
    return MmaAtom(
        atom.name, atom.n, atom.m, atom.k, left, atom.accumulator, atom.b, atom.a, c, right
    )


def is_exchanged(atom: MmaAtom) -> bool:
    return bool(atom.c(0, 1) < atom.m)


def _transposed(stride: Nested, atom: MmaAtom) -> Nested:
    if isinstance(stride, int):
        return stride * atom.n if stride < atom.m else stride // atom.m
    return tuple(_transposed(each, atom) for each in stride)


def is_fma(atom: Atom) -> bool:
    return atom.name == _FMA


def transposes(atom: Atom, chip: Chip) -> bool:
    """Whether it can be fed from a tile whose lines run across depth."""
    if isinstance(atom, WgmmaAtom):
        return atom.transposes
    return is_fma(atom) or (chip.matrix_loads and atom.operand.bits == 16)


def feeds_itself(atom: Atom) -> bool:
    """Whether a run of result fragments is, lane for lane, an `a` fragment."""
    warp = warp_atom(atom)
    if is_fma(atom) or warp.a.size != warp.m * warp.k or warp.k % warp.n:
        return False
    lanes, values = (mode.size for mode in warp.c.modes)
    return all(
        warp.a(lane, n) == warp.c(lane, n % values) + n // values * warp.m * warp.n
        for lane in range(lanes)
        for n in range(warp.a.modes[1].size)
    )


class Engine:
    """A block's tile of `rows` by `columns`, shared among `warps` along each."""

    is_asynchronous = False

    def __init__(
        self,
        emitter: Emitter,
        atom: Atom,
        thread: Index,
        rows: int,
        columns: int,
        warps: Sequence[int],
    ) -> None:
        self.emitter, self.atom, self.warps = emitter, warp_atom(atom), warps
        self.instruction = atom
        lanes = emitter.chip.lanes
        self.warp, self.lane = thread // lanes, thread % lanes
        self.bands, self.columns = rows // warps[0] // self.atom.m, columns // warps[1]
        self.first_column = self.warp // warps[0] * self.columns
        self.values = self.atom.c.modes[1].size  # of a fragment
        self.width = self.columns // self.atom.n * self.values

    def first_row(self, band: int) -> Index:
        return (self.warp % self.warps[0] + band * self.warps[0]) * self.atom.m

    def place(self, number: Index | int) -> tuple[Index, Index]:
        """The row within a band, and the column within the warp's, of a lane's nth value."""
        at = Index.of(self.atom.c(self.lane, number % self.values))
        return at % self.atom.m, at // self.atom.m + number // self.values * self.atom.n

    def zeros(self) -> Accumulator:
        zero = lang.spread(0, self.atom.accumulator, self.width)
        return [lang.Variable(zero) for _ in range(self.bands)]

    def multiply(self, into: Accumulator, a: Left, b: Elements, depth: int) -> None:
        """Adds `a @ b.T`, over the first `depth` of their tiles."""
        raise NotImplementedError

    def product(self, a: Left, b: Elements, depth: int) -> Accumulator:
        into = self.zeros()
        self.multiply(into, a, b, depth)
        return into

    def finish(self, pending: int = 0) -> None:
        """Waits for all but the latest `pending` multiplications."""

    def _left(self, a: Left, band: int, start: int) -> lang.Value:
        atom, count = self.atom, self.atom.a.modes[1].size
        if isinstance(a, lang.Value):
            return a[start // atom.k * count : (start // atom.k + 1) * count]
        return self._fragments(a, 0, [self.first_row(band)], start)[0]

    def _fragments(
        self, source: Elements, side: int, firsts: Sequence[Index], start: int
    ) -> list[lang.Value]:
        """An operand's fragments at several places along its outer axis."""
        atom, dtype = self.atom, self.atom.operands[side]
        layout, extent = ((atom.a, atom.m), (atom.b, atom.n))[side]
        count, run = layout.modes[1].size, _REGISTER_BYTES // dtype.bytes
        if not (isinstance(source, Tile) and self.emitter.chip.matrix_loads):
            runs = (n for n in (16, 8, 4, 2, 1) if n <= count and n * dtype.bytes <= SWIZZLE_UNIT)
            run = next(n for n in runs if layout(0, n - 1) == (n - 1) * extent)
            places = [layout(self.lane, vector_index(run) + n) for n in range(0, count, run)]
            parts = (
                [source(f + at % extent, at // extent + start) for at in places] for f in firsts
            )
            values = ([evaluate_narrow(self.emitter, part) for part in each] for each in parts)
            return [lang.join([lang.spread(v, dtype, run) for v in each]) for each in values]
        registers, tiles, found = count // run, source.tiles, []
        for done in range(0, len(firsts), together := _MOST_MATRICES // registers):
            matrices = min(together, len(firsts) - done) * registers
            matrix, line = self.lane // _MATRIX_ROWS % matrices, self.lane % _MATRIX_ROWS
            at = Index.of(layout(0, matrix % registers * run))
            outer, depth = (
                firsts[done] + matrix // registers * extent + at % extent,
                at // extent + start,
            )
            corner = (outer, depth + line) if tiles.shape.transposed else (outer + line, depth)
            offset = self.emitter.index(tiles.offset(source.slot, *corner))
            loaded = lang.load_matrices(
                tiles.array, offset, matrices, transposed=tiles.shape.transposed
            )
            found += [loaded[n : n + count] for n in range(0, loaded.width, count)]
        return found


class WarpEngine(Engine):
    """Each warp loads its own fragments."""

    def multiply(self, into: Accumulator, a: Left, b: Elements, depth: int) -> None:
        atom, values = self.atom, self.values
        firsts = [self.first_column + n for n in range(0, self.columns, atom.n)]
        wholes = [variable.get() for variable in into]
        sums = [[whole[n : n + values] for n in range(0, self.width, values)] for whole in wholes]
        with self.emitter.scope():
            for start in range(0, depth, atom.k):
                rights = self._fragments(b, 1, firsts, start)
                for band in range(self.bands):
                    left = self._left(a, band, start)
                    pairs = zip(rights, sums[band], strict=True)
                    sums[band] = [self._mma(left, right, c) for right, c in pairs]
        for variable, parts in zip(into, sums, strict=True):
            variable.set(lang.join(parts))

    def _mma(self, a: lang.Value, b: lang.Value, c: lang.Value) -> lang.Value:
        assert isinstance(self.instruction, MmaAtom)
        return lang.mma(self.instruction, *flipped(is_exchanged(self.instruction), a, b), c)


class GroupEngine(Engine):
    """Groups of warps multiply straight out of shared memory, while the threads go on."""

    is_asynchronous = True

    def __init__(
        self,
        emitter: Emitter,
        atom: WgmmaAtom,
        thread: Index,
        rows: int,
        columns: int,
        warps: Sequence[int],
    ) -> None:
        super().__init__(emitter, atom, thread, rows, columns, warps)
        self.group_atom = atom

    def multiply(
        self, into: Accumulator, a: Left, b: Elements, depth: int, *, anew: bool = False
    ) -> None:
        assert isinstance(b, Tile)
        products = []
        with self.emitter.scope():
            for start in range(0, depth, self.atom.k):
                right = self._shared(b, Index.of(0), start)
                for band, variable in enumerate(into):
                    first = self.first_row(band) // self.group_atom.m * self.group_atom.m
                    left = (
                        self._shared(a, first, start)
                        if isinstance(a, Tile)
                        else self._left(a, band, start)
                    )
                    products.append(lang.WgmmaProduct(variable, left, right, anew and not start))
        lang.wgmma(self.group_atom, products)

    def product(self, a: Left, b: Elements, depth: int) -> Accumulator:
        into = [lang.Variable.unset(self.atom.accumulator, self.width) for _ in range(self.bands)]
        self.multiply(into, a, b, depth, anew=True)
        return into

    def finish(self, pending: int = 0) -> None:
        lang.await_wgmma(pending)

    def _shared(self, tile: Tile, first: Index, start: int) -> lang.SharedOperand:
        shape = tile.tiles.shape
        assert shape.pitch == shape.row
        offset = self.emitter.index(tile.slot * shape.size + shape.plain(first, Index.of(start)))
        return lang.SharedOperand(tile.tiles.array, offset, shape.transposed, shape.panel)


class FmaEngine(Engine):
    """Each thread multiplies the few rows and columns of its results, a vector of depth a time."""

    def multiply(self, into: Accumulator, a: Left, b: Elements, depth: int) -> None:
        assert not isinstance(a, lang.Value)
        emitter, k, dtype = self.emitter, self.atom.k, self.atom.accumulator
        places = [self.place(number) for number in range(self.width)]
        rows, columns = (list(dict.fromkeys(each)) for each in zip(*places, strict=True))
        step = emitter.axis("step", -(-depth // k))

        def operand(source: Elements, outers: list[Index], picks: list[int]) -> list[lang.Value]:
            along = step.index * k + vector_index(k)
            lines = [
                lang.spread(evaluate(emitter, source(o, along)).to(dtype), dtype, k) for o in outers
            ]
            return [lang.permute(lines, (pick * k + n for pick in picks)) for n in range(k)]

        with emitter.loop(step), emitter.scope():
            firsts = [self.first_column + column for column in columns]
            rights = operand(b, firsts, [columns.index(column) for _, column in places])
            for band, variable in enumerate(into):
                firsts = [self.first_row(band) + row for row in rows]
                lefts = operand(a, firsts, [rows.index(row) for row, _ in places])
                total = variable.get()
                for left, right in zip(lefts, rights, strict=True):
                    total = lang.fma(left, right, total)
                variable.set(total)


@dataclass(frozen=True)
class Shape:
    """A block's tile of results, and the warps along each of its sides."""

    rows: int
    columns: int
    warps: tuple[int, int]

    def engine(self, emitter: Emitter, atom: Atom, thread: Index) -> Engine:
        if isinstance(atom, WgmmaAtom):
            return GroupEngine(emitter, atom, thread, self.rows, self.columns, self.warps)
        kind = FmaEngine if is_fma(atom) else WarpEngine
        return kind(emitter, atom, thread, self.rows, self.columns, self.warps)
