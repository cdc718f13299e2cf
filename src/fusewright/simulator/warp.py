"""Interprets a kernel for one warp of each block in a batch, as a coroutine."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.core.scalar import evaluate
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.kernel.uses import uses_of
from fusewright.simulator import atomics, collectives, copies, wgmma
from fusewright.simulator.batch import Batch
from fusewright.simulator.convergence import Visit
from fusewright.simulator.flights import Flights
from fusewright.simulator.named import Round
from fusewright.simulator.registers import RegisterFile
from fusewright.simulator.threads import Threads

_MOST_TRIPS = 100_000  # of a While
_BY_WHOLE_WARPS = (
    *(ir.Barrier, ir.LaneRead, ir.LaneReduce, ir.Mma, ir.ScaledMma, ir.LoadMatrices),
    *(ir.TensorCopy, ir.AwaitTensorCopies, ir.WgmmaBatch, ir.AwaitWgmma),
    *(ir.Roles, ir.NamedBarrier, ir.LoadTransposed),
)


@dataclass(frozen=True)
class AtMbarrier:
    statement: ir.AwaitMbarrier
    threads: Threads
    slots: Array
    needed: Array  # how many phases each thread's slot must have had


@dataclass(frozen=True)
class AtBarrier:
    visit: Visit
    warps: range  # the block's, or a role's


@dataclass(frozen=True)
class AtNamedBarrier:
    statement: ir.NamedBarrier
    threads: Threads
    rounds: list[Round]


Wait = AtBarrier | AtMbarrier | AtNamedBarrier


class Warp:
    def __init__(self, batch: Batch, number: int) -> None:
        self._batch, self._launch = batch, batch.launch
        numbering = batch.launch.ordering.numbering
        self._lanes, self._fellows = numbering.lanes, range(numbering.warps)
        positions = number * self._lanes + np.arange(self._lanes, dtype=np.int32)
        self._positions = {
            ir.Coordinate.THREAD: positions.reshape(1, -1, 1),
            ir.Coordinate.BLOCK: np.array(batch.blocks, np.int32).reshape(-1, 1, 1),
        }
        self._exists = positions[None] < batch.launch.kernel.threads
        grid = numbering.ids(batch.blocks, number)
        self._all = Threads(numbering, number, grid, None if self._exists.all() else self._exists)
        self._values: dict[ir.Ssa, Array] = {}
        self._registers = RegisterFile()
        self._copies, self._boxes = Flights("asynchronous copy"), Flights("asynchronous copy")
        self._products = Flights("wgmma")
        # The threads that have yet to pass GridDependencyWait.
        self._early = self._all if batch.launch.survey.wait else None

    def run(self) -> Iterator[Wait]:
        """Yields at a barrier, and at an mbarrier that has not completed."""
        yield from self._run(self._launch.kernel.body, self._all)
        for flights in (self._copies, self._boxes, self._products):
            flights.check_finished()
        if self._early and (wait := self._launch.survey.wait):
            thread = self._early.describe()
            raise KernelError(f"{thread} ends without passing GridDependencyWait at {wait.line}")

    def _run(self, body: ir.Body, threads: Threads) -> Iterator[Wait]:
        values, dying = self._values, self._launch.survey.dying
        for statement in body:
            if threads.mask is not None:
                self._check_whole(statement, threads)
            if self._early:
                self._check_early(statement, threads, self._early)
            match statement:
                case ir.Producer():
                    values[statement.result] = self._define(statement, threads)
                case ir.If():
                    condition = values[statement.condition][..., 0]
                    if taken := threads.where(condition):
                        yield from self._run(statement.then, taken)
                    if statement.otherwise and (others := threads.where(~condition)):
                        yield from self._run(statement.otherwise, others)
                case ir.For():
                    yield from self._loop(statement, threads)
                case ir.While():
                    yield from self._repeat(statement, threads)
                case ir.Barrier(warp_only=True):
                    self._batch.pass_barrier(threads, warp_only=True)
                case ir.Barrier():
                    yield AtBarrier(Visit("Barrier", statement, threads), self._fellows)
                case ir.NamedBarrier():
                    rounds = self._batch.named.arrive(threads, statement, values[statement.number])
                    if statement.waits:
                        yield AtNamedBarrier(statement, threads, rounds)
                        self._batch.named.leave(threads, rounds)
                case ir.Roles():
                    yield from self._take_role(statement, threads)
                case ir.AwaitMbarrier():
                    yield from self._await(statement, threads)
                case _:
                    self._act(statement, threads)
            for value in dying.get(statement, ()):
                del values[value]

    def _take_role(self, fork: ir.Roles, threads: Threads) -> Iterator[Wait]:
        outside = self._fellows, self._positions[ir.Coordinate.THREAD]
        for role, warps in fork.members.items():
            if threads.warp in warps:
                self._fellows = warps
                self._positions[ir.Coordinate.THREAD] = outside[1] - warps.start * self._lanes
                yield from self._run(role.body, threads)
        self._fellows, self._positions[ir.Coordinate.THREAD] = outside

    def _loop(self, loop: ir.For, threads: Threads) -> Iterator[Wait]:
        counter, stop = (self._values[end].astype(np.int64) for end in (loop.start, loop.stop))
        while going := threads.where((counter < stop)[..., 0]):
            self._values[loop.counter] = counter.astype(loop.counter.type.dtype.numpy)
            yield from self._run(loop.body, going)
            counter = counter + loop.step

    def _repeat(self, loop: ir.While, threads: Threads) -> Iterator[Wait]:
        for _ in range(_MOST_TRIPS):
            going = threads.where(self._registers.get(threads, loop.going, loop.line)[..., 0])
            if going is None:
                return
            threads = going
            yield from self._run(loop.body, threads)
        raise KernelError(
            f"the loop at {loop.line} has not ended after {_MOST_TRIPS:,} trips in "
            f"{threads.describe()}; it may not wait for another thread"
        )

    def _print(self, statement: ir.Print, threads: Threads) -> None:
        text = re.sub("%(%|ll)", lambda found: found[0].removesuffix("ll"), statement.format)
        columns = [threads.select(self._values[each])[:, 0].tolist() for each in statement.values]
        for row in range(threads.ids.size):
            print(text % tuple(column[row] for column in columns), end="")

    def _await(self, wait: ir.AwaitMbarrier, threads: Threads) -> Iterator[Wait]:
        phases = self._batch.phases
        slots = self._batch.use_mbarrier(threads, wait, self._values[wait.slot])
        needed = phases.needed(threads, slots, self._values[wait.phase], wait.line)
        if (phases.started[slots] < needed).any():
            yield AtMbarrier(wait, threads, slots, needed)
        phases.end_wait(threads, slots, needed, wait.line)

    def _define(self, statement: ir.Producer, threads: Threads) -> Array:
        values, dtype = self._values, statement.result.type.dtype
        match statement:
            case ir.Compute():
                return evaluate(statement.op, [values[each] for each in statement.operands], dtype)
            case ir.Literal():
                return np.array(statement.elements, dtype.numpy).reshape(1, 1, -1)
            case ir.Permute():
                return _permute([values[each] for each in statement.sources], statement.picks)
            case ir.Load(memory=memory, offset=offset, mask=ir.Ssa() as mask):
                storage = self._batch.storage(memory)
                return storage.load_masked(threads, statement, values[offset], values[mask])
            case ir.Load(memory=memory, offset=offset):
                return self._batch.storage(memory).load(threads, statement, values[offset])
            case ir.Get(variable=variable):
                self._products.check_idle(threads, variable, "read", statement.line)
                return self._registers.get(threads, variable, statement.line)
            case ir.MergeBits(word=word, mask=mask, fill=fill):
                return np.asarray(values[word] & np.uint32(mask) ^ np.uint32(fill))
            case ir.Dot2(a=a, b=b, c=c):
                return collectives.dot2(values[a], values[b], values[c])
            case ir.IntegerDot(a=a, b=b, c=c):
                return collectives.integer_dot(values[a], values[b], values[c])
            case ir.Position(place=place):
                return self._positions[place]
            case ir.Argument(scalar=scalar):
                return np.full((1, 1, 1), self._launch.scalars[scalar], dtype.numpy)
            case ir.Atomic(memory=memory):
                return atomics.update(self._batch.storage(memory), threads, statement, values)
            case ir.Arrive(offset=offset):
                return self._batch.arrive(threads, statement, values[offset])
            case ir.Mma(atom=atom, a=a, b=b, c=c):
                for operand, layout in ((a, atom.a), (b, atom.b)):
                    unlike = collectives.unlike_copies(values[operand], layout, self._lanes)
                    if unlike is not None and (odd := threads.where(unlike)):
                        raise KernelError(
                            f"{odd.describe()} at {statement.line} differs from another lane in "
                            f"an element that {atom.name} needs in both"
                        )
                return collectives.mma(atom, values[a], values[b], values[c], self._lanes)
            case ir.ScaledMma():
                return collectives.scaled_mma(statement, values, self._lanes)
            case ir.LoadMatrices(offset=offset):
                return self._batch.load_matrices(threads, statement, values[offset])
            case ir.LoadTransposed(offset=offset):
                return self._batch.load_transposed(threads, statement, values[offset])
            case ir.LaneReduce(op=op, value=value, lanes=group):
                return collectives.lane_reduce(op, values[value], dtype, group, self._lanes)
            case ir.LaneRead(value=value, lane=lane):
                named = values[lane]
                if astray := threads.where(((named < 0) | (named >= self._lanes))[..., 0]):
                    raise KernelError(
                        f"{astray.describe()} at {statement.line} reads from a lane outside its "
                        f"warp of {self._lanes}"
                    )
                return collectives.lane_read(values[value], named)
        raise NotImplementedError(type(statement).__name__)

    def _act(self, statement: ir.Statement, threads: Threads) -> None:
        batch, values = self._batch, self._values
        match statement:
            case ir.Set(variable=variable, value=value):
                self._products.check_idle(threads, variable, "set", statement.line)
                self._registers.set(threads, variable, values[value])
            case ir.Store(memory=memory, offset=offset, value=value, mask=ir.Ssa() as mask):
                given = values[offset], values[value], values[mask]
                batch.storage(memory).store_masked(threads, statement, *given)
            case ir.Store(memory=memory, offset=offset, value=value):
                batch.storage(memory).store(threads, statement, values[offset], values[value])
            case ir.InitMbarrier(slot=slot):
                slots = batch.use_mbarrier(threads, statement, values[slot])
                batch.phases.initialise(threads, slots, statement.line)
            case ir.BulkCopy():
                copies.bulk_copy(batch, threads, statement, values)
            case ir.ArriveMbarrier(slot=slot):
                copies.arrive(batch, threads, statement, values[slot], self._copies)
            case ir.AsyncCopy():
                incoming = copies.thread_copy(batch, threads, statement, values)
                self._copies.start(threads, statement.line, incoming)
            case ir.CommitCopies():
                self._copies.commit(threads)
            case ir.AwaitCopies(pending=pending):
                self._copies.wait(threads, pending, statement.line)
            case ir.TensorCopy():  # each is a batch of its own, of lane 0's
                end = copies.tensor_copy(batch, threads, statement, values)
                self._boxes.start(threads.only([0]), statement.line, end)
                self._boxes.commit(threads.only([0]))
            case ir.AwaitTensorCopies(pending=pending):
                self._boxes.wait(threads.only([0]), pending, statement.line)
            case ir.WgmmaBatch():
                wgmma.start(batch, threads, statement, values, self._registers, self._products)
            case ir.AwaitWgmma(pending=pending):
                self._products.wait(threads, pending, statement.line)
            case ir.GridDependencyWait():
                self._early = self._early and self._early.where(~threads.active)
            case ir.Print():
                self._print(statement, threads)
            case ir.Prefetch() | ir.LaunchDependents() | ir.SchedulingBarrier():
                pass
            case _:
                raise NotImplementedError(type(statement).__name__)

    def _check_early(self, statement: ir.Statement, threads: Threads, early: Threads) -> None:
        """Notes what is read before GridDependencyWait, and refuses what is written."""
        for memory, kind, _, _ in uses_of(statement):
            users = threads.where(early.active)
            if users and isinstance(statement, ir.AsyncCopy):
                users = copies.threads_that_read(users, statement, self._values)
            if not (users and isinstance(memory, ir.Parameter)):
                continue
            if not kind.writes:
                self._launch.early_reads.add(memory)
            elif memory.access is not ir.Access.FLAG:
                raise KernelError(
                    f"{memory.name} is written by {users.describe()} at {statement.line} before "
                    "GridDependencyWait"
                )

    def _check_whole(self, statement: ir.Statement, threads: Threads) -> None:
        """In each block, all the lanes that a statement needs take part, or none does."""
        in_order = isinstance(statement, ir.AsyncCopy) and statement.in_order
        as_one = isinstance(statement, ir.ArriveMbarrier) and statement.by is ir.ArrivalKind.WARP
        if in_order or as_one or isinstance(statement, _BY_WHOLE_WARPS):
            needed = self._exists if isinstance(statement, ir.Barrier) else True
            absent = threads.active.any(axis=1, keepdims=True) & needed & ~threads.active
            if absent.any():
                visit = Visit(type(statement).__name__, statement, threads)
                raise visit.absence(threads.grid[absent][0])


def _permute(sources: Sequence[Array], picks: tuple[int, ...]) -> Array:
    if len(sources) == 1:
        joined = sources[0]
    else:
        shape = [max(source.shape[axis] for source in sources) for axis in (0, 1)]
        joined = np.empty((*shape, sum(source.shape[2] for source in sources)), sources[0].dtype)
        start = 0
        for source in sources:
            joined[..., start : start + source.shape[2]] = source
            start += source.shape[2]
    first, count = picks[0], len(picks)
    if picks == tuple(range(first, first + count)):
        return joined[..., first : first + count]
    return joined.take(picks, axis=2)
