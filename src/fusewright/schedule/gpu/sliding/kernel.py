"""A block stages what its windows cover, and each thread slides along a run of results.

Padding and any arithmetic on the input are done while staging, so the taps have no test and no
address to work out. Along its run, a thread reads each element once for all the taps that meet it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial

from fusewright import language as lang
from fusewright.core.index import Axis, Index
from fusewright.core.scalar import Op, identity
from fusewright.core.strides import clamped, is_below
from fusewright.fusion import expr as e
from fusewright.fusion.held import Held, held
from fusewright.fusion.nest import Nest
from fusewright.fusion.rewrite import rewrite
from fusewright.fusion.splitting import point_at, position_of, size_of
from fusewright.fusion.sums import factors, unwidened
from fusewright.fusion.window import SlidingWindow, WindowOperand
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.gpu.sliding.patches import Patch
from fusewright.schedule.gpu.sliding.reads import SharedReads
from fusewright.schedule.gpu.sliding.staging import PatchStaging, loads_ready
from fusewright.schedule.gpu.sliding.tiling import AxisTiling, BlockTiling, spacing_of
from fusewright.schedule.loops import LONGEST_CHAIN, evaluate, hoist
from fusewright.schedule.spans import rounded_up
from fusewright.schedule.vectors import vector_index
from fusewright.target.chip import Chip

_LONGEST_ROW = 64  # taps along a run that are written out, if they can be cut into equal pieces
_FEW_TAPS = 4  # in a piece, which would share too little
WRITTEN_TERMS = 400  # terms of a thread, up to which the other taps are too

Point = Mapping[Axis, Index | int]


@dataclass(frozen=True)
class TiledSliding:
    tile: tuple[int, ...]  # a block's results along each axis that the windows use
    along: int  # the axis of a thread's run
    run: int
    width: int  # of a thread's vectors, along the last axis
    resident_blocks: int
    nest: Nest = field(repr=False)  # the launch's, perhaps with its last axis split
    windows: tuple[SlidingWindow, ...] = field(repr=False)
    chip: Chip = field(repr=False)

    @cached_property
    def tiling(self) -> BlockTiling:
        axes = self.nest.rows
        own = {len(axes) - 1: self.width} | {self.along: self.run}
        each = tuple(
            AxisTiling(axis, tile, own.get(place, 1), spacing_of(axis, axes, self.windows))
            for place, (axis, tile) in enumerate(zip(axes, self.tile, strict=True))
        )
        return BlockTiling(each, each[self.along], self.width)

    @property
    def threads(self) -> int:
        return rounded_up(self.tiling.workers, self.chip.lanes)

    def blocks(self, nest: Nest) -> int:
        return size_of(each.block for each in self.tiling.axes)

    def emit(self, nest: Nest, emitter: Emitter) -> None:
        grid = [each.block for each in self.tiling.axes]
        block = emitter.bind("block", lang.block(), self.blocks(nest))
        for axis, index in point_at(block, grid).items():
            emitter.known[axis] = emitter.index(index)
        _Thread(self, emitter).emit()


class _Thread:
    def __init__(self, config: TiledSliding, emitter: Emitter) -> None:
        self.config, self.emitter, self.tiling = config, emitter, config.tiling
        self.element = vector_index(config.width)
        self.firsts = self.tiling.firsts(emitter.thread)
        for each in self.tiling.axes:
            number = emitter.index(self.firsts[each.local] // each.own)
            self.firsts[each.local] = emitter.bind("first", number, each.threads) * each.own
        locals_ = [each.local for each in self.tiling.axes]
        self.stand_ins: dict[e.Expr, e.Expr] = {
            each.fold: held(number, each.fold.dtype, locals_)
            for number, each in enumerate(config.windows)
        }
        self.stagings: dict[WindowOperand, PatchStaging] = {}

    def emit(self) -> None:
        emitter, tiling = self.emitter, self.tiling
        value = rewrite(self.config.nest.value, replaced=self.stand_ins)
        across = {x.axis: self._position(x) for x in tiling.axes if x is not tiling.along}
        self._stage(e.substitute(value, across))
        exist = [self._exists(each, 0) for each in tiling.axes]
        with emitter.when(emitter.below(emitter.thread, tiling.workers), *exist):
            for window in self.config.windows:
                self._slide(window)
            self._store(value)

    def _stage(self, shared: e.Expr) -> None:
        """What a run's results share, such as a channel's scale, is made while patches arrive."""
        emitter, config = self.emitter, self.config
        for operand in dict.fromkeys(x for each in config.windows for x in each.operands):
            patch = Patch(operand, self.tiling, config.threads, config.chip)
            self.stagings[operand] = PatchStaging(emitter, patch, f"patch{len(self.stagings)}")
        early = [
            staging
            for operand, staging in self.stagings.items()
            if not staging.is_async and all(map(emitter.frame.may_read, e.tensors(operand.value)))
        ]
        late = [each for each in self.stagings.values() if each not in early]
        for stagings in (early, late):
            if stagings is late:
                emitter.frame.wait()
            for staging in stagings:
                staging.start()
            for load in loads_ready(emitter, [shared]):
                emitter.value(load)
        hoist(emitter, [shared])
        for staging in (*early, *late):
            staging.finish()
        if any(each.is_async for each in late):
            lang.commit_copies()
            lang.await_copies()
        lang.barrier()

    def _start(self, each: AxisTiling, step: int) -> Index:
        local = self.firsts[each.local] + (step if each is self.tiling.along else 0)
        return each.origin + local * each.spacing

    def _exists(self, each: AxisTiling, step: int) -> lang.Value | bool:
        start = self._start(each, step)
        return is_below(start, each.axis.extent) or self.emitter.below(start, each.axis.extent)

    def _position(self, each: AxisTiling, step: int = 0) -> Index:
        """Of a vector of results along one axis, or of another in range if it is past the end."""
        width = self.tiling.width if each is self.tiling.last else 1
        unit = each.own if each.is_whole else width
        start = self._start(each, step)
        if not is_below(start, each.axis.extent):
            rest = start % unit
            start = clamped(start // unit, each.axis.extent // unit) * unit + rest
        return start + (self.element if width > 1 else 0)

    def _point(self, step: int) -> dict[Axis, Index]:
        tiling, point = self.tiling, dict(self.firsts)
        point[tiling.along.local] += step
        point[tiling.last.local] += self.element
        return point | {each.axis: self._position(each, step) for each in tiling.axes}

    def _stored_points(self) -> Iterator[Point]:
        """Past the end of its axis, a run makes its last result again.

        Under a branch for each store, LLVM would sink the taps too, and keep all that they read.
        """
        emitter, along, width = self.emitter, self.tiling.along, self.tiling.steps.step
        last: list[lang.Value] = []  # its place and its totals
        for step in self.tiling.steps:
            point = self._point(step)
            if not along.is_whole:
                totals = [e.substitute(each, point) for each in self.stand_ins.values()]
                own = [emitter.index(self._start(along, step) // width)]
                own += map(emitter.value, totals)
                choose = partial(lang.select, self._exists(along, step))
                last = list(map(choose, own, last)) if last else own
                emitter.known.update(zip(totals, last[1:], strict=True))
                place = emitter.bind("place", last[0], along.axis.size // width)
                point[along.axis] = place * width + (self.element if width > 1 else 0)
            yield point

    def _store(self, value: e.Expr) -> None:
        emitter, nest = self.emitter, self.config.nest
        columns = list(_points(nest.columns, [range(each.size) for each in nest.columns]))
        points = ({**point, **column} for point in self._stored_points() for column in columns)
        stores = [(position_of(nest.axes).substitute(x), e.substitute(value, x)) for x in points]
        for load in loads_ready(emitter, [placed for _, placed in stores]):
            emitter.value(load)
        for _, placed in stores:  # all before any store, which may be in place
            evaluate(emitter, placed)
        for position, placed in stores:
            emitter.store(position, placed)

    def _slide(self, window: SlidingWindow) -> None:
        """Leaves each of the thread's totals as the value of the window's stand-in."""
        emitter, fold, dtype = self.emitter, window.fold, window.fold.dtype.wide
        points = [self._point(step) for step in self.tiling.steps]
        blank = lang.spread(identity(fold.op, dtype), dtype, self.tiling.width)
        totals = [lang.Variable(blank) for _ in points]
        parts, arrays = self._parts(window)
        at_points = [[e.substitute(part, point) for part in parts] for point in points]
        loops, taps = self._taps(window)
        with emitter.scope(), ExitStack() as stack:
            for axis in loops:
                stack.enter_context(emitter.loop(axis))
            terms = [[e.substitute(x, tap) for x in each] for tap in taps for each in at_points]
            reads = SharedReads(emitter, arrays, [x for each in terms for x in each])
            is_long = fold.axis.size > LONGEST_CHAIN  # so each trip has a sum of its own
            sums = [blank if is_long else total.get() for total in totals]
            for number, term in zip(itertools.cycle(range(len(points))), terms):
                reads.fetch(term)
                first, *others = (evaluate(emitter, each) for each in term)
                sums[number] = (
                    lang.fma(first, others[0], sums[number])
                    if others
                    else lang.compute(fold.op, sums[number], first)
                )
            for total, value in zip(totals, sums, strict=True):
                total.set(lang.compute(fold.op, total.get(), value) if is_long else value)
        for point, total in zip(points, totals, strict=True):
            emitter.known[e.substitute(self.stand_ins[fold], point)] = total.get()

    def _parts(self, window: SlidingWindow) -> tuple[list[e.Expr], dict[e.Source, lang.Array]]:
        """A term, or its two factors, in which each operand is a load from one of the arrays."""
        replaced, arrays = dict(self.stand_ins), dict[e.Source, lang.Array]()
        for operand in window.operands:
            number = len(self.stand_ins) + list(self.stagings).index(operand)
            tensor, staging = Held(number, operand.node.dtype), self.stagings[operand]
            replaced[operand.node] = e.load(tensor, staging.patch.read)
            arrays[tensor] = staging.array
        body = rewrite(window.body, replaced=replaced)
        if window.fold.op is not Op.ADD or not body.dtype.is_float:
            return [body], arrays
        return factors(body, lambda part: part is unwidened(body)), arrays

    def _taps(self, window: SlidingWindow) -> tuple[list[Axis], list[Point]]:
        """The loops over a window, and the taps that are written out in them."""
        along = self.tiling.along
        own = [each.tap for each in window.slides if each.axis is along.axis]
        sliding = [each.tap for each in window.slides]
        # A group's channels lie together, so that one load may serve several.
        others = sorted(
            (x for x in reversed(window.digits) if x not in own), key=sliding.__contains__
        )
        loops: list[Axis] = []
        places: dict[Axis, Sequence[Index]] = {}
        terms = len(self.tiling.steps) * self.tiling.width
        for digit in (*own, *others):
            count = digit.size if terms * digit.size <= WRITTEN_TERMS else 1
            if digit in own:
                count = written_taps(digit.size)
            loops.insert(0, self.emitter.axis("tap", digit.size // count))
            places[digit] = [loops[0].index * count + each for each in range(count)]
            terms *= count
        digits = list(reversed(places))
        return loops, list(_points(digits, [places[each] for each in digits]))


def written_taps(taps: int) -> int:
    """How many of the taps along a run share what a thread has read."""
    most = max(count for count in range(1, _LONGEST_ROW + 1) if taps % count == 0)
    return taps if most < _FEW_TAPS and taps <= 2 * _LONGEST_ROW else most


def _points(axes: Sequence[Axis], places: Sequence[Sequence[Index | int]]) -> Iterator[Point]:
    return (dict(zip(axes, each, strict=True)) for each in itertools.product(*places))
