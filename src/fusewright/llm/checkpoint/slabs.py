"""Puts a matrix's arrays together from slabs, so that only a slab is ever held twice."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from fusewright.core.dtypes import Array
from fusewright.core.system.array_cache import ArrayLayout
from fusewright.ops.packed import Encoding
from fusewright.runtime import host


def layout_of(encoding: Encoding, shape: Sequence[int]) -> ArrayLayout:
    *rows, columns = shape
    return [(table.held, (*rows, table.entries(columns))) for table in encoding.tables]


def filled(layout: ArrayLayout, slabs: Iterable[Iterable[Array]]) -> list[Array]:
    """Each slab has the next values of every array."""
    rests = [host.allocate(math.prod(s) * t.bytes).array.view(t.numpy) for t, s in layout]
    arrays = [rest.reshape(shape) for rest, (_, shape) in zip(rests, layout, strict=True)]
    for slab in slabs:
        for place, values in enumerate(slab):
            rests[place][: values.size] = values.reshape(-1)
            rests[place] = rests[place][values.size :]
    assert not any(map(len, rests))
    return arrays
