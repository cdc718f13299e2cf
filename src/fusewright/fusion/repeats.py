"""Repeats: parts of a graph that differ only in which tensors they read.

Whatever fusion works out for one such part holds for the others, with their members in its place.
"""

from __future__ import annotations

import itertools
from bisect import bisect_left
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from fusewright.fusion import expr as e
from fusewright.fusion.algorithm import Algorithm
from fusewright.fusion.buffer import Buffer
from fusewright.fusion.nest import Nest

_MOST_MEMBERS = 1024  # a chain of views has no end, and each of its parts lists all before it


class Cone(NamedTuple):
    """Two with one `pattern` are the same operations, wired alike and in the same order.

    A member is a node's number, or a negative number that stands for a stored buffer.
    """

    pattern: int
    members: tuple[int, ...]  # ascending

    def counterpart(self, member: int, other: Cone) -> int:
        return other.members[bisect_left(self.members, member)]


@dataclass(frozen=True, eq=False)
class _First:
    nest: Nest
    part: Cone

    @cached_property
    def operands(self) -> list[e.Source]:
        return e.tensors(*self.nest.roots)

    @cached_property
    def algorithm(self) -> Algorithm:
        return Algorithm(self.nest.abstracted())


@dataclass(frozen=True, eq=False)
class RepeatedNest:
    """The nest of a part, which is written out only if it is asked for."""

    first: _First
    part: Cone
    operands: tuple[e.Source, ...]  # in the places of the first's

    @cached_property
    def nest(self) -> Nest:
        first = self.first
        if first.part == self.part:
            return first.nest
        tensors = dict(zip(first.operands, self.operands, strict=True))

        def moved(node: e.Expr) -> e.Expr:
            if isinstance(node, e.Element):
                return e.Element(node.dtype, tensors[node.tensor], node.offset)
            if isinstance(node, e.Loop):
                origin = first.part.counterpart(node.origin, self.part)
                return node.over(node.axis, node.body, origin)
            return node

        return first.nest.rewritten(moved)


class Repeats:
    """The patterns of one graph, and the first nest of each. A part that is too large is None."""

    def __init__(self) -> None:
        self._kinds: dict[Hashable, int] = {}
        self._patterns: dict[tuple[tuple[int, ...], ...], int] = {}
        self._members: dict[e.Source, int] = {}
        self._buffers: dict[int, Buffer] = {}
        self._nests: dict[int, _First | None] = {}

    @property
    def buffers(self) -> Mapping[int, Buffer]:
        return self._buffers

    def enrol(self, buffer: Buffer, member: int | None = None) -> int:
        """A constant's member is its node."""
        if buffer not in self._members:
            self._members[buffer] = member = -1 - len(self._members) if member is None else member
            self._buffers[member] = buffer
        return self._members[buffer]

    def single(self, kind: Hashable, member: int) -> Cone:
        return Cone(self._kinds.setdefault(kind, -1 - len(self._kinds)), (member,))

    def joined(self, parts: Sequence[Cone | None]) -> Cone | None:
        if not (whole := [each for each in parts if each]) or len(whole) < len(parts):
            return None
        members = sorted(set().union(*(each.members for each in whole)))
        if len(members) > _MOST_MEMBERS:
            return None
        place = dict(zip(members, itertools.count())).__getitem__
        key = tuple((each.pattern, *map(place, each.members)) for each in whole)
        return Cone(self._patterns.setdefault(key, len(self._patterns)), tuple(members))

    def nest(
        self, part: Cone | None, make: Callable[[], Nest | None]
    ) -> Nest | RepeatedNest | None:
        """`make` is called once for each pattern, and must depend on nothing else."""
        if part is None:
            return make()
        if part.pattern not in self._nests:
            made = make()
            self._nests[part.pattern] = _First(made, part) if made else None
        if (first := self._nests[part.pattern]) is None:
            return None
        members = (first.part.counterpart(self._members[each], part) for each in first.operands)
        return RepeatedNest(first, part, tuple(map(self._buffers.__getitem__, members)))
