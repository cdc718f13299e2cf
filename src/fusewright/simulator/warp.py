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
from fusewright.simulator import atomics, collectives, copies
from fusewright.simulator.batch import Batch
from fusewright.simulator.registers import RegisterFile
from fusewright.simulator.tensor_copies import TensorCopies
from fusewright.simulator.threads import Threads
from fusewright.simulator.wgmma import WgmmaQueue

_MOST_TRIPS = 100_000  # of a While


@dataclass(frozen=True)
class AtBarrier:
    statement: ir.Barrier
    threads: Threads


@dataclass(frozen=True)
class AtMbarrier:
    statement: ir.AwaitMbarrier
    threads: Threads
    slots: Array
    needed: Array  # how many copies each thread's slot must have started


Wait = AtBarrier | AtMbarrier


class Warp:
    def __init__(self, batch: Batch, number: int) -> None:
        self._batch, self._launch = batch, batch.launch
        self._numbering = batch.launch.ordering.numbering
        self._lanes = self._numbering.lanes
        positions = number * self._lanes + np.arange(self._lanes, dtype=np.int32)
        self._positions = {
            ir.Coordinate.THREAD: positions.reshape(1, -1, 1),
            ir.Coordinate.BLOCK: np.array(batch.blocks, np.int32).reshape(-1, 1, 1),
        }
        self._exists = positions[None] < batch.launch.kernel.threads
        grid = self._numbering.ids(batch.blocks, number)
        self._all = Threads(number, grid, None if self._exists.all() else self._exists)
        self._values: dict[ir.Ssa, Array] = {}
        self._registers = RegisterFile(self._numbering)
        self._products = WgmmaQueue(batch, self._registers)
        self._copies = copies.AsyncCopies(batch)
        self._tensor_copies = TensorCopies(batch)
        # The threads that have yet to pass GridDependencyWait.
        self._early = self._all if batch.launch.survey.wait else None

    def run(self) -> Iterator[Wait]:
        """Yields at a block's barrier, and at an mbarrier that has not completed."""
        yield from self._run(self._launch.kernel.body, self._all)
        self._copies.check_finished()
        self._tensor_copies.check_finished()
        self._products.check_finished()
        if self._early and (wait := self._launch.survey.wait):
            thread = self._numbering.describe(self._early.ids[0])
            raise KernelError(f"{thread} ends without passing GridDependencyWait at {wait.line}")

    def _run(self, body: ir.Body, threads: Threads) -> Iterator[Wait]:
        values, dying = self._values, self._launch.survey.dying
        for statement in body:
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
                case ir.Barrier():
                    self._require_whole(threads, self._exists, statement)
                    if statement.warp_only:
                        self._batch.pass_barrier(threads, warp_only=True)
                    else:
                        yield AtBarrier(statement, threads)
                case ir.AwaitMbarrier():
                    yield from self._await(statement, threads)
                case _:
                    self._act(statement, threads)
            for value in dying.get(statement, ()):
                del values[value]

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
            f"{self._numbering.describe(threads.ids[0])}; it may not wait for another thread"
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
            case ir.Load():
                self._note_read(statement.memory, threads)
                return self._batch.load(threads, statement, values[statement.offset])
            case ir.Get(variable=variable):
                self._products.check_idle(threads, variable, "read", statement.line)
                return self._registers.get(threads, variable, statement.line)
            case ir.MergeBits(word=word, mask=mask, fill=fill):
                return np.asarray(values[word] & np.uint32(mask) ^ np.uint32(fill))
            case ir.Dot2(a=a, b=b, c=c):
                return collectives.dot2(values[a], values[b], values[c])
            case ir.Position(place=place):
                return self._positions[place]
            case ir.Argument(scalar=scalar):
                return np.full((1, 1, 1), self._launch.scalars[scalar], dtype.numpy)
            case ir.Atomic(memory=memory):
                self._check_may_store(memory, threads, statement.line)
                return atomics.update(self._batch.storage(memory), threads, statement, values)
            case ir.Arrive(counters=counters, offset=offset):
                self._check_may_store(counters, threads, statement.line)
                return self._batch.arrive(threads, statement, values[offset])
        return self._define_together(statement, threads)

    def _define_together(self, statement: ir.Producer, threads: Threads) -> Array:
        values, dtype = self._values, statement.result.type.dtype
        self._require_whole(threads, np.ones_like(self._exists), statement)
        match statement:
            case ir.Mma(atom=atom, a=a, b=b, c=c):
                for operand, layout in ((a, atom.a), (b, atom.b)):
                    unlike = collectives.unlike_copies(values[operand], layout, self._lanes)
                    if unlike is not None and (thread := threads.first(unlike)) is not None:
                        raise KernelError(
                            f"{self._numbering.describe(thread)} at {statement.line} differs from "
                            f"another lane in an element that {atom.name} needs in both"
                        )
                return collectives.mma(atom, values[a], values[b], values[c], self._lanes)
            case ir.ScaledMma():
                return collectives.scaled_mma(statement, values, self._lanes)
            case ir.LoadMatrices(offset=offset):
                return self._batch.load_matrices(threads, statement, values[offset])
            case ir.LaneReduce(op=op, value=value, lanes=group):
                return collectives.lane_reduce(op, values[value], dtype, group, self._lanes)
            case ir.LaneRead(value=value, lane=lane):
                named = values[lane]
                thread = threads.first(((named < 0) | (named >= self._lanes))[..., 0])
                if thread is not None:
                    raise KernelError(
                        f"{self._numbering.describe(thread)} at {statement.line} reads from a "
                        f"lane outside its warp of {self._lanes}"
                    )
                return collectives.lane_read(values[value], named)
        raise NotImplementedError(type(statement).__name__)

    def _act(self, statement: ir.Statement, threads: Threads) -> None:
        values = self._values
        match statement:
            case ir.Set(variable=variable, value=value):
                self._products.check_idle(threads, variable, "set", statement.line)
                self._registers.set(threads, variable, values[value])
            case ir.Store(memory=memory, offset=offset, value=value):
                self._check_may_store(memory, threads, statement.line)
                self._batch.store(threads, statement, values[offset], values[value])
            case ir.InitMbarrier(slot=slot):
                slots = self._batch.use_mbarrier(threads, statement, values[slot])
                self._batch.phases.initialise(threads, slots, statement.line)
            case ir.BulkCopy(transfers=transfers):
                for transfer in transfers:
                    self._note_read(transfer.source, threads)
                copies.bulk_copy(self._batch, threads, statement, values)
            case ir.AsyncCopy(transfer=transfer):
                if statement.in_order:
                    self._require_whole(threads, np.ones_like(self._exists), statement)
                if readers := copies.threads_that_read(threads, statement, values):
                    self._note_read(transfer.source, readers)
                self._copies.start(threads, statement, values)
            case ir.CommitCopies():
                self._copies.commit(threads)
            case ir.AwaitCopies():
                self._copies.wait(threads, statement)
            case ir.TensorCopy(transfer=transfer):
                self._require_whole(threads, np.ones_like(self._exists), statement)
                self._note_read(transfer.source, threads)
                self._tensor_copies.start_box(threads, statement, values)
            case ir.AwaitTensorCopies():
                self._require_whole(threads, np.ones_like(self._exists), statement)
                self._tensor_copies.wait_for_boxes(threads, statement)
            case ir.WgmmaBatch():
                self._require_whole(threads, np.ones_like(self._exists), statement)
                self._products.start(threads, statement, values)
            case ir.AwaitWgmma():
                self._require_whole(threads, np.ones_like(self._exists), statement)
                self._products.wait(threads, statement)
            case ir.GridDependencyWait():
                self._early = self._early and self._early.where(~threads.active)
            case ir.Print():
                self._print(statement, threads)
            case ir.Prefetch() | ir.LaunchDependents() | ir.SchedulingBarrier():
                pass
            case _:
                raise NotImplementedError(type(statement).__name__)

    def _first_early(self, threads: Threads) -> int | None:
        return None if self._early is None else threads.first(self._early.active)

    def _note_read(self, memory: ir.Memory, threads: Threads) -> None:
        if isinstance(memory, ir.Parameter) and self._first_early(threads) is not None:
            self._launch.early_reads.add(memory)

    def _check_may_store(self, memory: ir.Memory, threads: Threads, line: str) -> None:
        if not isinstance(memory, ir.Parameter) or memory.access is ir.Access.FLAG:
            return
        if (thread := self._first_early(threads)) is not None:
            who = self._numbering.describe(thread)
            raise KernelError(
                f"{memory.name} is written by {who} at {line} before GridDependencyWait"
            )

    def _require_whole(self, threads: Threads, whole: Array, statement: ir.Statement) -> None:
        """In each block, either every lane of `whole` is active or none is."""
        if threads.mask is None:
            return
        absent = threads.active.any(axis=1, keepdims=True) & whole & ~threads.active
        if absent.any():
            raise KernelError(
                f"the {type(statement).__name__} at {statement.line} is in divergent control flow: "
                f"{self._numbering.describe(threads.grid[absent][0])} does not take part"
            )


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
