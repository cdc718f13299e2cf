"""Whether an index fits an int32, where its dimensions' own bounds are too generous to tell."""

from __future__ import annotations

import functools
import math
from collections import Counter

from fusewright.core.extents import Dimension, assume_below
from fusewright.core.index import Atom, Index, Quotient, Remainder
from fusewright.core.strides import Least, StridedProduct, span

_HEADROOM = 64  # times the likely sizes, which a plan with 32-bit indices must still serve

_Majorant = tuple[float, Counter[Dimension]]  # a number times a product of dimensions


def fits_int32(index: Index) -> bool:
    """If it does for all sizes anywhere near the likely ones, it is assumed to."""
    if max(map(abs, index.bounds)) < 2**31:
        return True
    low, high = map(_majorant, span(index))
    powers = low[1] | high[1]
    work = math.prod(each.index.number for each in sorted(powers.elements(), key=str))
    room = _HEADROOM ** max(powers.values(), default=0)
    limit = 2**31 >> math.ceil(math.log2(max(low[0], high[0], 1) + 1))
    return assume_below(work, limit, room)


@functools.lru_cache(1 << 12)
def _majorant(extent: Index) -> _Majorant:
    """What its magnitude never passes."""
    total, dimensions = float(abs(extent.constant)), Counter[Dimension]()
    for atom, factor in extent.terms:
        found = _of_atom(atom)
        total, dimensions = total + abs(factor) * found[0], dimensions | found[1]
    return total, dimensions


def _of_atom(atom: Atom) -> _Majorant:
    if isinstance(atom, Dimension) and atom.least > 0:
        return 1, Counter([atom])
    parts = [_majorant(part) for part in atom.parts]
    if isinstance(atom, StridedProduct):
        return math.prod(n for n, _ in parts), sum((each for _, each in parts), Counter())
    if isinstance(atom, Quotient):
        return math.ceil(parts[0][0] / (1 if atom.is_strided else atom.divisor)), parts[0][1]
    if isinstance(atom, Least) or (isinstance(atom, Remainder) and atom.is_strided):
        return max(n for n, _ in parts), parts[0][1] | parts[1][1]
    return max(map(abs, atom.bounds)), Counter()
