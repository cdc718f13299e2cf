"""What each statement does to memory, and which of those uses may come before another."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from typing import NamedTuple, TypeVar

from fusewright.kernel import ir

UNIT_BYTES = 16  # bulk copies, matrix loads and wgmmas move aligned runs of this size

_Fact = TypeVar("_Fact")


class UseKind(Enum):
    READ = "read"
    WRITE = "write"
    UPDATE = "atomic update"
    COPY = "bulk copy"
    INIT = "initialisation"
    # Asynchronous work is two uses: a start that follows what came before, and a wait that
    # precedes what comes after. What happens in between is left to the simulator.
    COPY_START = "asynchronous copy"
    COPY_END = "wait for copies"
    PRODUCT_START = "wgmma"
    PRODUCT_END = "wait for products"

    @property
    def writes(self) -> bool:
        return self not in (UseKind.READ, UseKind.PRODUCT_START, UseKind.PRODUCT_END)


class MemoryUse(NamedTuple):
    """It moves runs of `run` elements, from offsets that are multiples of `alignment`."""

    memory: ir.Memory
    kind: UseKind
    run: int = 1
    alignment: int = 1


def uses_in(body: Sequence[ir.Statement]) -> Iterator[MemoryUse]:
    return (use for statement in ir.walk(body) for use in uses_of(statement))


def uses_of(statement: ir.Statement) -> Iterator[MemoryUse]:
    """Apart from those in its bodies, and from the ends of the work that it awaits."""
    match statement:
        case ir.Load(result=value) | ir.Store(value=value):
            kind = UseKind.READ if isinstance(statement, ir.Load) else UseKind.WRITE
            run = value.type.width // statement.offset.type.width
            yield MemoryUse(
                statement.memory, kind, 1 if statement.mask else run, statement.alignment
            )
        case ir.Atomic(memory=memory) | ir.Arrive(counters=memory):
            yield MemoryUse(memory, UseKind.UPDATE)
        case ir.LoadMatrices():
            yield _in_units(statement.memory, UseKind.READ)
        case ir.LoadTransposed(memory=memory, result=value):
            yield MemoryUse(memory, UseKind.READ, value.type.width, value.type.width)
        case ir.InitMbarrier():
            yield MemoryUse(statement.mbarriers, UseKind.INIT)
        case ir.AwaitMbarrier() | ir.ArriveMbarrier():
            yield MemoryUse(statement.mbarriers, UseKind.READ)
        case ir.BulkCopy():
            yield MemoryUse(statement.mbarriers, UseKind.READ)
            for each in statement.transfers:
                yield _in_units(each.source, UseKind.READ)
                yield _in_units(each.destination, UseKind.COPY)
        case ir.AsyncCopy(transfer=transfer) | ir.TensorCopy(transfer=transfer):
            run = transfer.count if isinstance(statement, ir.AsyncCopy) else 1
            yield MemoryUse(transfer.source, UseKind.READ, run, run)
            yield MemoryUse(transfer.destination, UseKind.COPY_START, run, run)
        case ir.WgmmaBatch():
            for operand in ir.held_in(statement, ir.MatrixDescriptor):
                yield _in_units(operand.memory, UseKind.PRODUCT_START)


def _in_units(memory: ir.Memory, kind: UseKind) -> MemoryUse:
    run = UNIT_BYTES // memory.dtype.bytes
    return MemoryUse(memory, kind, run, run)


def uses_before(body: ir.Body, *, backwards: bool = False) -> dict[ir.Statement, set[MemoryUse]]:
    """For each statement, the uses that may come before it; or after it, going `backwards`."""
    found = {}

    def step(statement: ir.Statement, before: set[MemoryUse]) -> set[MemoryUse]:
        found[statement], own = before, set(uses_of(statement))
        return before if own <= before else before | own

    follow(body, set(), step, backwards=backwards)
    return found


def follow(
    body: ir.Body,
    facts: set[_Fact],
    step: Callable[[ir.Statement, set[_Fact]], set[_Fact]],
    *,
    backwards: bool = False,
) -> set[_Fact]:
    """Carries a set along every path. A statement's last visit sees all that may reach it."""
    for statement in reversed(body) if backwards else body:
        if isinstance(statement, ir.If | ir.Roles):
            ends = (follow(each, facts, step, backwards=backwards) for each in ir.bodies(statement))
            facts = set().union(*ends)
        elif isinstance(statement, ir.Loop):
            while not (after := follow(statement.body, facts, step, backwards=backwards)) <= facts:
                facts = facts | after
        else:
            facts = step(statement, facts)
    return facts
