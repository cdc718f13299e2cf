"""Finds the hazards between threads and the units that work beside them.

The tensor cores and TMA reach memory through another proxy, which a barrier alone does
not order. And a product reads its registers until it is awaited.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from fusewright.core.scalar import Op
from fusewright.kernel import ir
from fusewright.kernel.uses import MemoryUse, UseKind, follow, uses_before, uses_in, uses_of

_InFlight = set[tuple[ir.WgmmaBatch, int]]  # with how many batches have started since
_STORES = UseKind.WRITE, UseKind.UPDATE


def fenced_barriers(body: ir.Body) -> set[ir.Statement]:
    """The barriers that may publish what a wgmma reads. Each writer fences before them."""
    read = _memories(uses_in(body), UseKind.PRODUCT_START)
    copied = _memories(uses_in(body), UseKind.COPY_START)
    fenced: set[ir.Statement] = set()

    def step(statement: ir.Statement, written: set[ir.Memory]) -> set[ir.Memory]:
        if written and _publishes(statement):
            fenced.add(statement)
            return set()
        if isinstance(statement, ir.AwaitCopies):
            return written | copied & read
        return written | _memories(uses_of(statement), *_STORES) & read

    if read:
        follow(body, set(), step)
    return fenced


def _publishes(statement: ir.Statement) -> bool:
    if isinstance(statement, ir.ArriveMbarrier):
        return statement.by is not ir.ArrivalKind.COPIES
    return isinstance(statement, ir.Barrier | ir.NamedBarrier)


def fenced_releases(body: ir.Body) -> set[ir.Statement]:
    """The bulk copies, and the arrivals that allow them, with loads from a stage still under way.

    Both can overtake their thread's loads, when those queue behind others from global memory.
    A load is known to have ended once a wgmma has taken its result.
    """
    copied = _memories(uses_in(body), UseKind.COPY)
    fenced: set[ir.Statement] = set()
    if not copied & _memories(uses_in(body), UseKind.READ):
        return fenced
    loads: dict[ir.Ssa, frozenset[ir.Statement]] = {}  # that each value is made from

    def sources(statement: ir.Statement) -> frozenset[ir.Statement]:
        return frozenset().union(*(loads.get(x, ()) for x in ir.held_in(statement, ir.Ssa)))

    for each in ir.walk(body):
        if isinstance(each, ir.Producer):
            is_staged = _memories(uses_of(each), UseKind.READ) & copied
            loads[each.result] = sources(each) | {each} if is_staged else sources(each)

    def step(statement: ir.Statement, loading: set[ir.Statement]) -> set[ir.Statement]:
        if isinstance(statement, ir.Producer) and statement in loads[statement.result]:
            return loading | {statement}
        if isinstance(statement, ir.WgmmaBatch):
            return loading - sources(statement)
        if loading and _frees(statement, loading):
            fenced.add(statement)
            return set()
        return loading

    follow(body, set(), step)
    return fenced


def _frees(statement: ir.Statement, loads: set[ir.Statement]) -> bool:
    if isinstance(statement, ir.BulkCopy):
        memories = _memories(uses_in(list(loads)), UseKind.READ)
        return any(each.destination in memories for each in statement.transfers)
    return isinstance(statement, ir.ArriveMbarrier) and _publishes(statement)


def fenced_waits(body: ir.Body) -> set[ir.Statement]:
    """The waits for threads' copies that a wgmma reads. Their writers go on, and cannot fence."""
    uses = list(uses_in(body))
    if not _memories(uses, UseKind.PRODUCT_START) & _memories(uses, UseKind.COPY_START):
        return set()
    arrivals = (each for each in ir.walk(body) if isinstance(each, ir.ArriveMbarrier))
    filled = {each.mbarriers for each in arrivals if each.by is ir.ArrivalKind.COPIES}
    return {s for s in ir.walk(body) if isinstance(s, ir.AwaitMbarrier) and s.mbarriers in filled}


def fenced_initialisations(body: ir.Body) -> set[ir.Statement]:
    """TMA must see an mbarrier prepared. One fence serves a row of them."""
    found: set[ir.Statement] = set()
    last = None
    for statement in body:
        if isinstance(statement, ir.InitMbarrier):
            last = statement
        elif last and not isinstance(statement, ir.Literal | ir.Compute | ir.Position):
            found.add(last)
        for inner in ir.bodies(statement):
            found |= fenced_initialisations(inner)
    return found | {last} if last else found


def written_before_copies(body: ir.Body) -> dict[ir.Statement, set[ir.Memory]]:
    """For each bulk copy, those of its memories that threads may have written by then."""
    return {
        copy: _memories(before, *_STORES, UseKind.COPY_START) & _memories(uses_of(copy), *UseKind)
        for copy, before in uses_before(body).items()
        if isinstance(copy, ir.BulkCopy)
    }


def _memories(uses: Iterable[MemoryUse], *kinds: UseKind) -> set[ir.Memory]:
    return {use.memory for use in uses if use.kind in kinds}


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
            return {(statement, 0), *((b, min(age + 1, oldest)) for b, age in flying)}
        if isinstance(statement, ir.AwaitWgmma):
            return {(batch, age) for batch, age in flying if age < statement.pending}
        found.update(batch for batch, _ in flying if statement in fed[batch])
        return flying

    if any(fed.values()):
        follow(body, set(), step)
    return found
