"""One thread's loads and stores of whole views: as the widest vectors, guarded at their edges."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from fusewright.core.dtypes import DType
from fusewright.core.index import Index
from fusewright.core.swizzle import Swizzle, swizzled
from fusewright.kernel.ir import Cache
from fusewright.language.control import Variable, all_of, when
from fusewright.language.indices import is_within, to_value, within
from fusewright.language.memory import Array
from fusewright.language.tile.views import View
from fusewright.language.tracer import current
from fusewright.language.values import Operand, Value, join, permute, spread

Predicate = Value | bool  # one for the whole view, or one for each element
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

    def load(self, where: Predicate, fill: Operand, cache: Cache) -> Value:
        array, (cuts, picks) = self.array, runs([self])
        loaded: dict[Run, Value] = {}

        def read(run: Run) -> Value:
            width = len(run.elements)
            return array.load(self.address(run.offsets[0]), width, alignment=width, cache=cache)

        for test, group in _guarded(cuts, where):
            if test is True:
                loaded.update({run: read(run) for run in group})
                continue
            kept = {run: Variable(spread(fill, array.dtype, len(run.elements))) for run in group}
            if test is not False:
                with when(test):
                    for run, variable in kept.items():
                        variable.set(read(run))
            loaded.update({run: variable.get() for run, variable in kept.items()})
        return permute([loaded[run] for run in cuts], picks)

    def store(self, value: Value, where: Predicate, cache: Cache) -> None:
        for test, group in _guarded(runs([self])[0], where):
            if test is not False:
                with when(test):
                    for run in group:
                        address, part = self.address(run.offsets[0]), value[run.elements]
                        self.array.store(address, part, alignment=part.width, cache=cache)


@dataclass(frozen=True)
class Run:
    elements: tuple[int, ...]  # their numbers in the view, in the order of their offsets
    offsets: tuple[Index, ...]  # of the first, in each place
    checks: tuple[Checks, ...]  # for each place, those that may fail


def runs(places: Sequence[ArrayView], most: int | None = None) -> tuple[list[Run], list[int]]:
    """The widest vectors that are provably contiguous, aligned and whole in every place at once,
    and where each element is in their concatenation.

    Elements that are the same in every place, as in a broadcast, are taken once.
    """
    offsets = [place.view.offset.steps for place in places]
    edges = [(place, each, each.position.steps) for place in places for each in place.view.bounds]
    keys = list(zip(*offsets, *(steps for *_, steps in edges), strict=True))
    distinct = sorted({key: n for n, key in enumerate(keys)}.values(), key=keys.__getitem__)

    def is_whole(run: Sequence[int], width: int) -> bool:
        for steps in offsets:
            first = steps[run[0]]
            if first % width or [steps[n] for n in run] != list(range(first, first + width)):
                return False
        for _, bound, steps in edges:
            low, high = (extreme(steps[n] for n in run) for extreme in (min, max))
            ends = (bound.position.start + low).alignment, bound.extent.alignment
            if low != high and (high - low >= width or any(end % width for end in ends)):
                return False
        return True

    def checks(place: ArrayView, first: int) -> Checks:
        pairs = ((b.position.start + steps[first], b.extent) for p, b, steps in edges if p is place)
        return tuple(pair for pair in dict.fromkeys(pairs) if not is_within(*pair))

    cuts, done, widest = [], 0, min(most or 1 << 30, *(place.widest for place in places))
    while done < len(distinct):
        width, first = widest, distinct[done]
        while width > 1 and not is_whole(distinct[done : done + width], width):
            width //= 2
        starts = (p.view.offset.start + s[first] for p, s in zip(places, offsets, strict=True))
        tests = (checks(place, first) for place in places)
        cuts.append(Run(tuple(distinct[done : done + width]), tuple(starts), tuple(tests)))
        done += width
    rank = {keys[n]: place for place, n in enumerate(distinct)}
    return cuts, [rank[key] for key in keys]


def passes(checks: Iterable[tuple[Index, Index]], where: Predicate = True) -> Value | bool:
    return all_of(*(within(*check) for check in checks), where)


def _guarded(cuts: list[Run], where: Predicate) -> Iterator[tuple[Predicate, list[Run]]]:
    """Runs that have the same checks share a branch."""
    groups: dict[Checks, list[Run]] = {}
    for run in cuts:
        groups.setdefault(run.checks[0], []).append(run)
    return ((passes(checks, where), group) for checks, group in groups.items())


class Registers:
    """A thread's own array, kept in variables of `chunk` elements. It starts as zeros."""

    def __init__(self, dtype: DType, size: int, chunk: int) -> None:
        self.dtype, self.size, self.chunk = dtype, size, chunk
        self.variables = [Variable(spread(0, dtype, chunk)) for _ in range(-(-size // chunk))]

    def read(self, offsets: list[int]) -> Value:
        touched = sorted({offset // self.chunk for offset in offsets})
        firsts = {number: n * self.chunk for n, number in enumerate(touched)}
        picks = (firsts[offset // self.chunk] + offset % self.chunk for offset in offsets)
        return permute([self.variables[number].get() for number in touched], picks)

    def write(self, offsets: list[int], value: Value) -> None:
        changes: dict[int, dict[int, int]] = {}
        for n, offset in enumerate(offsets):
            changes.setdefault(offset // self.chunk, {})[offset % self.chunk] = n
        for number, picks in changes.items():
            variable = self.variables[number]
            source = value if len(picks) == self.chunk else join([value, variable.get()])
            variable.set(source[[picks.get(n, value.width + n) for n in range(self.chunk)]])
