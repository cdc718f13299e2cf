"""Cuts a matrix product into blocks and register tiles, by an estimate of the cycles it takes."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

from fusewright.core.extents import greatest, is_dynamic, likely, smaller
from fusewright.schedule.cpu.panel import pitch_of
from fusewright.schedule.cpu.tile import MultiplyAdd, RegisterTile
from fusewright.schedule.spans import ceiling, rounded_up
from fusewright.target.chip import Chip

LONGEST_CHUNK = 768
_MOST_ADDRESSES = 10
_WAYS, _WAY_BYTES = 8, 4096
_PANEL_SHARE, _SUMS_SHARE = 7 / 16, 1 / 4  # of the cache; the rest is for what streams
_MOST_SUMS = 1 << 20  # in a block that stores each tile at once
_MOST_BYTE_LINES = 1024  # on each side of a block, whose bands of sums lie on the stack
_BLOCK_CYCLES, _TILE_CYCLES = 1000, 40
_COPY_CYCLES, _TURN_CYCLES = 4, 4  # for a vector
_MEMORY_BYTES_PER_CYCLE, _CACHE_BYTES_PER_CYCLE = 5, 64
_SHARED_ROW_CYCLES = 0.3  # for each result, if another core has the next ones of its row
_WAITING = 0.9  # short of all, so that less arithmetic wins even where memory sets the pace
_JITTER = 0.03  # of a block: how long the others wait for the core that is last
_T = TypeVar("_T")


@dataclass(frozen=True)
class OperandFacts:
    """What matters about an operand."""

    lines: int
    is_columns: bool
    along_depth: bool
    plain_scalars: bool  # a tile can read it where it lies, as its scalars
    plain_vectors: bool
    run: int | None
    copies: float | None = None  # as scalars it is staged in strips, so many times each element
    stretch: int | None = None  # so many depths of a line lie side by side, where not all do
    pitch: int | None = None  # the bytes between lines, if a tile reads its scalars in place

    def suits(self, tile: RegisterTile, *, as_vectors: bool) -> bool:
        """An image's vectors must lie within stretches, and its scalars each take a register.

        Lines that fall in one set of the nearest cache must not evict each other.
        """
        if as_vectors:
            return not self.stretch or (self.along_depth and not self.stretch % tile.lanes)
        lines = min(tile.scalars, self.lines)
        if self.pitch and lines > _WAYS * (_WAY_BYTES // math.gcd(self.pitch, _WAY_BYTES)):
            return False
        return not self.stretch or lines <= _MOST_ADDRESSES


@dataclass(frozen=True)
class Blocking:
    """A block keeps `resident` lines of one operand in its cache, `chunk` deep.

    It passes `streamed` lines of the other over them, a tile at a time.
    """

    tile: RegisterTile
    streams_vectors: bool  # the tile's vectors come from the streamed operand
    resident: int
    streamed: int
    chunk: int
    sweeps: bool = False  # each resident tile meets all the block's streamed ones in turn

    @property
    def steps(self) -> tuple[int, int]:
        """A tile's resident and streamed lines."""
        sizes = self.tile.scalars, self.tile.width
        return sizes if self.streams_vectors else sizes[::-1]

    def oriented(self, resident: _T, streamed: _T) -> tuple[_T, _T]:
        """What belongs to a tile's scalars, and what to its vectors."""
        return (resident, streamed) if self.streams_vectors else (streamed, resident)

    def resident_grid(self, lines: int, run: int | None) -> tuple[int, int]:
        """The stretches that no block may straddle, and the blocks in each."""
        stretch = run if run and self.resident < run else lines
        return lines // stretch, ceiling(stretch, self.resident)


