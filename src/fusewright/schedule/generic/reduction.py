"""The reduction schedule: a team of threads runs a row's loops, and then writes its columns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.extents import choosing, divides, greatest, is_dynamic
from fusewright.core.index import Axis, Index
from fusewright.core.scalar import identity
from fusewright.core.strides import clamped
from fusewright.fusion import expr as e
from fusewright.fusion.buffer import Role
from fusewright.fusion.nest import Nest
from fusewright.fusion.reciprocals import with_reciprocals
from fusewright.fusion.splitting import point_at, position_of, size_of
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.frame import Own
from fusewright.schedule.generic.team import SOLO, Team
from fusewright.schedule.loops import WRITTEN_OUT, accumulate, evaluate, hoist, run_loops
from fusewright.schedule.spans import ceiling
from fusewright.schedule.vectors import vector_at, vector_index


@dataclass(frozen=True)
class Reduction:
    """Binds rows to (block, repeat, team, register), and loops to (step, split, team, width)."""

    team: int  # threads for each row
    teams: int  # in a block
    width: int  # steps of a loop, or columns, that a thread takes at once
    registers: int = 1  # neighbouring rows for each team
    interleaved: bool = False  # rows lie side by side in memory, so they form a vector
    repeats: int = 1  # groups of rows that a block takes in turn
    splits: int = 1  # blocks that share a row's longest loops, if it has no columns
    column_blocks: int = 1  # blocks that share a row's columns, and each repeat its loops
    striped: bool = False  # rows are not aligned, so neighbouring elements go to other threads
    online: Nest | None = field(default=None, repr=False)  # the nest, with one pass fewer

    @property
    def threads(self) -> int:
        return self.team * self.teams

    def blocks(self, nest: Nest) -> int:
        groups = self._groups(nest.rows)
        return ceiling(groups, self.teams * self.repeats) * self.splits * self.column_blocks

    def _groups(self, rows: Sequence[Axis]) -> int:
        """Only a vector of rows may be ragged."""
        return size_of(rows[:-1]) * ceiling(rows[-1].size, self.registers) if rows else 1

    def _points(self, rows: Sequence[Axis], group: Index) -> list[dict[Axis, Index]]:
        if not rows or divides(self.registers, rows[-1].size):
            within = [vector_index(self.registers)] if self.interleaved else range(self.registers)
            return [point_at(group * self.registers + each, rows) for each in within]
        *outer, last = rows
        in_line = ceiling(last.size, self.registers)
        along = vector_at(group % in_line * self.registers, self.registers, last.size)
        return [point_at(group // in_line, outer) | {last: along}]

    def emit(self, nest: Nest, emitter: Emitter) -> None:
        nest = self.online or nest
        nest = with_reciprocals(nest) if emitter.chip.lanes > 1 else nest
        emitter.frame.wait()
        block = emitter.bind("block", lang.block(), self.blocks(nest))
        thread = emitter.thread
        team = Team.of(thread, self.team, interleaved=self.interleaved, width=self.width)
        team = replace(team, striped=self.striped)
        sharing, groups = self.splits * self.column_blocks, self._groups(nest.rows)
        repeat = emitter.axis("repeat", self.repeats)
        group = (block // sharing * self.repeats + repeat.index) * self.teams + team.number

        # Teams past the end repeat a row, since they must keep step, and store nothing.
        points = self._points(nest.rows, clamped(group, groups))
        values = [e.substitute(nest.value, point) for point in points]
        places = [position_of(nest.axes).substitute(point) for point in points]
        if self.repeats > 1:
            hoist(emitter, values, team)
        with emitter.loop(repeat):
            stores = emitter.below(group, groups)
            if self.splits > 1:
                self._emit_split(emitter, team, block, values, places, stores)
                return
            run_loops(emitter, values, team)
            with emitter.when(stores):
                self._emit_columns(nest, emitter, team, block % sharing, values, places)

    def _emit_columns(
        self,
        nest: Nest,
        emitter: Emitter,
        team: Team,
        part: Index,
        values: Sequence[e.Expr],
        places: Sequence[Index],
    ) -> None:
        columns = size_of(nest.columns)
        width = 1 if self.interleaved else min(self.width, greatest(columns))
        vectors, tail = divmod(columns, width)
        writers, writer = team.size * self.column_blocks, part * team.size + team.rank
        rounds, left_over = divmod(vectors, writers)

        def write(number: Index) -> None:
            write_at(team.vector(number, width, vectors))

        def write_tail(count: int) -> None:
            write_at(vector_at(Index.of(vectors * width), count, columns))

        def write_at(column: Index) -> None:
            point = point_at(column, nest.columns)
            for value, place in zip(values, places, strict=True):
                placed = e.substitute(value, point)
                evaluate(emitter, placed)
                emitter.store(place.substitute(point), placed)

        if nest.columns:
            hoist(emitter, values)
        if is_dynamic(size_of(nest.columns[1:])):  # no vector may straddle a run-time extent's end
            inner = next(
                n for n in reversed(range(len(nest.columns))) if nest.columns[n].extent.terms
            )
            line = size_of(nest.columns[inner:])
            in_line = ceiling(line, width)
            with _shares(emitter, columns // line * in_line, writers, writer) as number:
                along = vector_at(number % in_line * width, width, line)
                write_at(number // in_line * line + along)
            return
        if is_dynamic(columns):
            with _shares(emitter, vectors, writers, writer) as number:
                write(number)
            if greatest(tail):
                with emitter.when(emitter.below(writer, 1), emitter.below(-Index.of(tail), 0)):
                    write_tail(width)
            return
        if rounds <= WRITTEN_OUT:
            for done in range(rounds):
                write(writer + done * writers)
        else:
            step = emitter.axis("step", rounds)
            with emitter.loop(step, unroll=2 if emitter.chip.lanes > 1 else 1):
                write(step.index * writers + writer)
        if left_over:
            with emitter.when(emitter.below(writer, left_over)):
                write(writer % left_over + rounds * writers)
        if tail:
            with emitter.when(emitter.below(writer, 1)):
                write_tail(tail)

    def _emit_split(
        self,
        emitter: Emitter,
        team: Team,
        block: Index,
        values: Sequence[e.Expr],
        places: Sequence[Index],
        stores: lang.Value | bool,
    ) -> None:
        """Each block stores its partial results, and the last to do so adds them all in order."""
        loops = longest_loops(values)
        run_loops(emitter, [loop.body for loop in loops], team)
        row_blocks, split = self.blocks(emitter.frame.nest) // self.splits, block % self.splits
        if emitter.chip.lanes == 1 and divides(self.splits, loops[0].axis.size):
            totals = accumulate(emitter, [_run(loop, split, self.splits) for loop in loops], team)
        else:
            everyone = replace(
                team, size=team.size * self.splits, rank=split * team.size + team.rank
            )
            totals = accumulate(emitter, loops, everyone)
        partials = [total.combined(SOLO) for total in totals]

        def slot(split: Index, width: int) -> Index:
            return ((block // self.splits * self.splits + split) * team.teams + team.number) * width

        stored = []
        for number, (loop, partial) in enumerate(zip(loops, partials, strict=True)):
            size = row_blocks * self.splits * team.teams * partial.width
            array = emitter.frame.array(Own(Role.TEMPORARY, f"split{number}", partial.dtype, size))
            total = team.combine(loop.op, partial)
            with emitter.when(emitter.below(team.rank, 1)):
                array.store(emitter.index(slot(split, total.width)), total)
            stored.append(array)

        counters = emitter.frame.array(Own(Role.COUNTER, "arrived", DType.U32, row_blocks))
        verdict = lang.shared("is_last", DType.I32, 1)
        lang.barrier()
        with emitter.when(lang.thread().eq(0)):
            is_last = counters.arrive(emitter.index(block // self.splits), self.splits)
            verdict.store(0, is_last.to(DType.I32))
        with emitter.when(verdict.load(0).eq(1)):
            for loop, array, partial in zip(loops, stored, partials, strict=True):
                blank = lang.spread(identity(loop.op, array.dtype), array.dtype, partial.width)
                running = lang.Variable(blank)
                step = emitter.axis("step", ceiling(self.splits, team.size))
                with emitter.loop(step, unroll=4):
                    other = step.index * team.size + team.rank
                    at = slot(other % self.splits, partial.width)
                    part = emitter.load(array, at, partial.width, cache=lang.Cache.COHERENT)
                    part = lang.select(emitter.below(other, self.splits), part, blank)
                    running.set(lang.compute(loop.op, running.get(), part))
                emitter.known[loop] = team.combine(loop.op, running.get())
            with emitter.when(lang.all_of(stores, emitter.below(team.rank, 1))):
                for value, place in zip(values, places, strict=True):
                    evaluate(emitter, value)
                    emitter.store(place, value)


@contextmanager
def _shares(emitter: Emitter, count: int, takers: int, taker: Index) -> Iterator[Index]:
    """A loop over one taker's share of the numbers below a run-time extent."""
    step = emitter.axis("step", ceiling(count, takers))
    with emitter.loop(step, emitter.index((count + takers - 1 - taker) // takers)):
        yield emitter.bind("vector", emitter.index(step.index * takers + taker), count)


def rereads(loop: e.Loop) -> bool:
    """Whether a loop is a further pass over a row, which needs an earlier one's result."""
    return any(isinstance(node, e.Loop) and node.free == loop.free for node in e.walk(loop.body))


@choosing()
def longest_loops(values: Sequence[e.Expr]) -> list[e.Fold]:
    """The longest reductions, if blocks can share them: nothing else that is long needs them."""
    loops = [node for node in e.walk(*values) if isinstance(node, e.Loop)]
    extent = max(loop.axis.size for loop in loops)
    longest = [loop for loop in loops if loop.axis.size == extent]
    inside = set(e.walk(*(loop.body for loop in loops)))
    sums = [loop for loop in longest if isinstance(loop, e.Fold) and loop not in inside]
    return sums if len(sums) == len(longest) else []


def _run(loop: e.Fold, number: Index, runs: int) -> e.Fold:
    """One of several consecutive runs of a reduction, which a core can stream through."""
    axis = e.fresh_axis(loop.axis.size // runs, loop.free | number.free)
    return e.Fold(loop.dtype, axis, loop.at(number * axis.size + axis.index), 0, loop.op)
