"""How threads share a tile that goes to shared memory through their registers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable

from fusewright.core.index import Index
from fusewright.kernel.ir import SWIZZLE_UNIT
from fusewright.language.control import Variable, all_of, when
from fusewright.language.indices import IndexEmitter
from fusewright.language.tile.shared_tiles import TURNED_DEPTH, TURNING_LANES, SharedTile
from fusewright.language.tile.staging import StagedTile, Staging
from fusewright.language.tracer import current
from fusewright.language.values import Value, join, spread


class TileShares:
    """In each of its `turns`, a thread has a block of `across` lines and `width` along depth.

    If that is several lines, it loads them across, and stores them along.
    """

    def __init__(self, staging: Staging, threads: int) -> None:
        self._source, self._shape, self.across = staging.source, staging.shape, staging.across
        shape = staging.shape
        self._is_turned = staging.across > 1
        self.width = math.gcd(SWIZZLE_UNIT // shape.dtype.bytes, shape.depth)
        if self._is_turned:
            self.width, least = TURNED_DEPTH, max(4 // shape.dtype.bytes, 2)
            while self.across > least and self._count % threads:
                self.across //= 2
        self.turns = -(-self._count // threads)
        source, plain = staging.source, staging.source.plain
        along = source.outer if self._is_turned else source.depth
        # A buffer's range gives zeros for nothing, where a select would have to wait for the load.
        self._is_guarded = bool(
            current().chip.buffer_accesses
            and plain
            and not staging.leaves
            and (plain.is_guarded or source.depth.extent.alignment % shape.depth)
            and plain.has_runs(along, self.loads[1])
        )

    @property
    def vectors(self) -> int:
        """The registers of all a thread's turns, in vectors of 16 bytes."""
        return self.turns * -(-self.across * self.width * self._shape.dtype.bytes // SWIZZLE_UNIT)

    @property
    def loads(self) -> tuple[int, int]:
        """How many vectors a turn loads, and their length."""
        return (self.width, self.across) if self._is_turned else (1, self.width)

    def load(
        self, tile: StagedTile, read: Callable[[Index, Index, int], Value], turn: Index | int
    ) -> list[Value]:
        (outer, depth), (count, length) = self._place(turn), self.loads
        if self._is_turned:
            read = functools.partial(tile.staging.source.read_down, tile.corner)
        places = [(outer, depth + n) for n in range(count)]
        if self._is_guarded:
            return [_guarded(tile, *place, length) for place in places]
        return [read(*place, length) for place in places]

    def store(
        self, to: SharedTile, turn: Index | int, loaded: Callable[[], Iterable[Value]]
    ) -> None:
        (outer, depth), indices = self._place(turn), IndexEmitter.current()
        with when(indices.below(indices.thread + turn * current().threads, self._count)):
            block = join([*loaded()])
            for line in range(self.across):
                to.write(outer + line, depth, block[line :: self.across])

    @property
    def _count(self) -> int:
        return self._shape.outer * self._shape.depth // (self.across * self.width)

    def _place(self, turn: Index | int) -> tuple[Index, Index]:
        """Of this thread's nth block. Neighbours take near inputs."""
        source, number = self._source, IndexEmitter.current().thread + turn * current().threads
        lines, in_line = self._shape.outer // self.across, self._shape.depth // self.width
        if self._is_turned:
            side = math.gcd(TURNING_LANES, lines)
        else:
            side = lines if source.jumps(source.outer) <= source.jumps(source.depth) != 0 else 1
        line = number // (side * in_line) % (lines // side) * side + number % side
        return line * self.across, number // side % in_line * self.width


def _guarded(tile: StagedTile, outer: Index, depth: Index, length: int) -> Value:
    """A run of a source that is one load, with zeros for padding and past the end of depth."""
    source, below = tile.staging.source, IndexEmitter.current().below
    assert source.plain is not None
    start, holds = source.plain.start(source.moved(tile.corner, outer, depth))
    valid = all_of(holds, below(tile.corner[source.depth] + depth, source.depth.size))
    run = Variable(spread(0, source.dtype, length))
    with when(valid):
        run.set(source.plain.array().load(start, length, alignment=length))
    return run.get()
