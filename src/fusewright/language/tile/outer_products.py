"""A product by plain multiply-adds: each lane adds outer products to its own block of sums."""

from __future__ import annotations

from fusewright.core.dtypes import DType
from fusewright.core.index import Index
from fusewright.kernel.atom import MmaAtom, run_in
from fusewright.language.indices import IndexEmitter
from fusewright.language.tile.operands import Fragments
from fusewright.language.tile.tensor import Tensor
from fusewright.language.tracer import current
from fusewright.language.values import fma, join, permute
from fusewright.target.chip import Family

_MANY_SUMS = 96  # of a lane


def add_outer_products(
    atom: MmaAtom, c: Tensor, a: Fragments, b: Fragments, steps: range, unrolled: bool
) -> None:
    """Two rows at a time, which is the order that ptxas finds the fewest bank conflicts for."""
    columns, rows = (count for count, _ in atom.c.modes[1].leaves)
    height, width = rows * a.count, columns * b.count
    bands = [[(i + n, j) for n in range(2) for j in range(width)] for i in range(0, height, 2)]
    places = [[(j // columns * height + i) * columns + j % columns for i, j in x] for x in bands]
    order = [place for own in places for place in own]

    def add(step: Index | int) -> None:
        right, left = (join(x.load(range(x.count), step)).to(atom.accumulator) for x in (b, a))
        values, parts = c.load(), []
        for pairs, own in zip(bands, places, strict=True):
            sums = values[own]
            for k in range(atom.k):
                lefts, rights = ([pair[side] * atom.k + k for pair in pairs] for side in range(2))
                sums = fma(left[lefts], right[rights], sums)
            parts.append(sums)
        c.store(permute(parts, sorted(range(len(order)), key=order.__getitem__)))

    # They are too many to write out, unless registers must be indexed.
    indices, is_indexed = IndexEmitter.current(), any(isinstance(x.tile, Tensor) for x in (a, b))
    length = _written_out(atom, c.size, unrolled)
    if trips := 0 if is_indexed else len(steps) // length:
        with indices.loop(trip := indices.axis("step", trips)):
            for step in steps[:length]:
                add(trip.index * length + step)
    for step in steps[trips * length :]:
        add(step)


def _written_out(atom: MmaAtom, sums: int, unrolled: bool) -> int:
    """The steps in a trip of the loop. ptxas loads for each while it multiplies the one before."""
    if current().chip.family is not Family.NVIDIA or atom.operand is not DType.F32:
        return 1
    # With B along K too, it needs its spare registers to move the sums from bank to bank.
    if sums > _MANY_SUMS and run_in(atom.c, atom.m) < atom.k:
        return 1
    return 8 if unrolled else 2
