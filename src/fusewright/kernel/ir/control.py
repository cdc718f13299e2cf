"""Branches and loops, and the order among threads and launches."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum

from fusewright.kernel.ir.values import Body, Register, Ssa, Statement


@dataclass(frozen=True, eq=False)
class If(Statement):
    condition: Ssa
    then: Body
    otherwise: Body


@dataclass(frozen=True, eq=False)
class For(Statement):
    """Counts from `start` while below `stop`. The bounds may differ between threads."""

    counter: Ssa
    start: Ssa
    stop: Ssa
    step: int
    unroll: int  # how many iterations to unroll; 1 forbids it
    body: Body


@dataclass(frozen=True, eq=False)
class While(Statement):
    """Runs `body` for as long as the scalar bool `going` is true, which it reads before each trip.

    The number of trips may differ between threads.
    """

    going: Register
    body: Body


Loop = For | While


@dataclass(frozen=True, eq=False)
class WarpRole:
    """What some warps do. Inside it, threads are numbered from its first."""

    warps: int
    body: Body
    registers: int = 0  # that each thread has from here on, or 0 for as many as it started with


@dataclass(frozen=True, eq=False)
class Roles(Statement):
    """The whole block comes here, and each role takes the next so many of its warps.

    If they have `registers`, each is whole warpgroups, and together they ask for no more than the
    kernel's `most_registers` for each thread. It is in no loop and in no other role.
    """

    roles: tuple[WarpRole, ...]

    @property
    def members(self) -> dict[WarpRole, range]:
        """The warps of each."""
        ends = itertools.accumulate(role.warps for role in self.roles)
        return {r: range(end - r.warps, end) for r, end in zip(self.roles, ends, strict=True)}


@dataclass(frozen=True, eq=False)
class Barrier(Statement):
    """Every thread of the block, or of the warp, waits here; it orders their memory accesses.

    Inside a role, the role stands for the block.
    """

    warp_only: bool


@dataclass(frozen=True, eq=False)
class NamedBarrier(Statement):
    """A whole warp counts itself in at a barrier, which opens once it has `warps`, of any roles.

    One that `waits` stays until then, and sees what all of them did before. The int32 `number`
    counts from 0, and the lanes agree on it.
    """

    number: Ssa
    warps: int
    waits: bool


class Crossing(Enum):
    """What may still move across a scheduling barrier. A chip may let less through."""

    NOTHING = "nothing"
    ARITHMETIC = "arithmetic"  # matrix instructions are not included
    MEMORY = "memory"  # loads and stores, global and shared


@dataclass(frozen=True, eq=False)
class SchedulingBarrier(Statement):
    """Hints that the compiler moves no instruction across it, but those of `crossing`."""

    crossing: Crossing
    finished: tuple[Ssa, ...] = ()  # computed before it, however late their first use is


@dataclass(frozen=True, eq=False)
class GridDependencyWait(Statement):
    """Waits until the launch before this one has finished, and its stores are visible.

    A kernel that has one is started early, by programmatic dependent launch.
    """


@dataclass(frozen=True, eq=False)
class LaunchDependents(Statement):
    """The next launch may start once every block has come here or finished."""


def bodies(statement: Statement) -> tuple[Body, ...]:
    if isinstance(statement, If):
        return statement.then, statement.otherwise
    if isinstance(statement, Roles):
        return tuple(role.body for role in statement.roles)
    return (statement.body,) if isinstance(statement, Loop) else ()


def walk(body: Sequence[Statement]) -> Iterator[Statement]:
    """Every statement, nested ones too, in source order."""
    for statement in body:
        yield statement
        for inner in bodies(statement):
            yield from walk(inner)
