"""Counts the work of a kernel's blocks, with one pass over its statements.

A loop's body is looked at once, at another trip in each sample, and counts for all of its trips.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.kernel import ir
from fusewright.plan.estimate import accesses
from fusewright.plan.estimate.accesses import SECTOR, WIDEST
from fusewright.plan.estimate.instructions import Tally, instructions
from fusewright.plan.estimate.samples import SAMPLES, Held, Samples, operands_of, spread
from fusewright.target.chip import Chip

_DATA_TRIPS = 4  # of a loop that data ends
_LOADS_IN_FLIGHT = 16  # of one thread
_CACHED_BYTES = 1 << 16  # a tensor this small stays in an SM's first cache
_PLAIN_REGISTERS = 32  # for addresses and whatever is no variable


@dataclass
class Phase:
    """A loop's own statements, or those of a role that are in no loop."""

    role: int
    warps: int
    work: Array = field(default_factory=lambda: np.zeros((len(Tally), SAMPLES)))  # in one block
    lines: float = 0  # of the first cache, that a block touches in one trip


@dataclass(frozen=True)
class Census:
    phases: list[Phase]
    registers: int  # a guess at each thread's
    tiles: int  # that a block takes in turn, of which a sample has seen one
    depends_on_data: bool  # a loop's trips or a branch around one do, which were guessed


@dataclass
class _Trip:
    """What one trip of a loop touches."""

    unroll: int = 1
    trips: Array | float = 1.0
    sectors: dict[ir.Memory, list[Array]] = field(default_factory=lambda: defaultdict(list))
    touched: dict[ir.Memory, Any] = field(
        default_factory=lambda: defaultdict(float)
    )  # in all trips
    in_flight: int = 0  # loads that one wait covers
    level: int = 0  # of the loads that they depend on


@dataclass(frozen=True)
class _Scope:
    phase: Phase
    trip: _Trip
    runs: Array  # of it in a block, by sample
    mask: Array  # the threads that take part, by sample or for all
    outer: tuple[_Scope, ...] = ()  # where each loop around it stands
    warps: Array = field(init=False)  # how often a warp of the block runs it

    def __post_init__(self) -> None:
        object.__setattr__(self, "warps", self.runs * self.mask.any(2).sum(1))

    def issue(self, kind: Tally, count: float) -> None:
        self.phase.work[kind] += self.warps * count

    def add(self, kind: Tally, count: Array | float) -> None:
        self.phase.work[kind] += self.runs * count

    def wait(self, kind: Tally, count: float = 1) -> None:
        self.phase.work[kind] += np.minimum(self.runs, self.warps) * count


def census(kernel: ir.Kernel, chip: Chip, blocks: int) -> Census:
    counter = _Counter(kernel, chip, blocks)
    counter.role(0, kernel.threads, kernel.body, np.ones(SAMPLES))
    variables = {each.variable for each in ir.walk(kernel.body) if isinstance(each, ir.Set)}
    held = sum(each.type.width * each.type.dtype.bytes for each in variables) // 4
    return Census(counter.phases, _PLAIN_REGISTERS + held, counter.tiles, counter.depends_on_data)


