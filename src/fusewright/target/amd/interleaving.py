"""Deals a tile's copies out among the matrix instructions beside them.

LLVM would start them all at once. Every wave of a block would then wait on the same queues, with
no product under way.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Iterator

from fusewright.kernel import ir
from fusewright.target.amd import gcn
from fusewright.target.amd.gcn import InstructionKind
from fusewright.target.llvm.lowering import Lowering


def arrange(lowering: Lowering, before: ir.Body, guards: Container[ir.If]) -> None:
    """Of the straight code that a scheduling barrier ends, after these statements."""
    builder, statements = lowering.builder, list(ir.walk(_straight_end(before, guards)))
    for kind, count in _groups(statements):
        builder.run(gcn.SCHEDULING_GROUP, *map(builder.int32, (int(kind), count, 0)))


def _groups(statements: Iterable[ir.Statement]) -> Iterator[tuple[InstructionKind, int]]:
    """Their order, in runs of one kind."""
    counts = Counter(map(_group, statements))
    rounds = min(
        max(counts[InstructionKind.LDS_WRITE], counts[InstructionKind.GLOBAL_READ]),
        counts[InstructionKind.MATRIX],
    )
    for turn in range(rounds):
        for kind in InstructionKind.LDS_WRITE, InstructionKind.GLOBAL_READ, InstructionKind.MATRIX:
            first, stop = (-(-counts[kind] * n // rounds) for n in (turn, turn + 1))
            if first < stop:
                yield kind, stop - first


def _straight_end(body: ir.Body, guards: Container[ir.If]) -> ir.Body:
    for place in range(len(body), 0, -1):
        statement = body[place - 1]
        branches = any(ir.bodies(statement)) and statement not in guards
        if branches or isinstance(statement, ir.Barrier | ir.SchedulingBarrier):
            return body[place:]
    return body


def _group(statement: ir.Statement) -> InstructionKind | None:
    match statement:
        case ir.Mma():
            return InstructionKind.MATRIX
        case ir.Store(memory=ir.Shared()):
            return InstructionKind.LDS_WRITE
        case ir.Load(memory=ir.Parameter()) | ir.AsyncCopy():
            return InstructionKind.GLOBAL_READ
    return None
