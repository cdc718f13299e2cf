"""A team: the threads that share one loop's iterations, and how they combine their results."""

from __future__ import annotations

from dataclasses import dataclass

from fusewright import language as lang
from fusewright.core.extents import larger
from fusewright.core.index import Index
from fusewright.core.scalar import Op
from fusewright.schedule.vectors import vector_index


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
    striped: bool = False

    @staticmethod
    def of(
        thread: Index, size: int, *, interleaved: bool = False, width: int | None = None
    ) -> Team:
        teams = (thread.bounds[1] + 1) // size
        if interleaved:
            return Team(size, thread // teams, teams, thread % teams, True, width)
        return Team(size, thread % size, teams, thread // size, False, width)

    def vector(self, number: Index, width: int, count: int) -> Index:
        """The places in one of `count` vectors. Lanes read striped ones side by side."""
        element = vector_index(width)
        # With no whole vector nothing is read, but a stride of 0 would be assumed away.
        return number + element * larger(count, 1) if self.striped else number * width + element

    def combine(self, op: Op, value: lang.Value) -> lang.Value:
        """Every thread of the block takes part, and all of a team get the same bits."""
        return lang.block_reduce(
            op, value, self.size, interleaved=self.interleaved, elementwise=True
        )


SOLO = Team(1, Index.of(0))
