"""A product by plain multiply-adds: each lane adds outer products to its own block of sums."""

from __future__ import annotations

from fusewright.core.index import Index
from fusewright.kernel.atom import MmaAtom
from fusewright.language.indices import IndexEmitter
from fusewright.language.tile.operands import Fragments
from fusewright.language.tile.tensor import Tensor
from fusewright.language.values import fma, join, permute

_WRITTEN_OUT = 2  # steps in a trip of the loop


def add_outer_products(atom: MmaAtom, c: Tensor, a: Fragments, b: Fragments, steps: range) -> None:
    columns, rows = (count for count, _ in atom.c.modes[1].leaves)
    # Back and forth, so that each multiply-add finds an operand of the last in the reuse cache.
    across = range(columns * b.count)
    pairs = [(i, j) for i in range(rows * a.count) for j in across[:: -1 if i % 2 else 1]]
    places = [(j // columns * a.count * rows + i) * columns + j % columns for i, j in pairs]

    def add(step: Index | int) -> None:
        right, left = (join(x.load(range(x.count), step)).to(atom.accumulator) for x in (b, a))
        sums = c.load()[places]
        for k in range(atom.k):
            lefts, rights = ([pair[side] * atom.k + k for pair in pairs] for side in range(2))
            sums = fma(left[lefts], right[rights], sums)
        c.store(permute([sums], sorted(range(len(places)), key=places.__getitem__)))

    # They are too many to write out, unless registers must be indexed.
    indices, is_indexed = IndexEmitter.current(), any(isinstance(x.tile, Tensor) for x in (a, b))
    trips = 0 if is_indexed else len(steps) // _WRITTEN_OUT
    if trips:
        with indices.loop(trip := indices.axis("step", trips)):
            for step in steps[:_WRITTEN_OUT]:
                add(trip.index * _WRITTEN_OUT + step)
    for step in steps[trips * _WRITTEN_OUT :]:
        add(step)
