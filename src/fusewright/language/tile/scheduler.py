"""Shares tiles of work among persistent blocks, and gives each block's runs of steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from fusewright.core.dtypes import DType
from fusewright.core.index import Index
from fusewright.language import threads
from fusewright.language.control import Trips, Variable, repeat, when
from fusewright.language.indices import IndexEmitter, handed_out, to_index, to_value
from fusewright.language.tracer import MOST_COUNT, current, error
from fusewright.language.values import Value, literal, maximum

Step = Value | Index | int

_MOST_TURNS = 2**30  # steps that one block takes in all


class TileScheduler:
    """Block `b` takes the tiles `b`, `b + blocks` and so on, below `count`.

    Both are the same in all of a block's threads. `blocks` is the grid's, unless it is given.
    """

    def __init__(self, count: Step, blocks: Step | None = None) -> None:
        self._indices, self._count = IndexEmitter.current(), to_index(count)
        self._blocks = to_index(threads.blocks() if blocks is None else blocks)
        if self._blocks.bounds[1] < 1:
            raise error(f"tiles are shared among one block or more, not {blocks}")
        self._most = max(min(self._count.bounds[1], MOST_COUNT), 1)

    def each_tile(self) -> Trips[Value]:
        """A loop over this block's tiles."""

        @contextmanager
        def numbers() -> Iterator[Value]:
            with self.tiles() as (tile, _):
                yield handed_out(tile)

        return Trips(numbers())

    def any_tile(self) -> Index:
        """Stands for a tile in code that is only looked at."""
        return self._indices.bind("tile", literal(0, DType.I32), self._most)

    @contextmanager
    def first_tile(self) -> Iterator[Index]:
        """A branch for the block's first tile, if it has one."""
        with when(threads.block() < _int32(self._count)):
            yield self._indices.bind("tile", threads.block(), self._most)

    @contextmanager
    def tiles(self) -> Iterator[tuple[Index, Value]]:
        """A loop over the block's tiles, each with whether it follows another."""
        first, count, blocks = threads.block(), _int32(self._count), _int32(self._blocks)
        upcoming, going = Variable(first), Variable(first < count)
        with repeat(going):
            tile = upcoming.get()
            yield self._indices.bind("tile", tile, self._most), tile > first
            upcoming.set(tile + blocks)
            going.set(tile < count - blocks)


def _int32(index: Index) -> Value:
    return to_value(index).to(DType.I32)


@dataclass(frozen=True)
class StepRun:
    """The steps from `first` to `stop`, of a scheduler's tile if there is one."""

    first: Index
    stop: Index
    turns: Index  # added to a step, it counts those that the ring has had before
    tile: Index | None = None
    follows: Value | bool = False  # another tile, so `Pipeline.start` asked for nothing of it

    def is_past(self, step: Index) -> bool:
        """Whether a step is sure to lie outside the run."""
        return (step - self.first).bounds[1] < 0 or (step - self.stop).bounds[0] >= 0


class OneRun:
    """What a block does without a scheduler."""

    def __init__(self, run: StepRun) -> None:
        self._run = run

    @contextmanager
    def first(self) -> Iterator[StepRun]:
        yield self._run

    each = first


class TileRuns:
    """A run for each of a block's tiles. The ring goes on from one to the next."""

    def __init__(self, scheduler: TileScheduler, steps: Step | Callable[[Value], Step]) -> None:
        self.scheduler, self._steps, self._indices = scheduler, steps, IndexEmitter.current()
        with current().nested():
            self.most_steps = self._stop(scheduler.any_tile()).bounds[1]

    @contextmanager
    def first(self) -> Iterator[StepRun]:
        with self.scheduler.first_tile() as tile:
            yield StepRun(Index.of(0), self._stop(tile), Index.of(0), tile)

    @contextmanager
    def each(self) -> Iterator[StepRun]:
        with self.together([self]) as (run,):
            yield run

    @staticmethod
    @contextmanager
    def together(every: Sequence[TileRuns]) -> Iterator[list[StepRun]]:
        """One loop over the tiles of a scheduler that they share."""
        counts = [Variable(literal(0, DType.I32)) for _ in every]
        with every[0].scheduler.tiles() as (tile, follows):
            runs = []
            for each, taken in zip(every, counts, strict=True):
                before, stop = taken.get(), each._stop(tile)
                taken.set(before + _int32(stop))
                turns = each._indices.bind("turns", before, _MOST_TURNS)
                runs.append(StepRun(Index.of(0), stop, turns, tile, follows))
            yield runs

    def _stop(self, tile: Index) -> Index:
        stop = to_index(self._steps(handed_out(tile)) if callable(self._steps) else self._steps)
        if stop.bounds[0] >= 0:
            return stop
        most = max(min(stop.bounds[1], _MOST_TURNS), 0)
        return self._indices.bind("steps", maximum(_int32(stop), 0), most + 1)


Runs = OneRun | TileRuns
