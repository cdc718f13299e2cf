"""Running totals on a GPU, in one pass over the data.

A team of threads walks along each line a tile at a time, and carries its total in a register. Lines
that are too few to fill the chip are cut into parts, which start from a scan of the parts' totals.
That reads them twice, but no block waits for another, and the order of a sum never varies.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.extents import greatest, identical, likely
from fusewright.core.index import Index
from fusewright.core.scalar import Op, identity
from fusewright.graph import builder as b
from fusewright.graph import nodes as g
from fusewright.ops.routines.launch import array_of, launch, live
from fusewright.target.chip import Chip

_THREADS, _MOST_THREADS = 256, 512  # in a block
_BUSY_THREADS = 512  # on each processor, enough to hide memory's latency
_MOST_GROUPS = 32  # whose totals each thread adds up
_LINE_BYTES = 128
_FEW_STEPS = 8  # which take less time than two more launches
_LONGEST_CHAIN = 1024  # of additions in float32


@dataclass(frozen=True)
class _Walk:
    """How a block scans. A team's threads form groups, which meet in shared memory."""

    op: Op
    exclusive: bool
    reverse: bool
    is_across: bool  # a vector's elements belong to neighbouring lines, as do neighbouring threads
    width: int  # of a vector
    vectors: int  # that a thread takes in a step
    lanes: int  # in a group
    groups: int
    teams: int

    @property
    def threads(self) -> int:
        return self.lanes * self.groups * self.teams

    @property
    def run(self) -> int:
        """The steps along a line that one vector has."""
        return 1 if self.is_across else self.width

    @property
    def tile(self) -> int:
        return self.groups * self.vectors * self.lanes * self.run

    def lines(self, outer: int, inner: int) -> int:
        """Those of one vector count as one."""
        return outer * (inner // self.width if self.is_across else 1)


def scanned(node: g.Scan, chip: Chip, lowered: Callable[[g.Scan], b.Proxy]) -> b.Proxy:
    """`lowered` serves for the scan of the parts' totals."""
    x, axis, wide = b.Proxy(_before_widening(node.source)), node.axis, node.dtype.wide
    outer, length, inner = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    walk = _choose(node, chip, max(x.dtype.bytes, node.dtype.bytes), outer, length, inner)
    blocks = _ceiling(likely(walk.lines(outer, inner)), walk.teams)
    steps = _ceiling(likely(length), walk.tile)
    arguments, parts, part = [b.reshape(x, [x.size])], 1, length
    if 3 * blocks < chip.processors and steps > _FEW_STEPS:
        wanted = _ceiling(2 * chip.processors * _BUSY_THREADS, blocks * walk.threads)
        part = _ceiling(steps, wanted) * walk.tile
        parts = _ceiling(length, part)
        terms = b.reshape(x.cast(wide), (outer, length, inner))
        terms = b.pad(terms, 1, 0, parts * part - length, fill=identity(node.op, wide))
        totals = b.reduce(node.op, b.reshape(terms, (outer, parts, part, inner)), 2).node
        scan = g.Scan(wide, totals.extents, node.origin, node.op, totals, 1, True, node.reverse)
        arguments.append(b.reshape(lowered(scan), [totals.size]))
    kernel = scan_parts if arguments[1:] else scan_lines
    sizes = [outer, length, inner, parts, part]
    (result,) = launch(kernel, _geometry, arguments, [(node.dtype, (x.size,))], [walk, *sizes])
    return b.reshape(result, x.shape)


def _before_widening(node: g.Node) -> g.Node:
    """The kernel can convert what it loads, which spares storing that."""
    if isinstance(node, g.Map) and node.op is Op.CAST and node.dtype.wide is node.dtype:
        (source,) = node.arguments
        if source.dtype.bits < node.dtype.bits and not source.dtype.is_coded:
            return source
    return node


def _choose(node: g.Scan, chip: Chip, element: int, outer: int, length: int, inner: int) -> _Walk:
    is_across = not identical(inner, 1)
    contiguous = Index.of(inner if is_across else length).alignment
    width = math.gcd(contiguous, chip.vector_bytes // element)
    lines = likely(outer * inner) // width if is_across else likely(outer)
    in_line = _ceiling(likely(length), 1 if is_across else width)
    vectors = min(max(4, 16 // width), _power_of_two(_ceiling(in_line, 1 if is_across else 8)))
    useful = _power_of_two(_ceiling(in_line, vectors))
    team = min(useful, _power_of_two(_ceiling(chip.processors * _BUSY_THREADS, lines)))
    if is_across:
        beside = min(_LINE_BYTES // (width * element), _power_of_two(lines), chip.lanes)
        lanes, groups = 1, min(team, _MOST_GROUPS, _MOST_THREADS // beside)
    else:
        beside, lanes = 1, min(useful, chip.lanes)
        groups = max(1, min(team, _MOST_THREADS) // lanes)
    spread = _power_of_two(_ceiling(lines, 2 * chip.processors))
    teams = max(beside, chip.lanes // (lanes * groups), min(spread, _THREADS // (lanes * groups)))
    flags = node.exclusive, node.reverse, is_across
    return _Walk(node.op, *flags, width, vectors, lanes, groups, teams)


def _ceiling(count: int, size: int) -> int:
    return (count + size - 1) // size


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def _geometry(
    _: Chip, __: g.Shape, walk: _Walk, outer: int, length: int, inner: int, parts: int, part: int
) -> tuple[int, int]:
    return _ceiling(walk.lines(outer * parts, inner), walk.teams), walk.threads


def scan_lines(
    x: lang.Tensor,
    out: lang.Tensor,
    walk: lang.Const[_Walk],
    outer: lang.Const[int],
    length: lang.Const[int],
    inner: lang.Const[int],
    parts: lang.Const[int],
    part: lang.Const[int],
) -> None:
    _Scanner(walk, x, out, (outer, length, inner), parts, part).run(None)


def scan_parts(
    x: lang.Tensor,
    starts: lang.Tensor,
    out: lang.Tensor,
    walk: lang.Const[_Walk],
    outer: lang.Const[int],
    length: lang.Const[int],
    inner: lang.Const[int],
    parts: lang.Const[int],
    part: lang.Const[int],
) -> None:
    _Scanner(walk, x, out, (outer, length, inner), parts, part).run(starts)


class _Scanner:
    """One thread's share of the work on a part of a line."""

    def __init__(
        self, walk: _Walk, x: lang.Tensor, out: lang.Tensor, shape: g.Shape, parts: int, part: int
    ) -> None:
        self.walk, self.source, self.result = walk, array_of(x), array_of(out)
        outer, length, inner = shape
        thread, size = lang.thread(), walk.lanes * walk.groups
        self.team = thread % walk.teams if walk.is_across else thread // size
        rank = thread // walk.teams if walk.is_across else thread % size
        self.group, self.lane = rank // walk.lanes, rank % walk.lanes
        self.steps = _ceiling(part, walk.tile)
        self.dtype, self.width = self.result.dtype.wide, walk.width // walk.run
        self.neutral = lang.spread(identity(walk.op, self.dtype), self.dtype, self.width)

        # Teams past the end must keep step, on a part with no elements.
        task, tasks = lang.block() * walk.teams + self.team, live(walk.lines(outer * parts, inner))
        self.task, beside = lang.minimum(task, tasks - 1), live(walk.lines(1, inner))
        number, column = self.task // beside, self.task % beside * self.width
        first = number % live(parts) * live(part)
        self.count = lang.select(task < tasks, lang.minimum(live(length) - first, live(part)), 0)
        self.stride = live(inner)
        self.origin = (number // live(parts) * live(length) + first) * self.stride + column

    def run(self, starts: lang.Tensor | None) -> None:
        walk, start = self.walk, self.neutral
        if starts is not None:
            start = array_of(starts).load(self.task * self.width, self.width, alignment=self.width)
        is_long = walk.op is Op.ADD and greatest(self.steps) > _LONGEST_CHAIN
        carry = lang.Variable(start.to(DType.F64) if is_long and self.dtype.is_float else start)
        blank = lang.spread(0, self.source.dtype, walk.width)
        coming = [lang.Variable(blank) for _ in range(walk.vectors)]
        self._fetch(coming, 0)
        with lang.loop(0, live(self.steps)) as step:
            # What lies past the end comes last in the scan, so any value will do for it.
            vectors = [each.get() for each in coming]
            if greatest(self.steps) > 1:
                self._fetch(coming, step + 1)
            before, runs, total = self._tile(vectors)
            carried = carry.get()
            before = self._combined(carried.to(self.dtype), before)
            for number, run in enumerate(runs):
                self._store(step, number, [self._combined(before, each) for each in run])
            carry.set(self._combined(carried, total.to(carried.dtype)))

    def _combined(self, earlier: lang.Value, later: lang.Value) -> lang.Value:
        return lang.compute(self.walk.op, earlier, later)

    def _place(self, step: lang.Value | int, vector: int) -> tuple[lang.Value, lang.Value]:
        """A vector's offset, and whether it exists."""
        walk = self.walk
        own = (self.group * walk.vectors + vector) * walk.lanes + self.lane
        done = own * walk.run + step * walk.tile
        along = self.count - walk.run - done if walk.reverse else done
        return self.origin + along * self.stride, done < self.count

    def _fetch(self, into: list[lang.Variable], step: lang.Value | int) -> None:
        for number, variable in enumerate(into):
            at, exists = self._place(step, number)
            with lang.when(exists):
                variable.set(self.source.load(at, self.walk.width, alignment=self.walk.width))

    def _store(self, step: lang.Value, vector: int, run: list[lang.Value]) -> None:
        at, exists = self._place(step, vector)
        value = lang.join(run[::-1] if self.walk.reverse else run).to(self.result.dtype)
        with lang.when(exists):
            self.result.store(at, value, alignment=self.walk.width)

    def _tile(
        self, vectors: list[lang.Value]
    ) -> tuple[lang.Value, list[list[lang.Value]], lang.Value]:
        """The earlier groups' total, each vector's running totals in its group, and the tile's."""
        walk, runs, so_far = self.walk, [], self.neutral
        for vector in vectors:
            terms = [vector.to(self.dtype)] if walk.is_across else list(vector.to(self.dtype))
            first, *others = terms[::-1] if walk.reverse else terms
            own = [first]
            for term in others:
                own.append(self._combined(own[-1], term))
            before, total = self._among_lanes(own[-1])
            before = self._combined(so_far, before)
            run = [self._combined(before, each) for each in own]
            runs.append([before, *run[:-1]] if walk.exclusive else run)
            so_far = self._combined(so_far, total)
        before, total = self._among_groups(so_far)
        return before, runs, total

    def _among_lanes(self, own: lang.Value) -> tuple[lang.Value, lang.Value]:
        """The total of the earlier lanes, and that of all."""
        lanes = self.walk.lanes
        if lanes == 1:
            return self.neutral, own
        for distance in (1 << n for n in range(lanes.bit_length() - 1)):
            both = self._combined(lang.shuffle_up(own, distance), own)
            own = lang.select(self.lane >= distance, both, own)
        before = lang.select(self.lane > 0, lang.shuffle_up(own, 1), self.neutral)
        return before, lang.lane_read(own, lang.lane() | lanes - 1)

    def _among_groups(self, own: lang.Value) -> tuple[lang.Value, lang.Value]:
        walk, width = self.walk, self.width
        if walk.groups == 1:
            return self.neutral, own
        totals = lang.shared("totals", self.dtype, walk.groups * walk.teams * width)

        def place(group: lang.Value | int) -> lang.Value:
            return (self.team + group * walk.teams) * width

        with lang.when(self.lane.eq(0)):
            totals.store(place(self.group), own, alignment=width)
        before, total = self.neutral, totals.load(place(0), width, alignment=width)
        for group in range(1, walk.groups):
            before = lang.select(self.group.eq(group), total, before)
            total = self._combined(total, totals.load(place(group), width, alignment=width))
        return before, total
