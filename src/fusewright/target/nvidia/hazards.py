"""Finds the hazards between threads and the units that work beside them.

The tensor cores and TMA reach memory through another proxy, which a barrier alone does
not order. And a product reads its registers until it is awaited.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeVar

from fusewright.core.scalar import Op
from fusewright.kernel import ir

_Fact = TypeVar("_Fact")
_Written = frozenset[ir.Memory]
_InFlight = frozenset[tuple[ir.WgmmaBatch, int]]  # with how many batches have started since


def fenced_barriers(body: ir.Body) -> set[ir.Statement]:
    """The barriers that may publish what a wgmma reads. Each writer fences before them."""
    statements = list(ir.walk(body))
    products = [p for each in statements if isinstance(each, ir.WgmmaBatch) for p in each.products]
    read = {o.memory for p in products for o in (p.a, p.b) if isinstance(o, ir.MatrixDescriptor)}
    copied = {each.transfer.destination for each in statements if isinstance(each, ir.AsyncCopy)}
    fenced: set[ir.Statement] = set()

    def step(statement: ir.Statement, written: _Written) -> _Written:
        match statement:
            case ir.Store(memory=memory) | ir.Atomic(memory=memory) if memory in read:
                return written | {memory}
            case ir.AwaitCopies():
                return written | copied & read
            case ir.Barrier() if written:
                fenced.add(statement)
                return frozenset()
        return written

    if read:
        _follow(body, frozenset(), step)
    return fenced


def written_before_copies(body: ir.Body) -> dict[ir.Statement, _Written]:
    """For each bulk copy, those of its memories that threads may have written by then."""
    found: dict[ir.Statement, _Written] = {}

    def step(statement: ir.Statement, written: _Written) -> _Written:
        match statement:
            case (
                ir.Store(memory=memory)
                | ir.AsyncCopy(transfer=ir.RangeTransfer(destination=memory))
            ):
                return written | {memory}
            case ir.Atomic(memory=memory):
                return written | {memory}
            case ir.BulkCopy(transfers=transfers):
                used = {memory for each in transfers for memory in (each.destination, each.source)}
                found[statement] = written & used
        return written

    _follow(body, frozenset(), step)
    return found


def overwriting_batches(body: ir.Body) -> set[ir.WgmmaBatch]:
    """Those whose `a` registers a loop may compute anew while they are still being read.

    ptxas keeps other values out of such registers, but silently lets this happen.
    """
    statements = list(ir.walk(body))
    oldest = max(
        (each.pending for each in statements if isinstance(each, ir.AwaitWgmma)), default=0
    )
    makers: dict[ir.Ssa | ir.Register, list[ir.Statement]] = {}
    for each in statements:
        if isinstance(each, ir.Producer | ir.Set):
            made = each.variable if isinstance(each, ir.Set) else each.result
            makers.setdefault(made, []).append(each)

    def writers(register: ir.Ssa | ir.Register) -> Iterator[ir.Statement]:
        for maker in makers.get(register, ()):
            match maker:
                case ir.Permute(sources=parts) | ir.Compute(op=Op.BITCAST, operands=parts):
                    yield from (writer for part in parts for writer in writers(part))
                case ir.Get():
                    yield from writers(maker.variable)
                case _ if not isinstance(maker, ir.Literal):
                    yield maker

    fed = {
        each: {w for p in each.products if isinstance(p.a, ir.Ssa) for w in writers(p.a)}
        for each in statements
        if isinstance(each, ir.WgmmaBatch)
    }
    found: set[ir.WgmmaBatch] = set()

    def step(statement: ir.Statement, flying: _InFlight) -> _InFlight:
        if isinstance(statement, ir.WgmmaBatch):
            return frozenset({(statement, 0), *((b, min(age + 1, oldest)) for b, age in flying)})
        if isinstance(statement, ir.AwaitWgmma):
            return frozenset((batch, age) for batch, age in flying if age < statement.pending)
        found.update(batch for batch, _ in flying if statement in fed[batch])
        return flying

    if any(fed.values()):
        _follow(body, frozenset(), step)
    return found


def _follow(
    body: ir.Body,
    facts: frozenset[_Fact],
    step: Callable[[ir.Statement, frozenset[_Fact]], frozenset[_Fact]],
) -> frozenset[_Fact]:
    """Carries a set along every path. A statement's last visit sees all that may reach it."""
    for statement in body:
        if isinstance(statement, ir.If):
            branches = statement.then, statement.otherwise
            facts = frozenset().union(*(_follow(each, facts, step) for each in branches))
        elif isinstance(statement, ir.Loop):
            while not (after := _follow(statement.body, facts, step)) <= facts:
                facts |= after
        else:
            facts = step(statement, facts)
    return facts
