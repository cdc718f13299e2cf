"""How the warps of a block, and the lanes of each, share the three matrices of a product."""

from __future__ import annotations

import operator

from fusewright.core.algebra import composition, right_inverse
from fusewright.core.index import Index
from fusewright.core.layout import Layout, make_layout
from fusewright.kernel.atom import MmaAtom
from fusewright.language.indices import thread_index
from fusewright.language.tile.tensor import Tensor
from fusewright.language.tile.tiled_copy import extents
from fusewright.language.tracer import current, error


class Partition:
    """How the warps share one matrix: A `(m, k)`, B `(n, k)` or C `(m, n)`.

    `warps` numbers a grid of them. They take turns along `m`, and each has a run of `n`.
    """

    def __init__(self, side: str, atom: MmaAtom, warps: Layout) -> None:
        self.side, self.atom, self._numbers = side, atom, right_inverse(warps)
        down, across = self.counts = warps.modes[0].size, warps.modes[1].size
        # An atom's layout and extents, and how many warps share each mode.
        self.layout, self.extents, self._sharers = {
            "A": (atom.a, (atom.m, atom.k), (down, 1)),
            "B": (atom.b, (atom.n, atom.k), (across, 1)),
            "C": (atom.c, (atom.m, atom.n), (down, across)),
        }[side]
        self.values = self.layout.modes[1].size  # of a lane, in one atom

    def first(self, count: int, number: int) -> Index:
        """The first row of this warp's nth atom along mode 0, of which it has `count`."""
        warp = Index.of(self._numbers(thread_index() // current().chip.lanes))
        down, across = self.counts
        if self.side == "B":
            return (warp // down % across * count + number) * self.atom.n
        return (warp % down + number * down) * self.atom.m

    def place(self, lane: Index | int, number: Index | int) -> tuple[Index, Index]:
        """The row and the column, in an atom, of a lane's nth value."""
        at = Index.of(self.layout(lane, number))
        return at % self.extents[0], at // self.extents[0]

    def fragment_shape(self, shape: tuple[int, ...]) -> tuple[int, int, int]:
        """A lane's values in one atom, and the number of atoms along each mode of a tile."""
        units = tuple(map(operator.mul, self.extents, self._sharers))
        if len(shape) != 2 or any(n < 1 or n % unit for n, unit in zip(shape, units, strict=True)):
            raise error(
                f"a tile of {self.side} for {self.counts} warps of {self.atom.name} "
                f"is a multiple of {units}, not {shape}"
            )
        return self.values, shape[0] // units[0], shape[1] // units[1]

    def layout_tv(self, shape: tuple[int, ...]) -> Layout:
        """From `(thread, value, atom along mode 0, atom along mode 1)` to an index in a tile."""
        (_, *repeats), atom, rows = self.fragment_shape(shape), self.atom, shape[0]
        lane, value = composition(Layout(self.extents, (1, rows)), self.layout).modes
        warp_strides, first_stride = {
            "A": ((atom.m, 0), atom.m * self.counts[0]),
            "B": ((0, atom.n * repeats[0]), atom.n),
            "C": ((atom.m, atom.n * repeats[1] * rows), atom.m * self.counts[0]),
        }[self.side]
        warp = composition(Layout(self.counts, warp_strides), self._numbers)
        again = Layout(repeats[0], first_stride), Layout(repeats[1], self.extents[1] * rows)
        return make_layout(make_layout(lane, warp), value, *again)

    def of(self, tile: Tensor) -> Tensor:
        """This thread's part."""
        part: Tensor = composition(tile, self.layout_tv(extents(tile)))[thread_index(), :, :, :]
        return part
