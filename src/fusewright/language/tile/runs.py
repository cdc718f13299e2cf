"""Cuts a view into runs: the widest vectors that are provably contiguous, aligned and whole."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fusewright.core.index import Index
from fusewright.core.swizzle import Swizzle, swizzled
from fusewright.language.indices import is_within, to_value, within
from fusewright.language.memory import Array
from fusewright.language.tile.views import View
from fusewright.language.tracer import current
from fusewright.language.values import Value

Checks = tuple[tuple[Index, Index], ...]  # positions, each with the extent that it must lie in


@dataclass(frozen=True)
class ArrayView:
    """A view of an array in global or shared memory."""

    array: Array
    view: View
    swizzles: tuple[Swizzle, ...] = ()

    def address(self, offset: Index) -> Value:
        return to_value(swizzled(offset, self.swizzles), wide=self.array.memory.size >= 2**31)

    @property
    def widest(self) -> int:
        """The most elements that one access could take, were they contiguous."""
        most = max(current().chip.vector_bytes // self.array.dtype.bytes, 1)
        most = min([most, *(1 << each.base for each in self.swizzles if each.bits)])
        alignment = self.view.offset.start.alignment
        return min(most, alignment & -alignment or most)


@dataclass(frozen=True)
class Run:
    elements: tuple[int, ...]  # their numbers in the view, in the order of their offsets
    offsets: tuple[Index, ...]  # of the first, in each place
    checks: tuple[Checks | None, ...]  # for each place; None if it is sure to lie outside


def runs(places: Sequence[ArrayView], most: int | None = None) -> tuple[list[Run], list[int]]:
    """Runs that suit every place at once, and where each element is in their concatenation.

    Elements that are the same in every place, as in a broadcast, are taken once.
    """
    offsets = [place.view.offset.steps for place in places]
    bounds = [place.view.bounds for place in places]
    positions = [[bound.position.steps for bound in each] for each in bounds]
    keys = list(zip(*offsets, *(steps for each in positions for steps in each), strict=True))
    distinct = sorted({key: n for n, key in enumerate(keys)}.values(), key=keys.__getitem__)

    def is_whole(run: Sequence[int], width: int) -> bool:
        for steps in offsets:
            first = steps[run[0]]
            if first % width or [steps[n] for n in run] != list(range(first, first + width)):
                return False
        for each, all_steps in zip(bounds, positions, strict=True):
            for bound, steps in zip(each, all_steps, strict=True):
                low, high = (extreme(steps[n] for n in run) for extreme in (min, max))
                edges = (bound.position.start + low).alignment, bound.extent.alignment
                if low != high and (high - low >= width or any(edge % width for edge in edges)):
                    return False
        return True

    def checks(number: int, first: int) -> Checks | None:
        pairs = [
            (bound.position.start + steps[first], bound.extent)
            for bound, steps in zip(bounds[number], positions[number], strict=True)
        ]
        verdicts = [is_within(*pair) for pair in pairs]
        open_ = (pair for pair, verdict in zip(pairs, verdicts, strict=True) if verdict is None)
        return None if False in verdicts else tuple(dict.fromkeys(open_))

    def cut() -> Iterator[Run]:
        done, widest = 0, min(most or 1 << 30, *(place.widest for place in places))
        while done < len(distinct):
            width = widest
            while width > 1 and not is_whole(distinct[done : done + width], width):
                width //= 2
            first = distinct[done]
            starts = (p.view.offset.start + s[first] for p, s in zip(places, offsets, strict=True))
            tests = (checks(number, first) for number in range(len(places)))
            yield Run(tuple(distinct[done : done + width]), tuple(starts), tuple(tests))
            done += width

    rank = {keys[n]: place for place, n in enumerate(distinct)}
    return list(cut()), [rank[key] for key in keys]


def passes(checks: Checks, *more: Value | bool) -> Value | bool:
    """Whether every check and every further condition holds."""
    if any(condition is False for condition in more):
        return False
    tests = [*(within(*check) for check in checks), *(each for each in more if each is not True)]
    return functools.reduce(operator.and_, tests) if tests else True
