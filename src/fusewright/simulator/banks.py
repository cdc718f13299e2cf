"""Counts the bank conflicts of shared-memory accesses."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.kernel import ir
from fusewright.simulator.threads import Threads

_WIDEST_ACCESS_BYTES = 16


class Banks:
    def __init__(self, count: int, width_bytes: int) -> None:
        self._count, self._width_bytes = count, width_bytes
        self.conflicts: Counter[str] = Counter()
        self._known: dict[Hashable, int] = {}

    def access(
        self,
        threads: Threads,
        memory: ir.Memory,
        offset: Array,
        width: int,
        alignment: int,
        line: str,
    ) -> None:
        if offset.shape[1] == 1:  # a broadcast
            return
        form = memory.dtype.bytes, width, alignment
        if threads.mask is not None or len(offset) > 1:
            extra = self._extra(threads, offset, *form)
        else:  # a loop makes the same access on every trip
            key = offset.shape, offset.tobytes(), threads.grid.shape, form
            if key not in self._known:
                self._known[key] = self._extra(threads, offset, *form)
            extra = self._known[key]
        if extra:
            self.conflicts[line] += extra

    def _extra(
        self, threads: Threads, offset: Array, piece: int, width: int, alignment: int
    ) -> int:
        """A vector takes as many instructions as its alignment forces."""
        blocks, lanes = threads.grid.shape
        addresses = offset.astype(np.int64) * piece
        if offset.shape[2] == 1:
            length = width * piece
            piece = math.gcd(length, alignment * piece, _WIDEST_ACCESS_BYTES)
            addresses = addresses + np.arange(0, length, piece)
        # A piece covers whole banks, so count in runs of banks: a phase has one lane for each.
        run_bytes = max(piece, self._width_bytes)
        runs = max(1, self._count * self._width_bytes // run_bytes)
        words = addresses // run_bytes
        if threads.mask is not None:
            words = np.where(threads.mask[..., None], words, -1)
        phases = np.full((len(words), words.shape[2], lanes + -lanes % runs), -1)
        phases[..., :lanes] = words.transpose(0, 2, 1)
        return _extra_wavefronts(phases.reshape(-1, runs)) * int(blocks // len(words))


def _extra_wavefronts(phases: Array) -> int:
    """Each row holds one phase's words, or -1. It takes as long as its busiest bank."""
    count, banks = phases.shape
    words = np.sort(phases)
    distinct = words >= 0
    distinct[:, 1:] &= words[:, 1:] != words[:, :-1]
    places = words % banks + np.arange(0, count * banks, banks)[:, None]
    loads = np.bincount(places[distinct], minlength=count * banks).reshape(count, banks)
    return int(np.maximum(loads.max(axis=1) - 1, 0).sum())
