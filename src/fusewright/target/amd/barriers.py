"""Barriers, each waiting only for the memory that it has to order.

A full fence waits for every load in flight, which would undo all prefetching.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from fusewright.kernel import ir
from fusewright.target.amd import gcn
from fusewright.target.amd.chips import Architecture
from fusewright.target.llvm.builder import Builder

_ORDERED = ir.Access.READ, ir.Access.WRITE


class _Use(NamedTuple):
    memory: ir.Parameter
    writes: bool


class Barriers:
    def __init__(self, builder: Builder, kernel: ir.Kernel, architecture: Architecture) -> None:
        self._builder, self._architecture = builder, architecture
        self._global = set(_ordering_global_memory(kernel.body, set(), set()))
        statements = list(ir.walk(kernel.body))
        self._publishes = any(isinstance(each, ir.Arrive) for each in statements)
        self._copies = any(isinstance(each, ir.AsyncCopy | ir.TensorCopy) for each in statements)

    def emit(self, barrier: ir.Barrier) -> None:
        builder, is_global = self._builder, barrier in self._global
        if is_global:
            scope = gcn.WORK_GROUP
            if self._publishes and self._architecture.is_cdna:
                # What another wave then writes back from L2 must have reached it.
                builder.run(gcn.WAIT, builder.int32(gcn.cdna_wait(memory=0)))
        elif barrier.warp_only or self._architecture.is_cdna:
            # On CDNA, a work-group's fence on LDS would also wait for every copy to it.
            scope = gcn.WAVE
        else:
            scope = gcn.WORK_GROUP
        only = "" if is_global else gcn.LDS_ONLY
        builder.emit(f"fence {scope} release{only}")
        # A wave's own LDS accesses run in order, but a copy may overtake them.
        if scope is gcn.WAVE and (self._copies or not barrier.warp_only):
            self._await_lds()
        builder.run(gcn.WAVE_BARRIER if barrier.warp_only else gcn.BLOCK_BARRIER)
        builder.emit(f"fence {scope} acquire{only}")

    def _await_lds(self) -> None:
        builder = self._builder
        if self._architecture.is_cdna:
            builder.run(gcn.WAIT, builder.int32(gcn.cdna_wait(lds=0)))
        else:
            builder.run(gcn.WAIT_FOR_LDS, builder.int16(0))


def _ordering_global_memory(
    body: ir.Body, before: set[_Use], after: set[_Use]
) -> Iterator[ir.Barrier]:
    """The barriers that may stand between two conflicting uses of global memory."""
    uses = [_uses(statement) for statement in body]
    for at, statement in enumerate(body):
        if not isinstance(statement, ir.Barrier | ir.If | ir.Loop):
            continue
        earlier, later = before.union(*uses[:at]), after.union(*uses[at + 1 :])
        if isinstance(statement, ir.If):
            for branch in (statement.then, statement.otherwise):
                yield from _ordering_global_memory(branch, earlier, later)
        elif isinstance(statement, ir.Loop):
            yield from _ordering_global_memory(statement.body, earlier | uses[at], later | uses[at])
        elif any(a.writes or (b.writes and a.memory is b.memory) for a in earlier for b in later):
            yield statement


def _uses(outer: ir.Statement) -> set[_Use]:
    uses = set()
    for statement in ir.walk([outer]):
        match statement:
            case ir.Store(memory=memory) | ir.Atomic(memory=memory) | ir.Arrive(counters=memory):
                writes = True
            case (
                ir.Load(memory=memory)
                | ir.AsyncCopy(transfer=ir.RangeTransfer(source=memory))
                | ir.TensorCopy(transfer=ir.RangeTransfer(source=memory))
            ):
                writes = False
            case _:
                continue
        if isinstance(memory, ir.Parameter) and memory.access in _ORDERED:
            uses.add(_Use(memory, writes))
    return uses
