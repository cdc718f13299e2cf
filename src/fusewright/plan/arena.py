"""The memory plan: temporaries share one arena, by liveness."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from fusewright.core.extents import likely
from fusewright.fusion.buffer import Buffer, Role
from fusewright.plan.launches import Launch

ALIGNMENT = 256


@dataclass(frozen=True)
class Arena:
    offsets: Mapping[Buffer, int]
    bytes: int


def plan_arena(launches: Sequence[Launch], size: Callable[[int], int] = likely) -> Arena:
    """Keeps each temporary from its first launch to its last, both included.

    A collective works in place, if it is its operand's last reader.
    `size` gives the room for a number of bytes that is a run-time extent.
    """

    def footprint(buffer: Buffer) -> int:
        return -(-max(size(buffer.bytes), 1) // ALIGNMENT) * ALIGNMENT

    used = [[b for each in launch.variants for b in each.arguments] for launch in launches]
    last_use = {buffer: place for place, each in enumerate(used) for buffer in each}
    space, offsets = _Space(), dict[Buffer, int]()
    for place, arguments in enumerate(used):
        temporaries = [b for b in dict.fromkeys(arguments) if b.role is Role.TEMPORARY]
        if launches[place].collective and len(temporaries) == 2:
            operand, result = temporaries
            if last_use[operand] == place and operand.bytes == result.bytes:
                offsets[result], temporaries = offsets[operand], [result]
        for buffer in sorted(temporaries, key=footprint, reverse=True):
            if buffer not in offsets:
                offsets[buffer] = space.take(footprint(buffer))
        for buffer in temporaries:
            if last_use[buffer] == place:
                space.give_back(offsets[buffer], footprint(buffer))
    return Arena(offsets, space.end)


class _Space:
    """A best-fit allocator that merges neighbouring gaps, and grows at its end."""

    def __init__(self) -> None:
        self.end = 0
        self._gaps: list[tuple[int, int]] = []  # size and start, in order
        self._stops: dict[int, int] = {}  # by a gap's start
        self._starts: dict[int, int] = {}  # by a gap's stop

    def take(self, size: int) -> int:
        fit = bisect_left(self._gaps, (size, 0))
        start = (
            self._gaps[fit][1] if fit < len(self._gaps) else self._starts.get(self.end, self.end)
        )
        stop = self._close(start) if start in self._stops else start
        if stop > start + size:
            self._open(start + size, stop)
        self.end = max(self.end, start + size)
        return start

    def give_back(self, start: int, size: int) -> None:
        stop = start + size
        if stop in self._stops:
            stop = self._close(stop)
        if start in self._starts:
            start = self._starts[start]
            self._close(start)
        self._open(start, stop)

    def _open(self, start: int, stop: int) -> None:
        insort(self._gaps, (stop - start, start))
        self._stops[start], self._starts[stop] = stop, start

    def _close(self, start: int) -> int:
        stop = self._stops.pop(start)
        del self._starts[stop], self._gaps[bisect_left(self._gaps, (stop - start, start))]
        return stop
