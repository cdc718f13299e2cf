"""Stretches of an axis whose length is one of a few known ones, so that edges need no masks.

The generators here trace their caller's loop body inside the branch or loop that they open.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from fusewright import language as lang
from fusewright.core.index import Index
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.loops import WRITTEN_OUT


@dataclass(frozen=True)
class Span:
    first: Index
    count: Index
    counts: frozenset[int]  # what `count` can be, which is never zero

    @staticmethod
    def of(count: int, first: Index | int = 0) -> Span:
        return Span(Index.of(first), Index.of(count), frozenset({count}))

    @property
    def most(self) -> int:
        return max(self.counts)

    def piece(self, emitter: Emitter, size: int, number: Index) -> Span:
        """The nth piece of `size` positions. The last may be shorter."""
        if self.most <= size:
            return self
        first = self.first + number * size
        counts = frozenset({size, *(count % size or size for count in self.counts)})
        if len(counts) == 1:
            return Span.of(size, first)
        count = lang.minimum(emitter.index(self.count - number * size), size)
        return Span(first, emitter.bind("count", count, size + 1), counts)

    @contextmanager
    def pieces(self, emitter: Emitter, size: int, unroll: int = 1) -> Iterator[Span]:
        """A loop over the pieces."""
        number = emitter.axis("piece", ceiling(self.most, size))
        with emitter.loop(number, emitter.index((self.count + size - 1) // size), unroll):
            yield self.piece(emitter, size, number.index)

    @contextmanager
    def positions(self, emitter: Emitter, unroll: int = 1) -> Iterator[Index]:
        with self.pieces(emitter, 1, unroll) as piece, emitter.scope():
            yield piece.first

    def cases(self, emitter: Emitter) -> Iterator[int]:
        """A branch for each length."""
        for count in sorted(self.counts, reverse=True):
            with emitter.when(len(self.counts) == 1 or emitter.index(self.count).eq(count)):
                yield count

    def vectors(
        self, emitter: Emitter, lanes: int, unroll: int = WRITTEN_OUT
    ) -> Iterator[tuple[Index, int]]:
        """The first position and the width of each vector."""
        for count in self.cases(emitter):
            whole, tail = divmod(count, lanes)
            if whole:
                number = emitter.axis("vector", whole)
                with emitter.loop(number, unroll=min(whole, unroll)), emitter.scope():
                    yield self.first + number.index * lanes, lanes
            if tail:
                with emitter.scope():
                    yield self.first + whole * lanes, tail


def ceiling(count: int, size: int) -> int:
    """How many pieces of a size cover a count."""
    return -(-count // size)


def rounded_up(count: int, size: int) -> int:
    return ceiling(count, size) * size


def block_coordinates(emitter: Emitter, *extents: int) -> list[Index]:
    """The block's place in a row-major grid."""
    coordinates, rest = [], lang.block()
    for extent in reversed(extents):
        coordinates.append(emitter.bind("block", rest % extent, extent))
        rest = rest // extent
    return coordinates[::-1]