class _Counter:
    def __init__(self, kernel: ir.Kernel, chip: Chip, blocks: int) -> None:
        self.phases: list[Phase] = []
        self.depends_on_data, self.tiles = False, 1
        self._chip, self._lanes, self._samples = chip, kernel.lanes, Samples(kernel, blocks)
        self._blocks_per_processor = -(-blocks // chip.processors)
        self._literals: dict[ir.Ssa, ir.Literal] = {}
        self._depths: dict[Held, int] = {}  # how many of the loops around a value it varies in
        self._levels: dict[Held, int] = {}  # how many loads it follows, one after another
        self._odds: dict[Held | ir.Memory, float] = {}  # that a block is the last to arrive
        self._turn = 0

    def role(self, number: int, threads: int, body: ir.Body, runs: Array) -> None:
        warps = -(-threads // self._lanes)
        self.phases.append(Phase(number, warps))
        mask = (np.arange(warps * self._lanes) < threads).reshape(1, warps, -1)
        self._trip(body, _Scope(self.phases[-1], _Trip(), runs, mask))

    def _trip(self, body: ir.Body, scope: _Scope) -> None:
        """A sector that this trip or the one before has touched is still in the first cache."""
        self._body(body, scope)
        work = scope.phase.work
        for memory, parts in scope.trip.sectors.items():
            shapes = ((2, SAMPLES, each.shape[2]) for each in parts)
            sectors = np.concatenate([*map(np.broadcast_to, parts, shapes)], 2)
            first = np.stack(accesses.sectors_and_lines(sectors[0] * SECTOR))
            both = np.stack(accesses.sectors_and_lines(np.concatenate(sectors, 1) * SECTOR))
            misses, requests = scope.runs * (both - first + (2 * first - both) / scope.trip.trips)
            if (size := memory.size * memory.dtype.bytes) <= _CACHED_BYTES:
                misses = np.minimum(misses, size / SECTOR / self._blocks_per_processor)
                requests = np.minimum(requests, misses)
            else:
                scope.phase.lines += first[1].mean()
                work[Tally.HIT] += np.maximum(scope.trip.touched[memory] - misses, 0)
            work[Tally.MISS] += misses
            work[Tally.REQUEST] += requests

    def _body(self, body: ir.Body, scope: _Scope) -> None:
        for statement in body:
            if self._odds:
                self._pass_odds(statement)
            if isinstance(statement, ir.Producer):
                if statement.result in self._samples.live or isinstance(statement, _UPDATES):
                    self._produce(statement, scope)
            else:
                self._act(statement, scope)

    def _pass_odds(self, statement: ir.Statement) -> None:
        """The thread that arrived tells the others, through variables and shared memory."""
        match statement:
            case ir.Store(value=source, memory=ir.Shared()) if source in self._odds:
                self._odds[statement.memory] = self._odds[source]
            case ir.Set(value=source) if source in self._odds:
                self._odds[statement.variable] = self._odds[source]
            case ir.Producer():
                for each in *operands_of(statement), *ir.held_in(statement, ir.Memory):
                    if each in self._odds:
                        self._odds[statement.result] = self._odds[each]

    def _produce(self, statement: ir.Producer, scope: _Scope) -> None:
        self._samples.run(statement)
        result, operands = statement.result, list(operands_of(statement))
        self._levels[result] = max((self._levels.get(each, 0) for each in operands), default=0)
        self._depths[result] = len(scope.outer)
        match statement:
            case ir.Literal():
                self._literals[result], self._depths[result] = statement, 0
            case ir.Get():
                pass
            case ir.Load() | ir.Atomic():
                self._access(statement, result.type, scope)
                if isinstance(statement.memory, ir.Parameter):
                    self._await_load(result, scope)
            case ir.Arrive():
                self._odds[result] = 1 / statement.expected
                scope.wait(Tally.LOAD_WAIT, 2)
            case ir.LoadMatrices() | ir.LoadTransposed():
                scope.issue(Tally.ACCESS, 1)
                scope.issue(Tally.WAVEFRONT, result.type.width * result.type.dtype.bytes / 4)
            case ir.LaneRead() | ir.LaneReduce():
                steps = math.log2(statement.lanes) if isinstance(statement, ir.LaneReduce) else 1
                for kind in Tally.ACCESS, Tally.WAVEFRONT, Tally.FLOAT:
                    scope.issue(kind, steps)
                scope.wait(Tally.SHORT_WAIT, steps / 2)
            case ir.Mma(atom=atom) if atom.operand.bits >= 32 and not atom.is_tf32:
                kind = Tally.DOUBLE if atom.operand is DType.F64 else Tally.FLOAT
                scope.issue(kind, atom.m * atom.n * atom.k / self._lanes)
            case ir.Mma() | ir.ScaledMma():
                bits = statement.atom.operand.bits if isinstance(statement, ir.Mma) else 8
                size = statement.atom.m * statement.atom.n * statement.atom.k
                scope.issue(Tally.PRODUCT, 2 * size * bits / 16)
                scope.issue(Tally.FLOAT, 1)
            case _:
                # The compiler moves it out of the loops in which it does not vary.
                depth = max((self._depths.get(each, 0) for each in operands), default=0)
                self._depths[result] = depth = min(depth, len(scope.outer))
                for kind, count in instructions(statement, self._literals):
                    (*scope.outer, scope)[depth].issue(kind, count)

    def _await_load(self, result: ir.Ssa, scope: _Scope) -> None:
        """Loads travel together, unless one needs another or something stands between them."""
        trip, level = scope.trip, self._levels[result]
        self._levels[result] += 1
        if not trip.in_flight or level > trip.level:
            scope.wait(Tally.LOAD_WAIT, 1 / trip.unroll)
        scope.wait(Tally.LOAD_WAIT, 1 / _LOADS_IN_FLIGHT)
        trip.in_flight, trip.level = trip.in_flight + 1, max(level, trip.level)

    def _act(self, statement: ir.Statement, scope: _Scope) -> None:
        match statement:
            case ir.Set():
                self._samples.run(statement)
            case ir.If():
                self._branch(statement, scope)
            case ir.For() | ir.While():
                self._loop(statement, scope)
            case ir.Roles():
                runs = np.minimum(scope.runs, scope.warps)
                for role, warps in statement.members.items():
                    with self._samples.among(warps.start * self._lanes, warps.stop * self._lanes):
                        self.role(len(self.phases), role.warps * self._lanes, role.body, runs)
            case ir.Store():
                self._access(statement, statement.value.type, scope)
            case ir.AsyncCopy():
                self._copy(statement, scope)
            case ir.BulkCopy():
                threads = scope.mask.sum((1, 2))
                scope.issue(Tally.ACCESS, 4 * len(statement.transfers))
                for each in statement.transfers:
                    box = each.source.box[1:] if isinstance(each.source, ir.TensorMapped) else ()
                    scope.add(Tally.COPIED, threads * each.count * each.source.dtype.bytes)
                    scope.add(Tally.ROW, threads * math.prod(box))
            case ir.TensorCopy(transfer=each):
                scope.issue(Tally.COPIED, statement.rows * each.count * each.source.dtype.bytes)
            case ir.WgmmaBatch():
                self._products(statement, scope)
            case ir.AwaitMbarrier():
                scope.issue(Tally.BRANCH, 2)
                scope.wait(Tally.COPY_WAIT, 1 / statement.mbarriers.size)
            case ir.AwaitCopies() | ir.AwaitTensorCopies():
                scope.wait(Tally.COPY_WAIT, 1 / (statement.pending + 1))
            case ir.Barrier(warp_only=False) | ir.NamedBarrier() | ir.AwaitWgmma():
                scope.issue(Tally.BRANCH, 1)
                scope.wait(Tally.SHORT_WAIT)
                scope.trip.in_flight = 0

    def _branch(self, statement: ir.If, scope: _Scope) -> None:
        scope.issue(Tally.BRANCH, 1)
        holds = self._samples.known(statement.condition)
        if holds is None:
            has_loop = any(isinstance(each, ir.Loop) for each in ir.walk([statement]))
            self.depends_on_data |= has_loop and statement.condition not in self._odds
            odds = self._odds.get(statement.condition, 0.5 if statement.otherwise else 1)
            sides = [replace(scope, runs=scope.runs * each) for each in (odds, 1 - odds)]
        else:
            holds = self._by_warp(holds[0, ..., 0])
            sides = [replace(scope, mask=scope.mask & each) for each in (holds, ~holds)]
        values = self._samples.values
        for body, side in zip(ir.bodies(statement), sides, strict=True):
            changed = {each.variable for each in ir.walk(body) if isinstance(each, ir.Set)}
            before = {each: values[each] for each in changed if values.get(each) is not None}
            if body and side.warps.any():
                self._body(body, side)
            if holds is not None:
                self._samples.restore(before, ~side.mask.reshape(1, len(side.mask), -1, 1))

    def _by_warp(self, values: Array) -> Array:
        """Splits its last axis, the threads, into warps and lanes."""
        lanes = self._lanes if values.shape[-1] > 1 else 1
        return values.reshape(*values.shape[:-1], -1, lanes)

    def _loop(self, loop: ir.Loop, scope: _Scope) -> None:
        trips, mask, unroll = np.full(SAMPLES, _DATA_TRIPS), scope.mask, 1
        states, self._turn = [], self._turn + 1
        if isinstance(loop, ir.For):
            trips, mask = self._count(loop, scope)
            unroll = loop.unroll
        elif states := self._samples.states(loop):
            trips, mask = self._follow(loop, states, scope)
        else:
            self.depends_on_data = True
        self.phases.append(phase := Phase(scope.phase.role, scope.phase.warps))
        trip = _Trip(unroll, np.maximum(trips, 1))
        inner = _Scope(phase, trip, scope.runs * trips, mask, (*scope.outer, scope))
        inner.issue(Tally.BRANCH, 2 / unroll)
        self._trip(loop.body, inner)
        self._samples.restore(states[-1] if states else {})
        scope.trip.in_flight = 0

    def _follow(
        self, loop: ir.While, states: list[dict[ir.Register, Any]], scope: _Scope
    ) -> tuple[Array, Array]:
        """As `_count`, for a loop whose variables count."""
        goings = np.broadcast_arrays(*(each[loop.going][0, ..., 0] for each in states))
        own = self._by_warp(np.sum(goings, 0))
        trips, taken, mask = self._take(own, scope)
        for trip in np.unique(taken):
            self._samples.restore(states[trip], (taken == trip).reshape(1, -1, 1, 1))
        # Persistent blocks end with the one that has most tiles.
        self.tiles = max(self.tiles, int(trips.max()))
        return np.where(trips > 0, trips.max(), 0), mask

    def _take(self, own: Array, scope: _Scope) -> tuple[Array, Array, Array]:
        """From each thread's trips: each sample's, the one that it stands for, and who takes it."""
        own = own * scope.mask
        trips = np.broadcast_to(np.maximum(own.max((1, 2)), 0), SAMPLES)
        taken = (spread(self._turn) * trips).astype(np.int64)
        return trips, taken, own > taken[:, None, None]

    def _count(self, loop: ir.For, scope: _Scope) -> tuple[Array, Array]:
        """Sets its counter. Gives the trips in each sample, and the threads that take this one."""
        samples = self._samples
        self._depths[loop.counter] = len(scope.outer) + 1
        start, stop = samples.known(loop.start), samples.known(loop.stop)
        if start is None or stop is None:
            self.depends_on_data = True
            start = np.zeros((1, 1, 1, 1), np.int64) if start is None else start
            stop = start + _DATA_TRIPS * loop.step
        start, stop = (each[:1].astype(np.int64) for each in (start, stop))
        own = self._by_warp(-((start - stop)[0, ..., 0] // loop.step))
        trips, taken, mask = self._take(own, scope)
        is_innermost = not any(isinstance(each, ir.Loop) for each in ir.walk(loop.body))
        both = taken + np.arange(1 + is_innermost)[:, None]
        counter = start + both[..., None, None] * loop.step
        samples.values[loop.counter] = counter.astype(loop.counter.type.dtype.numpy)
        return trips, mask

    def _products(self, batch: ir.WgmmaBatch, scope: _Scope) -> None:
        warp = batch.atom.warp
        for each in batch.products:
            columns = each.accumulator.type.width * self._lanes / warp.m
            rows = warp.m if isinstance(each.a, ir.MatrixDescriptor) else 0
            depth = warp.k * warp.operand.bytes
            scope.issue(Tally.GROUP_PRODUCT, warp.m * columns * depth)
            scope.issue(Tally.OPERAND, (rows + columns / batch.atom.warps) * depth)
            scope.issue(Tally.ACCESS, 1)

    def _addresses(self, memory: ir.Memory, offset: ir.Ssa, run: int, mask: Array) -> Array:
        """Over trips, samples, elements, warps and lanes. Unknown ones are taken as neighbours."""
        found = self._samples.values.get(offset)
        if found is None:
            found = np.arange(self._samples.threads).reshape(1, 1, -1, 1) * run
        places = self._by_warp(found.swapaxes(2, 3)).astype(np.int64) * memory.dtype.bytes
        return np.where(mask[:, None], np.abs(places), -1)

    def _access(
        self, access: ir.Load | ir.Store | ir.Atomic, moved: ir.Type, scope: _Scope
    ) -> None:
        memory, elements = access.memory, access.offset.type.width
        run = moved.width // elements
        length = run * memory.dtype.bytes
        alignment = 1 if isinstance(access, ir.Atomic) else access.alignment
        piece = math.gcd(length, alignment * memory.dtype.bytes, WIDEST)
        addresses = self._addresses(memory, access.offset, run, scope.mask)
        count = length // piece * elements / addresses.shape[2]  # instructions for each address
        scope.issue(Tally.ACCESS, length // piece * elements)
        turns = accesses.wavefronts(addresses[0], piece, self._chip.banks).sum((1, 2)) * count
        if isinstance(memory, ir.Shared):
            scope.add(Tally.WAVEFRONT, turns)
            return
        scope.issue(Tally.INTEGER, elements)
        scope.add(Tally.TURN, turns)
        sectors, lines = self._look_up(addresses[0], count, scope)
        if not isinstance(access, ir.Load):
            scope.add(Tally.STORED, sectors)
            scope.add(Tally.REQUEST, lines)
            scope.trip.in_flight = 0
            return
        scope.trip.touched[memory] += scope.runs * sectors
        for step in range(0, length, SECTOR):
            first = np.where(addresses < 0, -1, (addresses + step) // SECTOR)
            scope.trip.sectors[memory].append(first.reshape(*first.shape[:2], -1))

    def _look_up(self, addresses: Array, count: float, scope: _Scope) -> tuple[Array, Array]:
        sectors, lines = (x.sum((1, 2)) * count for x in accesses.sectors_and_lines(addresses))
        scope.add(Tally.LINE, lines)
        return sectors, lines

    def _copy(self, copy: ir.AsyncCopy, scope: _Scope) -> None:
        moved = copy.transfer
        length = moved.count * moved.source.dtype.bytes
        start = self._addresses(moved.source, moved.start, moved.count, scope.mask)
        to = self._addresses(moved.destination, moved.to, moved.count, scope.mask)
        scope.issue(Tally.ACCESS, 1)
        scope.issue(Tally.INTEGER, 1)
        scope.add(Tally.WAVEFRONT, accesses.wavefronts(to[0], length, self._chip.banks).sum((1, 2)))
        sectors, lines = self._look_up(start[0], 1, scope)
        if length == WIDEST:  # which goes past the first cache
            scope.add(Tally.MISS, sectors)
            scope.add(Tally.REQUEST, lines)
        else:
            scope.trip.sectors[moved.source].append((start // SECTOR).reshape(*start.shape[:2], -1))


_UPDATES = ir.Atomic, ir.Arrive
