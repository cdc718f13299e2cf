"""How the warps of a block, and the lanes of each, share the three matrices of a product."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from fusewright.core.algebra import composition, right_inverse
from fusewright.core.index import Index
from fusewright.core.layout import Layout, make_layout
from fusewright.kernel.atom import MmaAtom
from fusewright.language.indices import thread_index
from fusewright.language.tile.tensor import Tensor
from fusewright.language.tile.tiled_copy import extents
from fusewright.language.tracer import current, error


class Side(Enum):
    A = "A"  # (m, k)
    B = "B"  # (n, k)
    C = "C"  # (m, n)


@dataclass(frozen=True)
class Arrangement:
    """`warps` numbers a grid of warps. They take turns along `m`, and each has a run of `n`."""

    atom: MmaAtom
    warps: Layout

    @property
    def counts(self) -> tuple[int, int]:
        down, across = self.warps.modes
        return down.size, across.size

    def first(self, side: Side, count: int, number: int) -> Index:
        """The first row of this warp's nth atom of A or of B, of which it has `count`."""
        warp = Index.of(right_inverse(self.warps)(thread_index() // current().chip.lanes))
        down = self.counts[0]
        if side is Side.A:
            return (warp % down + number * down) * self.atom.m
        return (warp // down % self.counts[1] * count + number) * self.atom.n

    def place(self, lane: Index, number: int) -> tuple[Index, Index]:
        """The row and the column, in an atom, of a lane's nth result."""
        at = Index.of(self.atom.c(lane, number))
        return at % self.atom.m, at // self.atom.m

    def fragment_shape(self, side: Side, shape: tuple[int, ...]) -> tuple[int, int, int]:
        """A lane's values in one atom, and the number of atoms along each mode of a tile."""
        layout, sizes, sharers = self._facts(side)
        units = tuple(size * count for size, count in zip(sizes, sharers, strict=True))
        if len(shape) != 2 or any(n < 1 or n % unit for n, unit in zip(shape, units, strict=True)):
            raise error(
                f"a tile of {side.value} for {self.counts} warps of {self.atom.name} "
                f"is a multiple of {units}, not {shape}"
            )
        return layout.modes[1].size, shape[0] // units[0], shape[1] // units[1]

    def layout_tv(self, side: Side, shape: tuple[int, ...]) -> Layout:
        """From `(thread, value, atom along mode 0, atom along mode 1)` to an index in a tile."""
        (_, *repeats), atom, rows = self.fragment_shape(side, shape), self.atom, shape[0]
        layout, sizes, _ = self._facts(side)
        lane, value = composition(Layout(sizes, (1, rows)), layout).modes
        warp_strides, first_stride = {
            Side.A: ((atom.m, 0), atom.m * self.counts[0]),
            Side.B: ((0, atom.n * repeats[0]), atom.n),
            Side.C: ((atom.m, atom.n * repeats[1] * rows), atom.m * self.counts[0]),
        }[side]
        warp = composition(Layout(self.counts, warp_strides), right_inverse(self.warps))
        again = Layout(repeats[0], first_stride), Layout(repeats[1], sizes[1] * rows)
        return make_layout(make_layout(lane, warp), value, *again)

    def partition(self, side: Side, tile: Tensor) -> Tensor:
        shares = composition(tile, self.layout_tv(side, extents(tile)))
        part: Tensor = shares[thread_index(), :, :, :]
        return part

    def _facts(self, side: Side) -> tuple[Layout, tuple[int, int], tuple[int, int]]:
        """An atom's layout and extents, and how many warps share each mode."""
        atom, (down, across) = self.atom, self.counts
        return {
            Side.A: (atom.a, (atom.m, atom.k), (down, 1)),
            Side.B: (atom.b, (atom.n, atom.k), (across, 1)),
            Side.C: (atom.c, (atom.m, atom.n), (down, across)),
        }[side]
