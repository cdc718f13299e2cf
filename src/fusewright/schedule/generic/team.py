"""A team: the threads that share one loop's iterations, and how they combine their results."""

from __future__ import annotations

from dataclasses import dataclass

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.index import Index
from fusewright.core.scalar import Op
from fusewright.schedule.emitter import Emitter


@dataclass(frozen=True)
class Team:
    """A block has `teams` teams of `size` threads, and this thread is `rank` in team `number`.

    A team's threads are neighbours, unless `interleaved` makes those of one rank neighbours.
    """

    size: int
    rank: Index
    teams: int = 1
    number: Index = Index((), 0)  # noqa: RUF009
    interleaved: bool = False
    width: int | None = None  # steps that a thread takes at once; by default, what loads suit

    @staticmethod
    def of(
        thread: Index, size: int, *, interleaved: bool = False, width: int | None = None
    ) -> Team:
        teams = (thread.bounds[1] + 1) // size
        if interleaved:
            return Team(size, thread // teams, teams, thread % teams, True, width)
        return Team(size, thread % size, teams, thread // size, False, width)

    def combine(self, emitter: Emitter, op: Op, value: lang.Value) -> lang.Value:
        """Every thread of the block takes part, and all of a team get the same bits."""
        lanes = 1 if self.interleaved else min(self.size, emitter.chip.lanes)
        if lanes > 1:
            value = lang.join([lang.lane_reduce(op, value[n], lanes) for n in range(value.width)])
        parts, width = self.size // lanes, value.width
        if parts == 1:
            return value
        # 8- and 16-bit values widen, so that neighbours do not share a bank.
        dtype = value.dtype if value.dtype.bytes >= 4 else DType.I32
        board = emitter.board(dtype, parts * self.teams * width)
        across, down = (1, self.teams) if self.interleaved else (parts, 1)

        def place(part: Index | int) -> Index:
            return (self.number * across + Index.of(part) * down) * width

        with emitter.when(emitter.below(self.rank % lanes, 1)):
            at = emitter.index(place(self.rank // lanes))
            board.store(at, value.to(dtype), alignment=width & -width)
        if down == width == 1:
            return lang.fold(op, emitter.load(board, place(0), parts)).to(value.dtype)
        total = emitter.load(board, place(0), width)
        for part in range(1, parts):
            total = lang.compute(op, total, emitter.load(board, place(part), width))
        return total.to(value.dtype)


SOLO = Team(1, Index.of(0))
