"""Blocks that share the keys of one tile of queries meet in global memory.

The last to arrive merges all parts, always in the same order. Each of its threads takes a few
results from every part at once, so merging is a single trip to memory.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property, partial

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.extents import greatest
from fusewright.core.index import Index, flatten
from fusewright.core.scalar import Op
from fusewright.fusion.attention import PV, ROW_MAX, ROW_SUM
from fusewright.fusion.buffer import Role
from fusewright.schedule.frame import Own
from fusewright.schedule.gpu.epilogue import TileStore
from fusewright.schedule.gpu.softmax import power
from fusewright.schedule.loops import finite_or_zero

WIDTH = 4  # of a vector of results
_IN_FLIGHT = 16  # parts


class Parts:
    """Of the nth of so many tiles. A part has PV, and then the row max and the row sum."""

    def __init__(
        self, results: TileStore, tile: Index, tiles: int, splits: int, shape: tuple[int, int]
    ) -> None:
        self._results, self._emitter, self._epilogue = results, results.emitter, results.epilogue
        self._tile, self._tiles, self._splits = tile, tiles, splits
        rows = min(shape[0], -(-greatest(results.axes[0].size) // WIDTH) * WIDTH)
        self._shape, self._size = (rows, shape[1]), rows * (shape[1] + 2)

    @cached_property
    def _memory(self) -> lang.Array:
        size = self._tiles * self._splits * self._size
        return self._emitter.frame.array(Own(Role.TEMPORARY, "partials", DType.F32, size))

    def store(
        self, mma: lang.TiledMma, split: Index, pv: lang.Tensor, state: Mapping[int, lang.Value]
    ) -> None:
        emitter, memory = self._emitter, self._memory

        def take(row: Index, column: Index, values: Sequence[lang.Value]) -> None:
            places = self._places(split, row, column)
            for number, ((start, width), value) in enumerate(zip(places, values, strict=True)):
                is_first = not number or emitter.below(column, 1)
                with emitter.when(emitter.below(row, self._shape[0]), is_first):
                    memory.store(emitter.index(start), value[:width], alignment=width)

        epilogue = lang.Epilogue(take, self._epilogue.width, self._epilogue.down)
        mma.store([pv], epilogue, rows=[state[ROW_MAX], state[ROW_SUM]])

    def merge(self, rate: float | None, busy: lang.Value) -> None:
        """Every split comes here, though only the first `busy` have stored a part."""
        emitter, (rows, columns), width = self._emitter, self._shape, self._epilogue.width
        counters = emitter.frame.array(Own(Role.COUNTER, "arrived", DType.U32, self._tiles))
        is_last, threads = lang.shared("is_last", DType.I32, 1), lang.threads_per_block()
        lang.barrier()
        with emitter.when(emitter.below(emitter.thread, 1)):
            is_last.store(0, counters.arrive(emitter.index(self._tile), self._splits).to(DType.I32))
        # Neighbours in a row share its state, so a thread can afford two in one trip.
        is_paired = rows * columns > width * threads and not self._epilogue.down
        run = 2 * width if is_paired and columns % (2 * width) == 0 else width
        count = rows * columns // run
        turn = emitter.axis("turn", -(-count // threads))
        with emitter.when(is_last.load(0).eq(1)), emitter.loop(turn):
            number = emitter.thread + turn.index * threads
            at = number % count * run
            row, column = (
                (at % rows, at // rows) if self._epilogue.down else (at // columns, at % columns)
            )
            with emitter.when(emitter.below(number, count)):
                own = [column + first for first in range(0, run, width)]
                for each, sums in zip(own, self._merged(rate, busy, row, own), strict=True):
                    self._results.take(row, each, sums)

    def _merged(
        self, rate: float | None, busy: lang.Value, row: Index, columns: Sequence[Index]
    ) -> list[dict[int, lang.Value]]:
        emitter, width = self._emitter, self._epilogue.width
        load = partial(emitter.load, self._memory, cache=lang.Cache.COHERENT)
        found: list[list[lang.Value]] = []  # of each part: PV's vectors, the row sum, the row max
        for first in range(0, self._splits, _IN_FLIGHT):
            for split in range(first, min(first + _IN_FLIGHT, self._splits)):
                own = emitter.bind("split", lang.minimum(busy - 1, split), self._splits)
                pvs = [load(*self._places(own, row, column)[0]) for column in columns]
                top, total = (load(*place) for place in self._places(own, row, columns[0])[1:])
                found.append([lang.select(busy > split, x, 0) for x in (*pvs, total)] + [top])
            top = found[0][-1]
            for *_, other in found[1:]:
                top = lang.compute(Op.MAX, top, other)
            weights = [power(each[-1] - finite_or_zero(top), rate) for each in found]
            sums = (
                sum(
                    (each[n] * w for each, w in zip(found, weights, strict=True)),
                    start=lang.literal(0, DType.F32),
                )
                for n in range(len(columns) + 1)
            )
            found = [[*sums, top]]
        *pvs, total, top = (lang.spread(each, DType.F32, width) for each in found[0])
        return [{PV: pv, ROW_SUM: total, ROW_MAX: top} for pv in pvs]

    def _places(self, split: Index, row: Index, column: Index) -> list[tuple[Index, int]]:
        """Where a vector of PV and its rows' state start, and their widths."""
        (rows, columns), width, down = self._shape, self._epilogue.width, self._epilogue.down
        start, row = (self._tile * self._splits + split) * self._size, row % rows
        within = flatten((column, row), (columns, rows)) if down else row * columns + column
        states = (start + rows * (columns + n) + row for n in range(2))
        return [(start + within, width), *((each, width if down else 1) for each in states)]
