"""Brings a long top-k to forms that fill a chip."""

from __future__ import annotations

import math

from fusewright.core.extents import is_dynamic, likely
from fusewright.graph import builder as b
from fusewright.graph import nodes as g
from fusewright.ops.routines.merge_sort import SORTED_IN_A_BLOCK, can_sort, merge_sorted
from fusewright.target.chip import Chip

_FEW_WINNERS, _FEW_STEPS = 64, 1 << 15  # up to either, a CPU's pass for each winner is quicker
_CHUNK = 8192  # candidates that a GPU's block keeps in registers
_MOST_WINNERS = _CHUNK // 8  # of a chunk
_ALIGNMENT = 16


def lowered_ranking(node: g.TopK, chip: Chip) -> b.Proxy:
    x, count = b.Proxy(node.source), node.shape[-1]
    if _needs_sorting(node, chip) and can_sort(x, chip):
        return merge_sorted(x, node.shape, node.largest, chip)
    if chip.lanes == 1 or is_dynamic(count) or count > _MOST_WINNERS:
        return b.Proxy(node)
    # One winner needs one pass, so nothing has to be kept.
    is_busy = count == 1 and likely(node.size) >= chip.processors
    if is_busy or likely(x.shape[-1]) <= _CHUNK * (2 if count == 1 else 1):
        return b.Proxy(node)
    return _by_chunks(x, count, node.largest, chip)


def _needs_sorting(node: g.TopK, chip: Chip) -> bool:
    """A ranking's loop finds a constant number of winners."""
    count, length = node.shape[-1], likely(node.source.shape[-1])
    if is_dynamic(count):
        return True
    if chip.lanes > 1:
        return count > _MOST_WINNERS and length > SORTED_IN_A_BLOCK
    return count > _FEW_WINNERS and count * length > _FEW_STEPS


def _by_chunks(x: b.Proxy, count: int, largest: bool, chip: Chip) -> b.Proxy:
    """The best of each chunk's best. Equal values stay in order, and the padding loses ties."""
    *rows, length = x.shape
    chunk = _CHUNK
    if not is_dynamic(length):
        chunk = math.ceil(length / math.ceil(length / _CHUNK) / _ALIGNMENT) * _ALIGNMENT
    chunks = (length + chunk - 1) // chunk
    low, high = (-math.inf, math.nan) if x.dtype.is_float else x.dtype.limits
    padded = b.pad(x, -1, 0, chunks * chunk - length, fill=low if largest else high)
    values, within = b.top_k(b.reshape(padded, (*rows, chunks, chunk)), count, -1, largest)
    places = within + b.positions(within.shape, len(rows)) * chunk
    values, places = (b.reshape(each, (*rows, chunks * count)) for each in (values, places))
    best = g.TopK(
        within.dtype, b.extents_of((*rows, count)), within.node.origin, values.node, largest
    )
    return b.gather_elements(places, lowered_ranking(best, chip), -1)
