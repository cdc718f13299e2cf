"""Barriers, each waiting only for the memory that it has to order.

A full fence waits for every load in flight, which would undo all prefetching.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from fusewright.kernel import ir
from fusewright.kernel.uses import MemoryUse, uses_before
from fusewright.target.amd import gcn
from fusewright.target.amd.chips import Architecture
from fusewright.target.llvm.builder import Builder

_ORDERED = ir.Access.READ, ir.Access.WRITE


class Barriers:
    def __init__(self, builder: Builder, kernel: ir.Kernel, architecture: Architecture) -> None:
        self._builder, self._architecture = builder, architecture
        self._global = set(_ordering_global_memory(kernel.body))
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


def _ordering_global_memory(body: ir.Body) -> Iterator[ir.Statement]:
    """The barriers that may stand between two conflicting uses of global memory."""
    before, after = uses_before(body), uses_before(body, backwards=True)
    for barrier in (each for each in before if isinstance(each, ir.Barrier)):
        pairs = itertools.product(*(filter(_is_ordered, uses[barrier]) for uses in (before, after)))
        if any(a.kind.writes or (b.kind.writes and a.memory is b.memory) for a, b in pairs):
            yield barrier


def _is_ordered(use: MemoryUse) -> bool:
    return isinstance(use.memory, ir.Parameter) and use.memory.access in _ORDERED