@dataclass(frozen=True)
class Problem:
    resident: OperandFacts
    streamed: OperandFacts
    batch: int
    depth: int
    taps: int  # divides every chunk
    dots: int
    lanes: int
    item_bytes: int
    has_open_depth: bool = False
    kind: MultiplyAdd = MultiplyAdd.PLAIN

    def best(self, chip: Chip) -> Blocking:
        return min(self._candidates(chip), key=lambda each: self._cycles(each, chip.processors))

    def for_any(self, best: Blocking, lines: tuple[int, int], chip: Chip) -> Blocking:
        """Where lines are a run-time extent, each run cuts them evenly into blocks that fit."""
        room, (resident_step, step) = chip.cache_bytes // (self.item_bytes * self.dots), best.steps
        is_turned = best.streams_vectors != self.streamed.is_columns
        is_deep = best.chunk < self.depth or self.has_open_depth
        sums = int(_SUMS_SHARE * room) if is_turned or is_deep else _MOST_SUMS
        resident, streamed = best.resident, best.streamed
        if is_deep and not is_turned:
            streamed = min(streamed, max(sums // pitch_of(resident, self.lanes) // step, 1) * step)
        if is_dynamic(lines[0]):
            most = min(int(_PANEL_SHARE * room) // best.chunk, sums // streamed, self._most_lines)
            resident = _cut(lines[0], resident, most, resident_step, chip.processors)
        if is_dynamic(lines[1]):
            most = min(sums // pitch_of(greatest(resident), self.lanes), self._most_lines)
            streamed = _cut(lines[1], streamed, most, step, chip.processors)
        return replace(best, resident=resident, streamed=streamed)

    @property
    def _most_lines(self) -> int:
        return sys.maxsize if self.kind is MultiplyAdd.PLAIN else _MOST_BYTE_LINES

    def _candidates(self, chip: Chip) -> Iterator[Blocking]:
        room = chip.cache_bytes // (self.item_bytes * self.dots)
        longest = longest_chunk(chip, self.item_bytes * self.dots, self.lanes)
        chunks = ceiling(self.depth, max(longest // self.taps, 1) * self.taps)
        depths = sorted({self._chunk(chunks), self._chunk(2 * chunks)}, reverse=True)
        tiles = RegisterTile.fitting(chip, self.lanes, self.kind)
        # An image gives scalars, rather than be turned twice, if its filters fill a vector.
        is_last = self.resident.stretch and not self.resident.is_columns
        ways = (True,) if is_last and self.streamed.lines >= self.lanes else (True, False)
        if self.kind is MultiplyAdd.GUARDED:  # the guard is on the resident lines
            ways = (True,)
        for chunk, tile, streams_vectors in itertools.product(depths, tiles, ways):
            sides = (self.resident, not streams_vectors), (self.streamed, streams_vectors)
            if all(side.suits(tile, as_vectors=as_vectors) for side, as_vectors in sides):
                yield from self._sized(Blocking(tile, streams_vectors, 0, 0, chunk), room, chip)

    def _sized(self, outline: Blocking, room: int, chip: Chip) -> Iterator[Blocking]:
        """Blocks whose panel and sums fit the cache, which has `room` for so many elements."""
        resident_step, step = outline.steps
        is_turned = outline.streams_vectors != self.streamed.is_columns
        sweeps = outline.streams_vectors and not is_turned and self._keeps_weights(room)
        sums = int(_SUMS_SHARE * room) if is_turned or outline.chunk < self.depth else sys.maxsize
        most = min(int(_PANEL_SHARE * room) // outline.chunk, sums // step, self._most_lines)
        for resident in sorted(self._resident_sizes(resident_step, most, chip.processors)):
            widest = min(sums // pitch_of(resident, self.lanes), self._most_lines)
            for streamed in sorted(_sizes(self.streamed.lines, step, widest, chip.processors)):
                yield replace(outline, resident=resident, streamed=streamed, sweeps=sweeps)

    def _keeps_weights(self, room: int) -> bool:
        """Whether the streamed operand is the smaller, and stays cached from block to block."""
        fits = self.streamed.lines * self.depth <= _PANEL_SHARE * room and not self.has_open_depth
        return fits and self.streamed.plain_vectors and self.streamed.lines <= self.resident.lines

    def _chunk(self, chunks: int) -> int:
        unit = self.taps if self.resident.run or self.taps > 1 else 2 * self.lanes
        return min(self.depth, rounded_up(ceiling(self.depth, chunks), unit))

    def _resident_sizes(self, step: int, most: int, cores: int) -> set[int]:
        lines, run = self.resident.lines, self.resident.run
        if not run:
            return _sizes(lines, step, most, cores)
        if run > most:
            return {min(size, run) for size in _sizes(run, step, most, cores)}
        fitting = min(most, lines) // run
        return _sizes(lines, run, most, cores) | {n * run for n in range(1, min(fitting, 8) + 1)}

    def _cycles(self, blocking: Blocking, cores: int) -> float:
        tile, streams_vectors = blocking.tile, blocking.streams_vectors
        resident = min(blocking.resident, self.resident.lines)
        streamed = min(blocking.streamed, self.streamed.lines)
        scalars, width = (resident, streamed) if streams_vectors else (streamed, resident)
        floors = self.depth * tile.cycles(1, width) / 2 if self.kind is MultiplyAdd.GUARDED else 0
        tiles = ceiling(scalars, tile.scalars) * ceiling(width, tile.width)
        arithmetic = self.depth * (step := tile.cycles(scalars, width))
        arithmetic += ceiling(self.depth, blocking.chunk) * tiles * _TILE_CYCLES + floors
        fetched = streamed * self.depth * self.item_bytes
        waiting = 0 if blocking.sweeps else fetched / _MEMORY_BYTES_PER_CYCLE - arithmetic
        cycles = arithmetic + _WAITING * max(waiting, 0)
        cycles += fetched / _CACHE_BYTES_PER_CYCLE + _BLOCK_CYCLES
        if self.kind is not MultiplyAdd.PLAIN and streamed < self.streamed.lines:
            cycles += resident * streamed * _SHARED_ROW_CYCLES
        cycles += self._staging(self.resident, resident, as_vectors=not streams_vectors)
        if not (self.streamed.plain_vectors if streams_vectors else self.streamed.plain_scalars):
            cycles += self._staging(self.streamed, streamed, as_vectors=streams_vectors)
        if streams_vectors != self.streamed.is_columns:
            squares = ceiling(scalars, self.lanes) * ceiling(width, self.lanes)
            cycles += squares * self.lanes * (_TURN_CYCLES + _COPY_CYCLES)
        blocks = math.prod(blocking.resident_grid(self.resident.lines, self.resident.run))
        blocks *= ceiling(self.streamed.lines, streamed)
        lines = self.resident.lines, self.streamed.lines
        filled = tile.cycles(*lines[:: 1 if streams_vectors else -1]) / (blocks * step)
        return cycles * (1 + _JITTER + (ceiling(self.batch * blocks, cores) - 1) * filled)

    def _staging(self, side: OperandFacts, lines: int, *, as_vectors: bool) -> float:
        if side.plain_vectors if as_vectors else side.plain_scalars:
            return lines * self.depth * self.item_bytes / _CACHE_BYTES_PER_CYCLE
        if side.copies and not as_vectors:
            return lines * self.depth * side.copies / self.lanes * _COPY_CYCLES
        if side.along_depth:
            cycles = _COPY_CYCLES + _TURN_CYCLES * as_vectors
            return lines * ceiling(self.depth, self.lanes) * cycles
        run = min(side.run or lines, lines)
        return self.depth * lines / run * ceiling(run, self.lanes) * _COPY_CYCLES


def longest_chunk(chip: Chip, item_bytes: int, lanes: int) -> int:
    return min(LONGEST_CHUNK, chip.cache_bytes // (item_bytes * 16 * lanes))


def _cut(lines: int, size: int, most: int, step: int, cores: int) -> int:
    """A multiple of `step` that cuts any number of lines as `size` cuts the likely number."""
    pieces = ceiling(likely(lines), size)
    most = size if pieces > cores else max(size, most // step * step)
    share = min(pieces, cores)
    even = ceiling(lines, rounded_up(ceiling(lines, most), share))
    return smaller(ceiling(even, step), most // step) * step


def _sizes(lines: int, step: int, most: int, cores: int) -> set[int]:
    """Multiples of `step` that cut the lines evenly, and are at most `most` if any is."""
    fewest = ceiling(lines, max(most // step, 1) * step)
    even = rounded_up(fewest, cores)
    counts = {fewest, fewest + 1, 2 * fewest, *(even << n for n in range(4))}
    return {rounded_up(ceiling(lines, count), step) for count in counts}
