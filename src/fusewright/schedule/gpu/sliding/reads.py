"""Serves a thread's loads of patches by the fewest aligned reads of shared memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from fusewright import language as lang
from fusewright.core.index import Index
from fusewright.fusion import expr as e
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.vectors import pattern, vector_axis

Row = tuple[e.Source, Index]  # a patch, and an offset in it that loads share but for a constant


class SharedReads:
    """Each element is read and widened once, when the first value that needs it is fetched."""

    def __init__(
        self, emitter: Emitter, arrays: Mapping[e.Source, lang.Array], values: Sequence[e.Expr]
    ) -> None:
        self.emitter, self.arrays = emitter, arrays
        self._places = {load: _places(load) for load in self._loads(values)}
        self._needed: dict[Row, set[int]] = {}
        self._read: dict[tuple[Row, int], lang.Value] = {}
        for row, places in self._places.values():
            self._needed.setdefault(row, set()).update(places)

    def fetch(self, values: Sequence[e.Expr]) -> None:
        for load in self._loads(values):
            if load not in self.emitter.known:
                row, places = self._places[load]
                self.emitter.known[load] = lang.join([self._element(row, x) for x in places])

    def _loads(self, values: Sequence[e.Expr]) -> Iterator[e.Element]:
        nodes = e.walk(*values)
        return (x for x in nodes if isinstance(x, e.Element) and x.tensor in self.arrays)

    def _element(self, row: Row, place: int) -> lang.Value:
        if (row, place) not in self._read:
            array, base = self.arrays[row[0]], row[1]
            count = min(
                self.emitter.alignment(base), self.emitter.chip.vector_bytes // array.dtype.bytes
            )
            while not self._needed[row].issuperset(
                range(place // count * count, (place // count + 1) * count)
            ):
                count //= 2
            first = place // count * count
            run = self.emitter.load(array, base + first, count).to(array.dtype.wide)
            self._read |= {(row, first + each): run[each] for each in range(count)}
        return self._read[row, place]


def _places(load: e.Element) -> tuple[Row, list[int]]:
    axis = vector_axis(load.free)
    found = pattern(load.offset, axis) if axis else (load.offset, [0])
    assert found is not None
    start, steps = found
    return (load.tensor, start - start.constant), [start.constant + step for step in steps]
