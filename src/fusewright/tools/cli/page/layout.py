"""Lays a graph out in rows, top to bottom. A long edge runs down a lane beside the boxes."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

Vertex = TypeVar("Vertex", bound=Hashable)

_GAP = 14
_BOX_WEIGHT = 1000  # lanes give way to boxes


@dataclass(eq=False)
class Spot(Generic[Vertex]):
    """A vertex's box, or with no width, its lane through a later row."""

    vertex: Vertex
    row: int
    width: float
    above: list[Spot[Vertex]] = field(default_factory=list)
    x: float = 0.0  # of its centre


def lay_out(
    sources: Mapping[Vertex, Sequence[Vertex]], widths: Mapping[Vertex, float]
) -> list[Spot[Vertex]]:
    """`sources` lists each vertex after those that lead to it. The leftmost edge is at zero."""
    rows = _rows(sources)
    spots: dict[tuple[Vertex, int], Spot[Vertex]] = {}
    for vertex, earlier in sources.items():
        box = spots[vertex, rows[vertex]] = Spot(vertex, rows[vertex], widths[vertex])
        for source in earlier:
            for row in range(rows[source] + 1, box.row):
                if (source, row) not in spots:
                    spots[source, row] = Spot(source, row, 0, [spots[source, row - 1]])
            box.above.append(spots[source, box.row - 1])
    by_row: dict[int, list[Spot[Vertex]]] = {}
    for spot in spots.values():
        by_row.setdefault(spot.row, []).append(spot)
    for row in sorted(by_row):
        _place(by_row[row])
    left = min((spot.x - spot.width / 2 for spot in spots.values()), default=0)
    for spot in spots.values():
        spot.x -= left
    return list(spots.values())


def _rows(sources: Mapping[Vertex, Sequence[Vertex]]) -> dict[Vertex, int]:
    """Each goes just above its first reader, so that a late input needs no lane."""
    rows: dict[Vertex, int] = {}
    for vertex, earlier in sources.items():
        rows[vertex] = max((rows[each] + 1 for each in earlier), default=0)
    lowest: dict[Vertex, int] = {}
    for vertex in reversed(list(sources)):
        rows[vertex] = lowest.get(vertex, rows[vertex])
        for each in sources[vertex]:
            lowest[each] = min(lowest.get(each, rows[vertex]), rows[vertex] - 1)
    return rows


def _place(row: list[Spot[Vertex]]) -> None:
    """Each as near as it can be to what is above it: neighbours that collide move as one."""
    leftmost = min((each.x for spot in row for each in spot.above), default=0)

    def wish(spot: Spot[Vertex]) -> float:
        above = [each for each in spot.above if each.width] or spot.above
        if not above:
            return leftmost - 1
        return min((each.x for each in above), key=abs)  # which keeps the trunk from drifting

    row.sort(key=lambda spot: (round(wish(spot)), not spot.width))
    offsets, end = [], 0.0
    runs: list[tuple[float, float, int]] = []  # a shift, its weight, and how many share it
    for spot in row:
        offsets.append(end + spot.width / 2)
        end += spot.width + _GAP
        shift, count = wish(spot) - offsets[-1], 1
        weight: float = _BOX_WEIGHT if spot.width and spot.above else 1
        while runs and runs[-1][0] > shift:
            other, heavy, many = runs.pop()
            shift = (shift * weight + other * heavy) / (weight + heavy)
            weight, count = weight + heavy, count + many
        runs.append((shift, weight, count))
    shifts = (shift for shift, _, count in runs for _ in range(count))
    for spot, offset, shift in zip(row, offsets, shifts, strict=True):
        spot.x = offset + shift
