"""Branches and loops, and the order among threads and launches."""

from __future__ import annotations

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
class Barrier(Statement):
    """Every thread of the block, or of the warp, waits here; it orders their memory accesses."""

    warp_only: bool


class Crossing(Enum):
    """What may still move across a scheduling barrier. A chip may let less through."""

    NOTHING = "nothing"
    ARITHMETIC = "arithmetic"  # matrix instructions are not included
    MEMORY = "memory"  # loads and stores, global and shared


@dataclass(frozen=True, eq=False)
class SchedulingBarrier(Statement):
    """Hints that the compiler moves no instruction across it, but those of `crossing`."""

    crossing: Crossing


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
    return (statement.body,) if isinstance(statement, Loop) else ()


def walk(body: Sequence[Statement]) -> Iterator[Statement]:
    """Every statement, nested ones too, in source order."""
    for statement in body:
        yield statement
        for inner in bodies(statement):
            yield from walk(inner)
