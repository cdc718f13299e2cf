"""Replaces the primitives whose best algorithm depends on the chip and on their size."""

from __future__ import annotations

from fusewright.graph import nodes as g
from fusewright.ops.routines.merge_sort import sort_long_rankings
from fusewright.target.chip import Chip


def lower_scans_and_rankings(graph: g.Graph, chip: Chip) -> g.Graph:
    return sort_long_rankings(graph)
