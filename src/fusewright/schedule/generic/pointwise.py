"""The pointwise schedule: each thread makes a vector of results, and runs any loops alone."""

from __future__ import annotations

from dataclasses import dataclass

from fusewright import language as lang
from fusewright.core.extents import divides, greatest, identical, is_dynamic, likely
from fusewright.core.index import Axis, Index
from fusewright.core.strides import clamped
from fusewright.fusion import expr as e
from fusewright.fusion.nest import Nest
from fusewright.fusion.splitting import point_at
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.loops import WRITTEN_OUT, evaluate, hoist
from fusewright.schedule.spans import Span, ceiling
from fusewright.schedule.vectors import (
    contiguous_bytes,
    floor_power_of_two,
    vector_at,
    vector_width,
)
from fusewright.target.chip import Chip

_GPU_THREADS, _STRIPE = 256, 32
_CPU_BLOCK_WORK = 1 << 13  # loop iterations or elements that make a block worth handing out


@dataclass(frozen=True)
class Pointwise:
    """Results are lines of `line` elements, cut into vectors; a last vector may be shorter."""

    line: int
    width: int
    threads: int
    repeats: int  # consecutive vectors for each thread
    stripe: int = 1  # so many lanes take a run's elements in turn, since no vector is aligned

    @staticmethod
    def choose(nest: Nest, chip: Chip) -> Pointwise:
        last = nest.axes[-1] if nest.axes else Axis.of("unit", 1)
        width = max(
            vector_width(nest.value, last, chip),
            chip.vector_bytes // nest.value.dtype.wide.bytes if greatest(last.size) < 8 else 1,
        )
        work = 1 + sum(likely(loop.axis.size) for loop in nest.loops)
        if chip.lanes > 1:
            if not nest.loops:  # a whole store, even if the loads are gathered or wider
                width = max(width, chip.vector_bytes // max(nest.value.dtype.bytes, 2))
            if any(_is_a_run(loop, last) for loop in nest.loops):
                width = 1
            while width > 1 and work > 16 and nest.size // width < chip.processors * _GPU_THREADS:
                width //= 2
        elif work > 16 and _fills(last.size, 4 * width):
            width *= 4  # independent accumulators, which share their scalar operands
        width = floor_power_of_two(min(width, greatest(nest.size)))
        line = 1
        for axis in reversed(nest.axes):
            # A GPU's vectors must be aligned, so they run on into the next line instead of ending.
            is_odd = (
                chip.lanes > 1
                and not nest.loops
                and not is_dynamic(line, axis.size)
                and line % width
            )
            line *= axis.size if not is_dynamic(line) and (line < width or is_odd) else 1
        vectors = greatest(nest.size // line * ceiling(line, width))
        if chip.lanes == 1:
            repeats = max(1, min(vectors, _CPU_BLOCK_WORK // (work * min(width, 16))))
            return Pointwise(line, width, 1, repeats)
        threads = min(_GPU_THREADS, -(-vectors // chip.lanes) * chip.lanes)
        is_ragged = is_dynamic(line) and not nest.loops and 2 * Index.of(line).alignment < width
        stripe = min(_STRIPE, floor_power_of_two(likely(line) // width)) if is_ragged else 1
        return Pointwise(line, width, threads, 1, stripe)

    def blocks(self, nest: Nest) -> int:
        return ceiling(self._vectors(nest), self.threads * self.repeats)

    def _vectors(self, nest: Nest) -> int:
        return nest.size // self.line * ceiling(self.line, self.width * self.stripe) * self.stripe

    def emit(self, nest: Nest, emitter: Emitter) -> None:
        block = emitter.bind("block", lang.block(), self.blocks(nest))
        thread = emitter.thread
        first, total = (block * self.threads + thread) * self.repeats, self._vectors(nest)
        repeat, whole, tail = emitter.axis("repeat", self.repeats), *divmod(self.line, self.width)
        per_line = ceiling(self.line, self.width)

        def store(line: Index, start: Index, width: int) -> None:
            position = line * self.line + vector_at(start, width, self.line)
            value = e.substitute(nest.value, point_at(position, nest.axes))
            evaluate(emitter, value)
            emitter.store(position, value)

        if emitter.frame.overlap.settled and self.repeats == 1 and identical(tail, 0):
            self._emit_early(nest, emitter, first)
            return
        emitter.frame.wait()
        if self.stripe > 1:
            self._emit_striped(nest, emitter, first)
            return
        if self.repeats > 1:
            hoist(emitter, [nest.value])
        is_intricate = is_dynamic(total) or (len(nest.axes) > 2 and whole > 3)
        if emitter.chip.lanes == 1 and is_intricate:  # it finds its place once for each line
            own = Span.of(total).piece(emitter, self.repeats, block)
            with own.runs(emitter, per_line, nest.size // self.line) as (line, part):
                end = emitter.least(part.first + part.count, whole)
                with lang.loop(emitter.index(part.first), end) as counter, emitter.scope():
                    store(line, emitter.bind("place", counter, whole) * self.width, self.width)
                if greatest(tail):
                    with emitter.when(emitter.below(whole - part.first - part.count, 0)):
                        width = self.width if is_dynamic(tail) else tail
                        store(line, Index.of(whole * self.width), width)
            return
        with emitter.loop(repeat), emitter.when(emitter.below(first + repeat.index, total)):
            number = emitter.bind("vector", emitter.index(first + repeat.index), total)
            line, place = number // per_line, number % per_line
            if is_dynamic(tail) or not tail:
                store(line, place * self.width, self.width)
                return
            with emitter.when(emitter.below(place, whole)):
                store(
                    line,
                    emitter.bind("place", emitter.index(place), whole) * self.width,
                    self.width,
                )
            with lang.otherwise(), emitter.scope():
                store(line, Index.of(whole * self.width), tail)

    def _emit_striped(self, nest: Nest, emitter: Emitter, first: Index) -> None:
        """All loads come before the tests, so that they are in flight together."""
        total, run = self._vectors(nest), self.width * self.stripe
        with emitter.when(emitter.below(first, total)):
            number = emitter.bind("vector", emitter.index(first), total)
            runs = ceiling(self.line, run)
            line, place = number // self.stripe // runs, number // self.stripe % runs
            places = [place * run + number % self.stripe + n for n in range(0, run, self.stripe)]
            positions = [line * self.line + clamped(at, self.line) for at in places]
            values = [e.substitute(nest.value, point_at(at, nest.axes)) for at in positions]
            for value in values:
                evaluate(emitter, value)
            for at, position, value in zip(places, positions, values, strict=True):
                with emitter.when(emitter.below(at, self.line)):
                    emitter.store(position, value)

    def _emit_early(self, nest: Nest, emitter: Emitter, first: Index) -> None:
        """Look-ups and short loops run while the launch before still does."""
        total, per_line = self._vectors(nest), self.line // self.width
        number = emitter.bind("vector", emitter.least(first, total - 1), total)
        position = number // per_line * self.line
        position += vector_at(number % per_line * self.width, self.width, self.line)
        hoist(emitter, [value := e.substitute(nest.value, point_at(position, nest.axes))])
        sums = (x for x in e.walk(value) if isinstance(x, e.Fold) and x not in emitter.known)
        short = (x for x in sums if not is_dynamic(x.axis.size) and x.axis.size <= WRITTEN_OUT)
        hoist(emitter, [x.at(Index.of(n)) for x in short for n in range(x.axis.size)])
        emitter.frame.wait()
        with emitter.when(emitter.below(first, total)):
            evaluate(emitter, value)
            emitter.store(position, value)


def _is_a_run(loop: e.Loop, last: Axis) -> bool:
    """Whether a result's own terms lie together, so that its loop reads them as vectors."""
    if last not in loop.free:
        return False
    along, across = (contiguous_bytes(loop.body, axis) for axis in (loop.axis, last))
    moving = [load for load in across if load in along]
    return bool(moving) and all(along[load] and not across[load] for load in moving)


def _fills(extent: int, width: int) -> bool:
    return 2 * likely(extent) > width if is_dynamic(extent) else divides(width, extent)
