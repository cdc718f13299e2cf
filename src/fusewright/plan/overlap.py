"""Proves from the kernel IR that launches which overlap do not race.

A kernel with `GridDependencyWait` starts once the launch before it has passed `LaunchDependents`,
or has ended. If that launch releases after its own wait, all launches before it are complete by
then. If it releases before, only those are that were complete when it started. A collective
neither waits nor releases, so nothing overlaps it.

The proof is for the likely sizes. It holds for any arena that keeps live buffers apart.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fusewright.core.extents import likely
from fusewright.errors import KernelError
from fusewright.fusion.buffer import Buffer, Role
from fusewright.kernel import ir
from fusewright.kernel.uses import uses_of
from fusewright.plan.arena import Arena
from fusewright.plan.launches import Launch


@dataclass(frozen=True)
class _Prologue:
    """What a kernel does before it waits for its producer."""

    waits: bool = False
    releases: bool = False
    reads: frozenset[ir.Memory] = frozenset()


def is_dependent_launch(kernel: ir.Kernel) -> bool:
    return any(isinstance(statement, ir.GridDependencyWait) for statement in ir.walk(kernel.body))


def check_overlap(launches: Sequence[Launch], arena: Arena) -> None:
    """Raises KernelError if a launch may touch memory too early."""
    prologue_of, writers = functools.cache(_prologue), _Writers(arena)
    complete = 0  # how many launches have surely ended when this one starts
    for place, launch in enumerate(launches):
        prologues = [prologue_of(each.kernel) for each in launch.variants]  # a run takes any one
        if not any(each.waits for each in prologues):
            complete = place
        reads = {memory for each in prologues for memory in each.reads}
        bound = [
            pair
            for each in launch.variants
            for pair in zip(each.kernel.parameters, each.arguments, strict=True)
        ]
        for buffer in (buffer for parameter, buffer in bound if parameter in reads):
            early = f"launch {place} ({launch.kernel.name}) reads {buffer} before its wait"
            writer = writers.last_in_memory_of(buffer)
            if writer >= complete:
                name = launches[writer].kernel.name
                raise KernelError(f"{early}, while launch {writer} ({name}) may write there")
            if buffer.role in (Role.TEMPORARY, Role.OUTPUT) and buffer not in writers.of_buffer:
                raise KernelError(f"{early}, but no earlier launch writes it")
        for parameter, buffer in bound:
            if parameter.access in (ir.Access.WRITE, ir.Access.FLAG):
                writers.record(buffer, place)
        if not any(each.releases for each in prologues):
            complete = place


def _before_wait(body: ir.Body, name: str) -> tuple[list[ir.Statement], bool]:
    """All that may run before the wait, and whether there is one. Every path and role has it."""
    before: list[ir.Statement] = []
    for statement in body:
        inside = list(ir.walk([statement]))
        if not (waits := [each for each in inside if isinstance(each, ir.GridDependencyWait)]):
            before += inside
            continue
        if isinstance(statement, ir.If | ir.Roles):
            arms = [_before_wait(arm, name) for arm in ir.bodies(statement)]
            if all(has_wait for _, has_wait in arms):
                return [*before, *(each for early, _ in arms for each in early)], True
        if statement is not waits[0]:
            raise KernelError(f"{waits[0].line}: {name} must wait for its producer unconditionally")
        return before, True
    return before, False


def _prologue(kernel: ir.Kernel) -> _Prologue:
    before, waits = _before_wait(kernel.body, kernel.name)
    if not waits:
        return _Prologue()
    reads: set[ir.Memory] = set()
    for statement in before:
        for memory, kind, _, _ in uses_of(statement):
            if not kind.writes:
                reads.add(memory)
            elif isinstance(memory, ir.Parameter) and memory.access is not ir.Access.FLAG:
                raise KernelError(
                    f"{statement.line}: {kernel.name} stores to {memory.name} before its wait"
                )
    releases = any(isinstance(statement, ir.LaunchDependents) for statement in before)
    return _Prologue(True, releases, frozenset(reads))


class _Writers:
    """The last launch to write each buffer, and each stretch of the arena."""

    def __init__(self, arena: Arena) -> None:
        self.of_buffer: dict[Buffer, int] = {}
        spans = {
            buffer: (start, start + likely(buffer.bytes)) for buffer, start in arena.offsets.items()
        }
        edges = sorted({edge for span in spans.values() for edge in span})
        rank = {edge: place for place, edge in enumerate(edges)}
        last = np.full(len(edges), -1)
        self._stretches = {b: last[rank[start] : rank[stop]] for b, (start, stop) in spans.items()}

    def record(self, buffer: Buffer, place: int) -> None:
        self.of_buffer[buffer] = place
        if buffer in self._stretches:
            self._stretches[buffer].fill(place)

    def last_in_memory_of(self, buffer: Buffer) -> int:
        if buffer in self._stretches:
            return int(self._stretches[buffer].max(initial=-1))
        return self.of_buffer.get(buffer, -1)
