"""A product by plain multiply-adds: each lane adds outer products to its own block of sums."""

from __future__ import annotations

import itertools

from fusewright.core.dtypes import DType
from fusewright.core.index import Index
from fusewright.kernel import ir
from fusewright.kernel.atom import MmaAtom, run_in
from fusewright.language.indices import IndexEmitter
from fusewright.language.matrices import mma
from fusewright.language.tile.operands import Fragments
from fusewright.language.tile.tensor import Tensor
from fusewright.language.tracer import current
from fusewright.language.values import fma, join, permute
from fusewright.target.chip import Family

_MANY_SUMS = 96  # of a lane


def add_outer_products(
    atom: MmaAtom, c: Tensor, a: Fragments, b: Fragments, steps: range, unrolled: bool
) -> None:
    """An atom in the chip's table is made of packed dot products."""
    add = _add_dots if atom in current().chip.atoms else _add_products
    # They are too many to write out, unless registers must be indexed.
    indices, is_indexed = IndexEmitter.current(), any(isinstance(x.tile, Tensor) for x in (a, b))
    length = _written_out(atom, c.size, unrolled)
    if trips := 0 if is_indexed else len(steps) // length:
        with indices.loop(trip := indices.axis("step", trips)):
            for step in steps[:length]:
                add(atom, c, a, b, trip.index * length + step)
    for step in steps[trips * length :]:
        add(atom, c, a, b, step)
        if add is _add_products and current().chip.family is Family.AMD:
            # Or LLVM keeps the widened operands until a sum is stored.
            sums = tuple(each.ir for each in c.load())
            current().add(ir.SchedulingBarrier, ir.Crossing.NOTHING, sums)


def _add_dots(atom: MmaAtom, c: Tensor, a: Fragments, b: Fragments, step: Index | int) -> None:
    pairs = itertools.product(*(x.load(range(x.count), step) for x in (b, a)))
    count, values = atom.c.modes[1].size, c.load()
    sums = (values[n : n + count] for n in range(0, values.width, count))
    c.store(join([mma(atom, x, y, own) for (y, x), own in zip(pairs, sums, strict=True)]))


def _add_products(atom: MmaAtom, c: Tensor, a: Fragments, b: Fragments, step: Index | int) -> None:
    """Two rows at a time, which is the order that ptxas finds the fewest bank conflicts for."""
    columns, rows = (count for count, _ in atom.c.modes[1].leaves)
    height, width = rows * a.count, columns * b.count
    bands = [[(i + n, j) for n in range(2) for j in range(width)] for i in range(0, height, 2)]
    places = [[(j // columns * height + i) * columns + j % columns for i, j in x] for x in bands]
    order = [place for own in places for place in own]
    right, left = (join(x.load(range(x.count), step)).to(atom.accumulator) for x in (b, a))
    values, parts = c.load(), []
    for pairs, own in zip(bands, places, strict=True):
        sums = values[own]
        for k in range(atom.k):
            lefts, rights = ([pair[side] * atom.k + k for pair in pairs] for side in range(2))
            sums = fma(left[lefts], right[rights], sums)
        parts.append(sums)
    c.store(permute(parts, sorted(range(len(order)), key=order.__getitem__)))


def _written_out(atom: MmaAtom, sums: int, unrolled: bool) -> int:
    """The steps in a trip of the loop. ptxas loads for each while it multiplies the one before."""
    if current().chip.family is not Family.NVIDIA or atom.operand is not DType.F32:
        return 1
    # With B along K too, it needs its spare registers to move the sums from bank to bank.
    if sums > _MANY_SUMS and run_in(atom.c, atom.m) < atom.k:
        return 1
    return 8 if unrolled else 2
