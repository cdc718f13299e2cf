"""The sizes that a stage can meet, as a grid on which plans' assumptions are evaluated at once."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.core.extents import Assumption, dimensions_in
from fusewright.session.coverage import Coverage
from fusewright.session.patterns import Range

MOST_DIMENSIONS = 10
_MOST_POINTS = 1 << 18
_MOST_SCANNED = 1 << 16  # sizes at each end of one dimension's range


@dataclass(frozen=True)
class Domain:
    """The sizes within `ranges` that meet the `conditions`."""

    ranges: Mapping[str, Range]
    conditions: frozenset[Assumption] = frozenset()

    @property
    def key(self) -> object:
        return frozenset(self.ranges.items()), frozenset(map(str, self.conditions))

    def within(self, coverage: Coverage) -> Domain:
        ranges = dict(self.ranges)
        for name, (least, most) in coverage.ranges.items():
            ranges[name] = max(least, ranges[name][0]), min(most, ranges[name][1])
        return Domain(ranges, self.conditions.union(coverage.assumptions.made))

    def only(self, names: Collection[str]) -> Domain:
        """Forgets the other dimensions, and so may hold sizes that cannot be met."""
        ranges = {name: ends for name, ends in self.ranges.items() if name in names}
        kept = (each for each in self.conditions if dimensions_in(each.index) <= ranges.keys())
        return Domain(ranges, frozenset(kept))

    def widened(self, ranges: Mapping[str, Range]) -> Domain:
        return Domain({**ranges, **self.ranges}, self.conditions)


class Grid:
    """Every point of a domain, if they are not too many. Otherwise, a sample on each dimension.

    That has a size for each outcome of the assumptions about that dimension alone, and a ladder of
    sizes that all dimensions share, so that it has points at which they are equal.
    """

    def __init__(self, domain: Domain, wanted: Mapping[str, Iterable[int]]) -> None:
        self._domain = domain
        self._alone = defaultdict[str, dict[str, Assumption]](dict)
        self._edges = defaultdict[str, set[int]](set)
        self._axes = _sampled(domain.ranges, wanted)
        self._masks: dict[Coverage, Array] = {}
        self._learn(domain.conditions)
        self._lay_out()

    def holds(self, coverage: Coverage) -> Array:
        if coverage not in self._masks:
            self._masks[coverage] = np.broadcast_to(coverage.holds(self.sizes), self.valid.shape)
        return self._masks[coverage]

    def refine(self, coverages: Iterable[Coverage]) -> None:
        """Adds the sizes at which these begin and end to hold."""
        assumptions: list[Assumption] = []
        for coverage in coverages:
            assumptions += coverage.assumptions.made
            for name, (least, most) in coverage.ranges.items():
                self._edges[name] |= {least - 1, least, most, most + 1}
        if self._learn(assumptions):
            self._lay_out()

    def point(self, place: int) -> dict[str, int]:
        places = np.unravel_index(place, self.valid.shape)
        return {
            name: int(axis[n]) for (name, axis), n in zip(self._axes.items(), places, strict=True)
        }

    def points(self, mask: Array) -> dict[str, Array]:
        return {name: np.broadcast_to(each, mask.shape)[mask] for name, each in self.sizes.items()}

    def _lay_out(self) -> None:
        self.sizes: dict[str, Any] = dict(
            zip(self._axes, np.ix_(*self._axes.values()), strict=True)
        )
        self.valid = np.ones([*map(len, self._axes.values())], bool)
        for condition in self._domain.conditions:
            self.valid &= condition.holds_for(self.sizes)
        self._masks.clear()

    def _learn(self, assumptions: Iterable[Assumption]) -> bool:
        """Whether an axis has grown."""
        changed = set(self._edges)
        for each in assumptions:
            if len(names := dimensions_in(each.index)) == 1:
                changed.add(name := names.pop())
                self._alone[name][str(each)] = each
        has_grown = False
        for name in changed & self._axes.keys():
            (least, most), axis = self._domain.ranges[name], self._axes[name]
            if len(axis) <= most - least:
                self._axes[name] = np.union1d(axis, self._missing(name))
                has_grown |= len(self._axes[name]) > len(axis)
        self._edges.clear()
        return has_grown

    def _missing(self, name: str) -> Array:
        (least, most), axis = self._domain.ranges[name], self._axes[name]
        start = min(max(least, 0), most)
        spans = (start - _MOST_SCANNED, start + _MOST_SCANNED), (most - _MOST_SCANNED, most)
        scans = (np.arange(max(a, least), min(b, most) + 1) for a, b in spans)
        sizes = np.concatenate([axis, *scans])
        outcomes = np.zeros(len(sizes), np.uint64)  # a hash of each size's verdicts
        for assumption in self._alone[name].values():
            outcomes = outcomes * np.uint64(1_000_003) + assumption.holds_for({name: sizes})
        firsts = np.unique(outcomes, return_index=True)[1]
        edges = [size for size in self._edges[name] if least <= size <= most]
        return np.concatenate([sizes[firsts], np.array(edges, np.int64)])


def _sampled(ranges: Mapping[str, Range], wanted: Mapping[str, Iterable[int]]) -> dict[str, Array]:
    """Shares the points out among the dimensions, the shortest first."""
    axes, room = {}, float(_MOST_POINTS)
    by_length = sorted(ranges, key=lambda name: ranges[name][1] - ranges[name][0])
    for done, name in enumerate(by_length):
        least, most = ranges[name]
        count = max(int(room ** (1 / (len(ranges) - done))), 3)
        if most - least < count:
            axes[name] = np.arange(least, most + 1)
        else:
            sizes = dict.fromkeys(
                n for n in _ladder(least, most, wanted.get(name, ()), count) if least <= n <= most
            )
            axes[name] = np.array(sorted([*sizes][:count]))
        room /= max(len(axes[name]), 1)
    return {name: axes[name] for name in ranges}


def _ladder(least: int, most: int, wanted: Iterable[int], count: int) -> Iterable[int]:
    """Sizes in order of how much they tell."""
    yield from (*wanted, 1, least, most, 2, 0, -1, 3)
    powers = [1 << n for n in range(2, math.ceil(math.log2(max(most, 1))) + 1)]
    yield from (*powers, *(n * 3 // 2 for n in powers), -2)
    for step in range(min(count, _MOST_SCANNED)):
        yield from (step, least + step, most - step, *(n + step for n in wanted))
