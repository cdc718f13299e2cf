"""What a tiling of a nest with windows asks of an SM, and the time that this takes.

One kind of thread is costed in many tiles at once, so an array here has an element for each tile.
The numbers were fitted to 637 configs of 26 nests on an H100. Other chips use the same ones,
unmeasured.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.core.extents import likely
from fusewright.core.index import Axis
from fusewright.fusion import expr as e
from fusewright.fusion.cost import operations
from fusewright.fusion.held import held
from fusewright.fusion.nest import Nest
from fusewright.fusion.rewrite import rewrite
from fusewright.fusion.splitting import size_of
from fusewright.fusion.sums import unwidened
from fusewright.fusion.window import OperandAxis, SlidingWindow, WindowOperand
from fusewright.schedule.gpu.sliding.kernel import WRITTEN_TERMS, written_taps
from fusewright.schedule.gpu.sliding.patches import (
    in_memory_order,
    main_load,
    staged_type,
    staged_width,
)
from fusewright.schedule.gpu.sliding.tiling import spacing_of
from fusewright.schedule.spans import ceiling
from fusewright.target.chip import Chip

_MOST_BLOCKS, _SECTOR, _RESERVED_BYTES = 32, 32, 1024
_PADDED = 2.5  # times a patch's bytes, which padding against bank conflicts stays below

# A thread's instructions: in any case, for a vector that it stages, and for one that it stores.
_SETUP, _STAGE, _STORE = 75, 10, 2
_SHARED = 2.4  # times those of the values that a run's results share, which wait for loads
# Cycles of an SM: for a pass over shared memory, a sector, a run of sectors, and to start a block.
_WAVEFRONT, _PER_SECTOR, _PER_RUN, _DISPATCH = 0.6, 1.65, 0.35, 235
# Cycles that a block waits: for its loads, for each warp at its barrier, and for each read of
# shared memory by each warp of up to so many.
_LATENCY, _PER_WARP, _PER_READ, _MOST_WAITING = 840, 23, 0.9, 16
_FETCH = 0.4  # cycles for the first fetch of an instruction
_UNEVEN = 0.45  # blocks that the busiest SM has past its share, since it takes them as they fit
_EXPOSED = 0.55  # of a block's time in memory, which it waits for
_NORM = 4.5  # how sharply the busiest part decides

Counts = Array | int
Box = Sequence[tuple[int, Counts]]  # a tensor's size and a block's share along each axis


@dataclass(frozen=True)
class WindowWork:
    """What does not depend on the tiling."""

    nest: Nest
    windows: tuple[SlidingWindow, ...]
    chip: Chip

    @cached_property
    def spacings(self) -> dict[Axis, int]:
        return {axis: spacing_of(axis, self.nest.rows, self.windows) for axis in self.nest.rows}

    def length(self, axis: Axis) -> int:
        """Of the stretches that are cut into tiles."""
        return ceiling(max(likely(axis.size), 1), self.spacings[axis])

    @property
    def words(self) -> int:
        """The registers that one result's totals take."""
        return sum(max(each.fold.dtype.wide.bytes // 4, 1) for each in self.windows)

    @cached_property
    def operands(self) -> dict[WindowOperand, Sequence[OperandAxis]]:
        return {x: in_memory_order(x) for each in self.windows for x in each.operands}

    @cached_property
    def epilogue(self) -> e.Expr:
        replaced: dict[e.Expr, e.Expr] = {
            each.fold: held(number, each.fold.dtype, self.nest.rows)
            for number, each in enumerate(self.windows)
        }
        return rewrite(self.nest.value, replaced=replaced)

    @cached_property
    def taps_cost(self) -> int:
        """The instructions that all the taps of one result take, once they have been read."""
        total = 0
        for window in self.windows:
            staged = sum(operations(each.node) for each in window.operands)
            total += window.fold.axis.size * max(operations(window.body) - staged, 1)
        return total


@dataclass(frozen=True)
class ThreadRun:
    """A kind of thread: it makes `run` results along an axis, in vectors of `width`."""

    work: WindowWork
    along: Axis
    run: int
    width: int

    @cached_property
    def own(self) -> dict[Axis, int]:
        axes = self.work.nest.rows
        return dict.fromkeys(axes, 1) | {axes[-1]: self.width} | {self.along: self.run}

    @property
    def results(self) -> int:
        return math.prod(self.own.values())

    @property
    def registers(self) -> int:
        stride = max(x.stride for each in self.work.windows for x in each.slides)
        return 32 + self.results * (self.work.words + min(stride, 2)) + 4 * self.width

    @cached_property
    def tap_costs(self) -> tuple[float, float]:
        """Its instructions for the windows, and its warp's passes over shared memory."""
        instructions, wavefronts = float(self.work.taps_cost * self.results), 0.0
        for window in self.work.windows:
            for operand in window.operands:
                elements, together = self._reads(window, operand)
                size = staged_type(operand).bytes
                together = min(together, self.work.chip.vector_bytes // size)
                instructions += elements / together + elements * (size == 2)
                wavefronts += elements / together * max(together * size / 4, 1)
        return instructions, wavefronts

    @property
    def stores(self) -> int:
        nest = self.work.nest
        return len(nest.stores) * size_of(nest.columns) * self.results // self.width

    @property
    def epilogue_cost(self) -> float:
        epilogue = self.work.epilogue
        nodes = e.walk(epilogue, enter=lambda node: self.along in node.free)
        shared = sum(operations(node) for node in nodes if self.along not in node.free)
        each = max(operations(epilogue) - shared, 1)
        return each * self.results + _SHARED * shared * self.width + _STORE * self.stores

    def _reads(self, window: SlidingWindow, operand: WindowOperand) -> tuple[int, int]:
        """How many of an operand's elements it reads, and how many at once."""
        last, elements, together = self.work.nest.rows[-1], window.fold.axis.size, 1
        for own in operand.axes:
            if (slide := own.slide) and slide.axis is self.along:
                taps, step = written_taps(slide.tap.size), self.run * slide.stride
                reach = (taps - 1) * slide.dilation // self.work.spacings[self.along]
                elements = elements // taps * min(step - slide.stride + reach + 1, self.run * taps)
                together = step & -step if slide.axis is last else together
            else:
                elements *= math.prod(self.own.get(axis, 1) for axis in own.index.free)
                together = self.width if own.axis is last else together
        return elements, together


@dataclass(frozen=True)
class TileCosts:
    """Blocks of one kind of thread."""

    thread: ThreadRun
    tiles: Mapping[Axis, Array]

    @cached_property
    def warps(self) -> Array:
        threads = _product(self.tiles.values()) // self.thread.results
        return _ceiling(threads, self.thread.work.chip.lanes)

    @cached_property
    def per_processor(self) -> Array:
        """The blocks that the busiest SM runs."""
        work = self.thread.work
        counts = (_ceiling(work.length(x), n) * work.spacings[x] for x, n in self.tiles.items())
        return _ceiling(_product(counts), work.chip.processors)

    @cached_property
    def resident(self) -> Array:
        """How many blocks share an SM, and 0 if one does not fit."""
        chip = self.thread.work.chip
        warps = min(chip.resident_warps, chip.registers // (self.thread.registers * chip.lanes))
        shared = sum(
            _product(extent for _, extent in box) * staged_type(operand).bytes
            for operand, box in self._patches.items()
        )
        limits: tuple[Counts, ...] = (
            warps // chip.execution_units * chip.execution_units // self.warps,
            chip.shared_bytes // (shared + _RESERVED_BYTES),
            np.where(_PADDED * shared <= chip.shared_bytes, _MOST_BLOCKS, 0),
        )
        return np.asarray(np.min(np.broadcast_arrays(*limits, self.per_processor), axis=0))

    @cached_property
    def cycles(self) -> Array:
        """Of the whole launch. The parts of an SM overlap, but a block's own steps do not."""
        thread, chip = self.thread, self.thread.work.chip
        blocks = self.per_processor + _UNEVEN * np.minimum(self.per_processor / 2, 1)
        (taps, reads), (staging, writes) = thread.tap_costs, self._staging()
        straight = _SETUP + staging + thread.epilogue_cost
        issue = (straight + taps) * _ceiling(blocks * self.warps, chip.execution_units)
        passes = reads + writes + thread.stores * max(thread.width // 2, 1)
        memory = self._memory()
        alone = _LATENCY + _EXPOSED * memory + _PER_WARP * self.warps + straight + taps
        alone += _PER_READ * reads * np.minimum(self.warps * self.resident, _MOST_WAITING)
        parts = (
            issue,
            blocks * self.warps * passes * _WAVEFRONT,
            blocks * memory,
            blocks * _DISPATCH,
            _ceiling(self.per_processor, np.maximum(self.resident, 1)) * alone,
        )
        busy = sum(np.asarray(each, float) ** _NORM for each in parts) ** (1 / _NORM)
        ends = _FETCH * (straight + min(taps, WRITTEN_TERMS)) + _EXPOSED * self.resident * memory
        return np.where(self.resident > 0, busy + ends, np.inf)

    @cached_property
    def _patches(self) -> dict[WindowOperand, Box]:
        work = self.thread.work

        def extent(own: OperandAxis) -> Counts:
            if not (slide := own.slide):
                return self.tiles.get(own.axis, own.axis.size)
            reach = (slide.tap.size - 1) * slide.dilation // work.spacings[slide.axis]
            return np.asarray((self.tiles[slide.axis] - 1) * slide.stride + reach + 1)

        return {
            operand: [(max(likely(own.axis.size), 1), extent(own)) for own in axes]
            for operand, axes in work.operands.items()
        }

    def _staging(self) -> tuple[Counts, Counts]:
        """A thread's instructions, and its warp's passes over shared memory."""
        instructions: Counts = 0
        wavefronts: Counts = 0
        for operand, box in self._patches.items():
            width = self._staged_width(operand)
            vectors = _product(extent for _, extent in box) // width
            rounds = _ceiling(vectors, self.warps * self.thread.work.chip.lanes)
            each = _STAGE + width * (operations(unwidened(operand.value)) - 1)
            instructions = instructions + rounds * each
            wavefronts = wavefronts + rounds * np.maximum(
                width * staged_type(operand).bytes // 2, 4
            )
        return instructions, wavefronts

    def _staged_width(self, operand: WindowOperand) -> Array:
        work = self.thread.work
        room, width, is_whole = staged_width(operand, work.chip), np.ones(1, int), np.ones(1, bool)
        for own in reversed(work.operands[operand]):
            axis, stride = (own.slide.axis, own.slide.stride) if own.slide else (own.axis, 1)
            size, tile = own.axis.extent.alignment, self.tiles.get(axis)
            moves = 0 if tile is None else np.where(tile < work.length(axis), tile * stride, 0)
            unit = np.where(is_whole, np.gcd(np.gcd(room // width, size), moves), 1)
            width, is_whole = width * unit, is_whole & (unit == likely(own.axis.size))
        return width

    def _memory(self) -> Array:
        """The cycles that a block's loads and stores take."""
        thread, nest = self.thread, self.thread.work.nest
        # Runs along the last axis keep neighbours' vectors apart, so a sector takes several stores.
        apart = thread.run // thread.width if thread.along is nest.rows[-1] else 1
        box = [(max(likely(axis.size), 1), tile) for axis, tile in self.tiles.items()]
        total = size_of(nest.columns) * sum(
            _moving(box, size) * min(apart, ceiling(_SECTOR, thread.width * size))
            for size in (each.dtype.bytes for each in e.apart(nest.value))
        )
        loads = (_moving(box, main_load(x).dtype.bytes) for x, box in self._patches.items())
        return np.asarray(total + sum(loads))


def _moving(box: Box, size: int) -> Array:
    """The cycles that a box takes. It is made of runs of memory, which take whole sectors."""
    elements, run, is_whole = np.ones(1, int), np.ones(1, int), np.ones(1, bool)
    for whole, extent in reversed(box):
        part = np.minimum(extent, whole)
        elements, run = elements * part, run * np.where(is_whole, part, 1)
        is_whole = is_whole & (part == whole)
    return np.asarray(elements // run * (_ceiling(run * size, _SECTOR) * _PER_SECTOR + _PER_RUN))


def _ceiling(count: Counts, size: Counts) -> Array:
    return np.asarray(-(-count // size))


def _product(counts: Iterable[Counts]) -> Array:
    return np.asarray(functools.reduce(np.multiply, counts, np.ones(1, int)))
