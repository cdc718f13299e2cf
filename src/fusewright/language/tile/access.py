"""One thread's loads, stores and asynchronous copies of whole views, guarded at their edges."""

from __future__ import annotations

from collections.abc import Iterator

from fusewright.core.dtypes import DType
from fusewright.kernel.ir import Cache
from fusewright.language.control import Variable, when
from fusewright.language.copies import Transfer, copy_async
from fusewright.language.tile.runs import ArrayView, Run, passes, runs
from fusewright.language.tracer import current, error
from fusewright.language.values import Operand, Value, join, permute, select, spread

Predicate = Value | bool  # one for the whole view, or one for each element


def _is_elementwise(where: Predicate) -> bool:
    return isinstance(where, Value) and where.width > 1


def _cut(place: ArrayView, where: Predicate) -> tuple[list[Run], list[int]]:
    if isinstance(where, Value):
        spread(where, DType.BOOL, place.view.layout.size if where.width > 1 else 1)
    if not _is_elementwise(where):
        return runs([place])
    # Elements that share an offset may differ in their predicates.
    size = place.view.layout.size
    alone = [ArrayView(place.array, place.view.sliced(n), place.swizzles) for n in range(size)]
    singles = [runs([each])[0][0] for each in alone]
    return [Run((n,), run.offsets, run.checks) for n, run in enumerate(singles)], list(range(size))


def _guarded(cuts: list[Run], where: Predicate) -> Iterator[tuple[Predicate, list[Run]]]:
    """Runs that have the same checks share a branch."""
    groups: dict[object, list[Run]] = {}
    for run in cuts:
        groups.setdefault(run if _is_elementwise(where) else run.checks, []).append(run)
    for group in groups.values():
        own = where[group[0].elements[0]] if isinstance(where, Value) and where.width > 1 else where
        checks = group[0].checks[0]
        yield False if checks is None else passes(checks, own), group


def load(place: ArrayView, where: Predicate, fill: Operand, cache: Cache) -> Value:
    array, (cuts, picks) = place.array, _cut(place, where)
    loaded: dict[Run, Value] = {}

    def read(run: Run) -> Value:
        width = len(run.elements)
        return array.load(place.address(run.offsets[0]), width, alignment=width, cache=cache)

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


def store(place: ArrayView, value: Value, where: Predicate, cache: Cache) -> None:
    for test, group in _guarded(_cut(place, where)[0], where):
        if test is not False:
            with when(test):
                for run in group:
                    address, part = place.address(run.offsets[0]), value[run.elements]
                    place.array.store(address, part, alignment=part.width, cache=cache)


def start_copy(source: ArrayView, destination: ArrayView, where: Predicate) -> None:
    chip, size = current().chip, source.array.dtype.bytes
    refusal = f"{source.view.layout} cannot be copied asynchronously"
    if not chip.async_copy or chip.async_copy_in_order:
        raise error(f"{refusal}: {chip.name} has no such copies to addresses of a thread's choice")
    cuts, _ = runs([source, destination], max(max(chip.async_copy_bytes) // size, 1))
    if any(len(run.elements) * size not in chip.async_copy_bytes for run in cuts):
        least = min(chip.async_copy_bytes)
        raise error(f"{refusal}: it is not made of aligned runs of {least} bytes or more")
    if _is_elementwise(where):
        raise error("an asynchronous copy takes one predicate: cut a range to give it an edge")
    for run in cuts:
        inside, has_room = run.checks
        if has_room is None:
            continue
        valid = False if inside is None else passes(inside, where)
        start = source.address(run.offsets[0])
        if valid is not True:
            start = select(spread(valid, DType.BOOL), start, 0)
        to = destination.address(run.offsets[1])
        with when(passes(has_room)):
            copy_async(
                Transfer(destination.array, to, source.array, start, len(run.elements)), valid
            )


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
