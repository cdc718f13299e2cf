"""What the addresses of a warp's lanes cost in caches and in the banks of shared memory.

Addresses count bytes, and are negative for a lane that takes no part.
"""

from __future__ import annotations

import numpy as np

from fusewright.core.dtypes import Array

SECTOR, LINE, WIDEST = 32, 128, 16  # bytes


def _firsts(units: Array) -> tuple[Array, Array]:
    """Sorted along the last axis, and where each value first appears."""
    ordered = np.sort(units)
    is_first = ordered >= 0
    is_first[..., 1:] &= ordered[..., 1:] != ordered[..., :-1]
    return ordered, is_first


def distinct(units: Array) -> Array:
    """How many different ones there are along the last axis."""
    return np.asarray(_firsts(units)[1].sum(-1))


def sectors_and_lines(addresses: Array) -> tuple[Array, Array]:
    """That each warp touches, whose lanes are the last axis."""
    sectors, is_first = _firsts(addresses // SECTOR)
    lines = sectors // (LINE // SECTOR)
    count = (lines[..., 0] >= 0) + (lines[..., 1:] != lines[..., :-1]).sum(-1)
    return is_first.sum(-1), count


def wavefronts(addresses: Array, length: int, banks: int) -> Array:
    """The turns that each warp takes at shared memory, if a lane moves `length` bytes."""
    run, lanes = max(length, 4), addresses.shape[-1]
    runs = min(4 * banks // run, lanes)
    words, is_first = _firsts((addresses // run).reshape(-1, runs))
    places = words % runs + np.arange(0, words.size, runs)[:, None]
    loads = np.bincount(places[is_first], minlength=words.size).reshape(-1, runs).max(1)
    turns = loads.reshape(*addresses.shape[:-1], -1).sum(-1)
    if runs == lanes:
        return np.asarray(turns)
    # Lanes that share words are served together, even from different parts of the warp.
    return np.asarray(np.where(2 * distinct(addresses) <= lanes, (turns + 1) // 2, turns))
