"""Products whose fragments are loaded a few bands before they are multiplied."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence

from fusewright.language.control import Variable
from fusewright.language.hints import scheduling_barrier
from fusewright.language.tile.operands import Fragments, Tile
from fusewright.language.tile.tensor import Tensor
from fusewright.language.tile.tf32 import to_tf32
from fusewright.language.tile.tiled_mma import TiledMma
from fusewright.language.values import Value, join, spread


class RollingMma(TiledMma):
    """A band's registers take a later fragment of A as soon as its products have started.

    So loads lie evenly among products. The last bands of a step stay in registers, and are
    multiplied while the next step's tiles are stored and later ones are asked for.
    """

    MOST_BANDS = 4  # that are in registers at once

    def begin(self, dots: Sequence[tuple[Tensor, Hashable, Hashable]]) -> None:
        """Each dot has an accumulator, and the names of its operands."""
        self._dots, (_, self._bands, self._atoms) = dots, self._shape_of(dots[0][0])
        self._ahead = max(n for n in range(1, self.MOST_BANDS + 1) if self._bands % n == 0)

        def zeros(side: int, count: int) -> dict[Hashable, list[Variable]]:
            zero = spread(0, self._warp_atom.operands[side], (self._a, self._b)[side].values)
            return {dot[1 + side]: [Variable(zero) for _ in range(count)] for dot in dots}

        self._lefts, self._rights = zeros(0, self._ahead), zeros(1, self._atoms)

    def roll(self, a: Mapping[Hashable, Tile], b: Mapping[Hashable, Tile]) -> None:
        """Adds the products that were left, and all but the last of these tiles'."""
        lefts = {name: Fragments(self._a, tile) for name, tile in a.items()}
        rights = {name: Fragments(self._b, tile) for name, tile in b.items()}
        count, loaded = next(iter(lefts.values())).steps * self._bands, 0
        # The bands of each depth in turn, numbered from the first of these tiles.
        for number in range(-self._ahead, count - self._ahead):
            self._add(number % self._bands)
            if number >= -1:  # the tiles' stores and copies have the bands before to themselves
                self._load_lefts(lefts, range(loaded, loaded := number + self._ahead + 1))
            if (number + 1) % self._bands == 0:
                self._load_rights(rights, (number + 1) // self._bands)
            if number >= -2:
                scheduling_barrier()

    def end(self) -> None:
        """Adds the products that were left."""
        for band in range(self._bands - self._ahead, self._bands):
            self._add(band)

    def _load_lefts(self, tiles: Mapping[Hashable, Fragments], numbers: Iterable[int]) -> None:
        for number in numbers:
            step, band = divmod(number, self._bands)
            for name, fragments in tiles.items():
                self._lefts[name][band % self._ahead].set(*fragments.load([band], step))

    def _load_rights(self, tiles: Mapping[Hashable, Fragments], step: int) -> None:
        for name, fragments in tiles.items():
            loaded = fragments.load(range(self._atoms), step)
            for variable, value in zip(self._rights[name], loaded, strict=True):
                variable.set(value)

    def _add(self, band: int) -> None:
        def ready(held: Variable) -> Value:
            return to_tf32(held.get()) if self._warp_atom.is_tf32 else held.get()

        for total, a, b in self._dots:
            left, sums = ready(self._lefts[a][band % self._ahead]), total[:, band, :]
            values, count = sums.load(), self._c.values
            own = [values[n : n + count] for n in range(0, values.width, count)]
            sums.store(join(self._band(left, [*map(ready, self._rights[b])], own)))
