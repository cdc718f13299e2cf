"""What the samples show of a tensor's values, and the range that is chosen from that.

Kernels find a sample's extremes, and count the values beyond fractions of each. Those counts are
added up on one grid of magnitudes, so a sample is read once, and nothing grows with their number.
"""

from __future__ import annotations

import numpy as np

from fusewright.calibration.codes import CodeFormat
from fusewright.calibration.probes import Probes
from fusewright.core.dtypes import Array

METHODS = ("max", "percentile", "mse")

# In octaves below an extreme: close together near it, where a range is likeliest to end.
_OCTAVES = np.r_[np.arange(1, 13) / 6, 2 + np.arange(1, 13) / 3, 7, 8, 9, 10, 12, 14, 17, 24]
_FRACTIONS = np.exp2(-_OCTAVES)
_BINS_PER_OCTAVE = 16
_EDGES = np.arange(-64 * _BINS_PER_OCTAVE, 128 * _BINS_PER_OCTAVE + 1) / _BINS_PER_OCTAVE  # log2


def watch_values(probes: Probes, name: str, method: str) -> None:
    """Its row has the size of each extreme, and then the count of all values and of each tail."""
    graph = probes.wiring.homes[name]
    x = probes.as_float(graph, name)
    sides = probes.add(graph, "Neg", x), x
    parts = [probes.add(graph, "ReduceMax", each, keepdims=0) for each in sides]
    if method != "max":
        fractions = probes.model.constant("fractions", _FRACTIONS.astype(np.float32)[:, None])
        along = probes.model.constant("along", [1])
        parts.append(probes.as_float(graph, probes.add(graph, "Size", x)))
        for side, peak in zip(sides, parts[:2], strict=True):
            marks = probes.add(graph, "Mul", peak, fractions)
            is_beyond = probes.add(graph, "Greater", probes.as_row(graph, side), marks)
            parts.append(probes.add(graph, "ReduceSum", probes.as_float(graph, is_beyond), along))
    probes.watch(name, graph, parts, 2 if method == "max" else 3 + 2 * len(_FRACTIONS))


class Histogram:
    """Of the magnitudes of one tensor's negative values, and of its positive ones."""

    def __init__(self) -> None:
        self._peaks, self._total = np.zeros(2), 0.0
        self._beyond = np.zeros((2, len(_EDGES)))  # how many exceed each edge

    def add(self, row: Array) -> None:
        self._peaks = np.maximum(self._peaks, row[:2])
        if len(row) == 2:
            return
        self._total += row[2]
        for beyond, peak, counts in zip(self._beyond, row, row[3:].reshape(2, -1), strict=False):
            if peak > 0:  # a tail falls off about exponentially, so it is the logs that are joined
                marks = np.log2(peak) - np.r_[0, _OCTAVES][::-1]
                logs = np.log(np.r_[1, counts.clip(1)][::-1])
                beyond += np.exp(np.interp(np.exp2(_EDGES), np.exp2(marks), logs, right=-np.inf))

    def range(self, method: str, percentile: float, codes: CodeFormat) -> tuple[float, float]:
        ends = self._peaks
        if method == "percentile":
            ends = self._holding(percentile)
        elif method == "mse" and ends.any():
            ends = self._least_error(codes)
        return -float(ends[0]), float(ends[1])

    def _holding(self, percentile: float) -> Array:
        """The tails share what is left out, unless only zeros would remain."""
        spare = self._total * (1 - percentile / 100) / np.count_nonzero(self._peaks).clip(1)
        first = (self._beyond <= spare).argmax(1)
        ends = np.where(first, np.minimum(np.exp2(_EDGES[first]), self._peaks), 0)
        return ends if ends.any() else self._peaks

    def _least_error(self, codes: CodeFormat) -> Array:
        """Tries pairs of ends, for the least sum of the squared errors of clipping and rounding."""
        counts = -np.diff(self._beyond, append=0)
        used = counts.any(0)
        sizes = np.minimum(np.exp2(_EDGES[used] + 0.5 / _BINS_PER_OCTAVE), self._peaks[:, None])
        ends = self._peaks[:, None] * np.exp2(-np.arange(64) / 12)
        if codes.activations.is_float:
            ends = ends.max(0, keepdims=True).repeat(2, 0)
        counts = counts[:, used]
        excess = np.maximum(sizes[:, None] - ends[..., None], 0)
        low, high = (excess**2 * counts[:, None]).sum(-1)
        join = np.maximum if codes.activations.is_float else np.add
        spans = join.outer(*ends)
        rounding = codes.rounding_errors(sizes.max(0), spans[..., None]) @ counts.sum(0)
        best = np.unravel_index((np.add.outer(low, high) + rounding).argmin(), spans.shape)
        return np.asarray(ends[(0, 1), best])
