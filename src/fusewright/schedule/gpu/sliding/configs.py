"""Ranks the tilings of a nest with windows, by a model of what each keeps an SM busy with."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.core.extents import divides, is_dynamic, likely
from fusewright.core.index import Axis
from fusewright.fusion import expr as e
from fusewright.fusion.algorithm import Algorithm
from fusewright.fusion.cost import operations
from fusewright.fusion.held import held
from fusewright.fusion.nest import Nest
from fusewright.fusion.rewrite import rewrite
from fusewright.fusion.splitting import size_of
from fusewright.fusion.sums import unwidened
from fusewright.fusion.window import SlidingWindow, WindowOperand, find_windows
from fusewright.schedule.gpu.sliding.kernel import TiledSliding, written_taps
from fusewright.schedule.gpu.sliding.patches import (
    in_memory_order,
    main_load,
    staged_type,
    staged_width,
)
from fusewright.schedule.gpu.sliding.tiling import spacing_of
from fusewright.schedule.loops import LONGEST_CHAIN
from fusewright.schedule.spans import ceiling
from fusewright.target.chip import Chip

_MOST_THREADS, _MOST_TOTALS, _MOST_CONFIGS = 512, 32, 8
_DEEPEST = 16  # a group's channels, in or out; more make a matrix product
_MOST_COLUMNS = 8  # results that share all their windows, as the pieces of a concatenation do
_SHORTEST_SPLIT = 8
_RUNS = (1, 2, 4, 7, 8, 14, 16)
_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 256)  # of threads along one axis
_MOST_BLOCKS, _SECTOR = 32, 32

# A thread's instructions: in any case, for a vector that it stages, and for one that it stores.
_SETUP, _STAGE, _STORE = 100, 14, 3
# Cycles: for a block's loads to arrive, and between one warp's instructions if it runs alone.
_LATENCY, _ALONE = 1200, 2.5
_BYTES_PER_CYCLE = 28  # between an SM and the L2 cache
_LINE_COST = 16  # bytes that cost as much as starting a run of memory does


def sliding_configs(algorithm: Algorithm, chip: Chip) -> list[TiledSliding]:
    """The best tile for each kind of run, the quickest first. None if the nest is not for them."""
    nest, windows = algorithm.nest, algorithm.windows
    if not windows or not all(_suits(each, nest) for each in windows):
        return []
    if size_of(nest.columns) > _MOST_COLUMNS or is_dynamic(size_of(nest.columns)):
        return []
    nest, windows = _separated(nest, windows)
    found = (each.best() for each in _threads(_Work(nest, windows, chip)))
    ranked = sorted(filter(None, found), key=lambda pair: pair[0])
    return [config for _, config in ranked[:_MOST_CONFIGS]]


def _suits(window: SlidingWindow, nest: Nest) -> bool:
    images = (own for each in window.operands if each.slides for own in each.axes)
    used = {axis for own in images for axis in own.index.free}
    filters = likely(size_of(axis for axis in nest.rows if axis not in used))
    trips = window.fold.axis.size // min(written_taps(each.tap.size) for each in window.slides)
    return max(window.depth, filters) <= _DEEPEST and trips <= LONGEST_CHAIN


def _separated(
    nest: Nest, windows: tuple[SlidingWindow, ...]
) -> tuple[Nest, tuple[SlidingWindow, ...]]:
    """A pool has no need to tell pixels from their channels, which then look like a dilation."""
    *outer, last = nest.axes
    period = math.gcd(*(x.dilation for each in windows for x in each.slides if x.axis is last))
    if period < _SHORTEST_SPLIT or not divides(period, last.size):
        return nest, windows
    high, low = Axis.of(f"{last}h", last.size // period), Axis.of(f"{last}l", period)
    value = e.substitute(nest.value, {last: high.index * period + low.index})
    split = Nest((*outer, high, low), value, nest.stores)
    return (split, found) if (found := find_windows(split)) else (nest, windows)


@dataclass(frozen=True)
class _Work:
    nest: Nest
    windows: tuple[SlidingWindow, ...]
    chip: Chip

    @cached_property
    def spacings(self) -> dict[Axis, int]:
        return {axis: spacing_of(axis, self.nest.rows, self.windows) for axis in self.nest.rows}

    def length(self, axis: Axis) -> int:
        """Of the stretches that are cut into tiles."""
        return ceiling(max(likely(axis.size), 1), self.spacings[axis])

    @cached_property
    def epilogue(self) -> e.Expr:
        folds = (each.fold for each in self.windows)
        replaced = {fold: held(n, fold.dtype, self.nest.rows) for n, fold in enumerate(folds)}
        return rewrite(self.nest.value, replaced={**replaced})

    @cached_property
    def term_costs(self) -> int:
        """The instructions that all the taps of one result take, once they have been read."""
        total = 0
        for window in self.windows:
            staged = sum(operations(each.node) for each in window.operands)
            total += window.fold.axis.size * max(operations(window.body) - staged, 1)
        return total


def _threads(work: _Work) -> Iterator[_Run]:
    axes = work.nest.rows
    sliding = {slide.axis for each in work.windows for slide in each.slides}
    widths = [each for each in (1, 2, 4, 8) if divides(each, axes[-1].size)]
    words = sum(max(each.fold.dtype.wide.bytes // 4, 1) for each in work.windows)
    for along in (axis for axis in axes if axis in sliding):
        length = work.length(along)
        for run in sorted({*(ceiling(length, ceiling(length, x)) for x in _RUNS), *_RUNS}):
            if along is axes[-1]:
                options = [max(width for width in widths if run % width == 0)]
            else:
                options = widths
            for width in options if run < 2 * length else ():
                made = _Run(work, along, run, width)
                if made.results * words <= max(_MOST_TOTALS, words):
                    yield made


@dataclass(frozen=True)
class _Run:
    """What one thread does. The arrays here have an element for each tile of such threads."""

    work: _Work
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

    @cached_property
    def tiles(self) -> dict[Axis, Array]:
        counts = np.ones((1, 0), np.int64)
        for axis, own in self.own.items():
            options = _counts(ceiling(self.work.length(axis), own))
            rows, columns = np.nonzero(np.outer(counts.prod(1), options) <= _MOST_THREADS)
            counts = np.column_stack([counts[rows], options[columns]])
        return {axis: counts[:, n] * own for n, (axis, own) in enumerate(self.own.items())}

    def best(self) -> tuple[float, TiledSliding] | None:
        work, chip = self.work, self.work.chip
        cycles, resident = self.estimates()
        if not np.isfinite(cycles[place := int(np.argmin(cycles))]):
            return None
        tile = tuple(int(each[place]) for each in self.tiles.values())
        shape = work.nest.rows.index(self.along), self.run, self.width, int(resident[place])
        return float(cycles[place]), TiledSliding(tile, *shape, work.nest, work.windows, chip)

    def estimates(self) -> tuple[Array, Array]:
        """The cycles that a launch takes, and how many blocks share an SM."""
        work, chip, tiles = self.work, self.work.chip, self.tiles
        warps = ceiling(math.prod(tiles.values()) // self.results, chip.lanes)
        blocks = math.prod(ceiling(work.length(x), tiles[x]) * work.spacings[x] for x in tiles)
        instructions, wavefronts = self._compute()
        stored = size_of(work.nest.columns) * sum(
            each.dtype.bytes for each in e.apart(work.nest.value)
        )
        sides = [(likely(axis.size), tile) for axis, tile in tiles.items()]
        traffic = _traffic(sides, stored, self._stored_together())
        shared = np.zeros_like(warps)
        for operand in dict.fromkeys(x for each in work.windows for x in each.operands):
            sides = self._sides(operand)
            elements, width = math.prod(n for _, n in sides), self._staged_width(operand)
            rounds = ceiling(elements // width, warps * chip.lanes)
            each = _STAGE + width * (operations(unwidened(operand.value)) - 1)
            instructions = instructions + rounds * each
            wavefronts = wavefronts + rounds * 2 * np.maximum(
                width * staged_type(operand).bytes // 4, 2
            )
            shared = shared + elements * staged_type(operand).bytes
            traffic = traffic + _traffic(sides, main_load(operand).dtype.bytes)
        each_sm = ceiling(blocks, chip.processors)
        resident = np.minimum(self._resident(warps, shared), each_sm)
        busy = (
            instructions * warps / chip.execution_units,
            wavefronts * warps,
            traffic / _BYTES_PER_CYCLE,
        )
        alone = _LATENCY + busy[2] + np.maximum(instructions * _ALONE, busy[0])
        waves = ceiling(each_sm, np.maximum(resident, 1))
        cycles = sum((each_sm * x) ** 3.0 for x in busy) + (waves * alone) ** 3.0
        # Padding against bank conflicts may take as much again.
        fits = (resident > 0) & (2.5 * shared <= chip.shared_bytes)
        return np.where(fits, np.cbrt(cycles), np.inf), resident

    def _resident(self, warps: Array, shared: Array) -> Array:
        chip = self.work.chip
        words = sum(max(each.fold.dtype.wide.bytes // 4, 1) for each in self.work.windows)
        strides = (x.stride for each in self.work.windows for x in each.slides)
        registers = 32 + self.results * (words + min(max(strides), 2)) + 4 * self.width
        most = min(chip.resident_warps, chip.registers // (registers * chip.lanes))
        by_warps = most // chip.execution_units * chip.execution_units // warps
        return np.minimum(np.minimum(by_warps, chip.shared_bytes // (shared + 1024)), _MOST_BLOCKS)

    def _compute(self) -> tuple[float, float]:
        """A thread's instructions after staging, and its warp's passes over shared memory."""
        work = self.work
        nodes = e.walk(work.epilogue, enter=lambda node: self.along in node.free)
        shared = sum(operations(x) for x in nodes if self.along not in x.free)
        each = work.term_costs + max(operations(work.epilogue) - shared, 1)
        stores = len(work.nest.stores) * size_of(work.nest.columns) * self.results // self.width
        instructions = _SETUP + each * self.results + shared * self.width + stores * _STORE
        wavefronts = float(stores * max(self.width // 2, 1))
        for window in work.windows:
            for operand in window.operands:
                elements, together = self._reads(window, operand)
                size = staged_type(operand).bytes
                together = min(together, work.chip.vector_bytes // size)
                instructions += elements // together + elements * (size == 2)
                wavefronts += elements / together * max(together * size / 4, 1)
        return instructions, wavefronts

    def _reads(self, window: SlidingWindow, operand: WindowOperand) -> tuple[int, int]:
        """How many of an operand's elements a thread reads, and how many at once."""
        last, elements, together = self.work.nest.rows[-1], window.fold.axis.size, 1
        for own in operand.axes:
            slide = own.slide
            if slide and slide.axis is self.along:
                taps = written_taps(slide.tap.size)
                dilation = slide.dilation // self.work.spacings[self.along]
                span = min(
                    (self.run - 1) * slide.stride + (taps - 1) * dilation + 1, self.run * taps
                )
                elements = elements // taps * span
                if slide.axis is last:
                    together = self.run * slide.stride & -self.run * slide.stride
            else:
                elements *= math.prod(self.own.get(axis, 1) for axis in own.index.free)
                together = self.width if own.axis is last else together
        return elements, together

    def _sides(self, operand: WindowOperand) -> list[tuple[int, Array]]:
        """The operand's size and the patch's along each axis, in the order of memory."""
        sides = []
        for own in in_memory_order(operand):
            if slide := own.slide:
                reach = (slide.tap.size - 1) * slide.dilation // self.work.spacings[slide.axis]
                extent = (self.tiles[slide.axis] - 1) * slide.stride + reach + 1
            else:
                extent = self.tiles.get(own.axis, own.axis.size)
            sides.append((likely(own.axis.size), extent))
        return sides

    def _staged_width(self, operand: WindowOperand) -> Array:
        room, width = staged_width(operand, self.work.chip), np.ones(1, np.int64)
        is_whole = np.ones(1, bool)
        for own in reversed(in_memory_order(operand)):
            axis, stride = (own.slide.axis, own.slide.stride) if own.slide else (own.axis, 1)
            size, tile = own.axis.extent.alignment, self.tiles.get(axis)
            moves = 0 if tile is None else np.where(tile < self.work.length(axis), tile * stride, 0)
            unit = np.where(is_whole, np.gcd(np.gcd(room // width, size), moves), 1)
            width, is_whole = width * unit, is_whole & (unit == likely(own.axis.size))
        return width

    def _stored_together(self) -> int | None:
        """A run along the last axis keeps the vectors of neighbouring threads apart."""
        is_apart = self.along is self.work.nest.rows[-1] and self.run > self.width
        return self.width if is_apart else None


@functools.cache
def _counts(needed: int) -> Array:
    """The numbers of threads along an axis that waste few of them, or that fill warps."""
    even = {ceiling(needed, ceiling(needed, count)) for count in _COUNTS}
    return np.array(sorted(even | {x for x in _COUNTS if x < needed and x & x - 1 == 0}))


def _traffic(sides: Sequence[tuple[int, Array]], size: int, together: int | None = None) -> Array:
    """What moving a box costs, in bytes. It is made of runs, which take whole sectors."""
    elements, run, is_whole = np.ones(1, np.int64), np.ones(1, np.int64), np.ones(1, bool)
    for whole, extent in reversed(sides):
        part = np.minimum(extent, whole)
        elements, run = elements * part, run * np.where(is_whole, part, 1)
        is_whole = is_whole & (part == whole)
    run = run if together is None else np.minimum(run, together)
    return elements // run * (ceiling(run * size, _SECTOR) * _SECTOR + _LINE_COST)
