"""Derives barriers from the reads and writes of shared arrays, each taken as a whole.

Each role gets its own. What orders one role with another is written out, as mbarriers are.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.kernel.uniformity import Scope, Uniformity
from fusewright.kernel.uses import MemoryUse, UseKind, uses_in, uses_of

_STARTS = UseKind.COPY_START, UseKind.PRODUCT_START
# What each kind of wait ends. It counts as a use of every array that such work starts on.
_AWAITED: dict[type[ir.Statement], tuple[UseKind, UseKind]] = {
    ir.AwaitCopies: (UseKind.COPY_START, UseKind.COPY_END),
    ir.AwaitTensorCopies: (UseKind.COPY_START, UseKind.COPY_END),
    ir.AwaitWgmma: (UseKind.PRODUCT_START, UseKind.PRODUCT_END),
}


@dataclass(frozen=True, eq=False)
class _Use:
    array: ir.Shared
    kind: UseKind
    scope: Scope  # of the barrier that orders it
    statement: ir.Statement
    branches: tuple[ir.Body, ...]  # the If bodies around it, outermost first

    @property
    def key(self) -> object:
        """All reads of an array have the same hazards, so one stands for the rest."""
        return self if self.kind.writes else self.array


# The uses that no barrier has ordered yet.
_Pending = dict[object, _Use]


def insert_barriers(kernel: ir.Kernel) -> ir.Kernel:
    """Adds a barrier wherever one use of a shared array could race with a later one."""
    if kernel.threads == 1 or not kernel.shared:
        return kernel
    body, _ = _Placer(kernel).place(kernel.body, {}, Scope.BLOCK)
    return replace(kernel, body=body)


def _is_hazard(earlier: _Use, later: _Use) -> bool:
    if earlier.array is not later.array or earlier.statement is later.statement:
        return False
    if type(later.statement) in _AWAITED or not (earlier.kind.writes or later.kind.writes):
        return False
    match earlier.kind, later.kind:
        case (UseKind.INIT, UseKind.INIT) | (UseKind.COPY_END, UseKind.COPY_START):
            return False
        case UseKind.UPDATE, UseKind.UPDATE:
            return False
        case UseKind.WRITE | UseKind.COPY_END, UseKind.WRITE | UseKind.COPY_START:
            return not earlier.array.disjoint
        case UseKind.COPY, _:  # whoever comes next awaits the mbarrier
            return False
        case UseKind.INIT, _ if isinstance(later.statement, ir.BulkCopy) and earlier.branches:
            return not any(branch is earlier.branches[-1] for branch in later.branches)
    return True


def _hazards(pending: _Pending, uses: Iterable[_Use]) -> list[tuple[_Use, _Use]]:
    return [(a, b) for b in uses for a in pending.values() if _is_hazard(a, b)]


def _scope(barrier: ir.Barrier) -> Scope:
    return Scope.WARP if barrier.warp_only else Scope.BLOCK


class _Placer:
    def __init__(self, kernel: ir.Kernel) -> None:
        self._kernel = kernel
        self._uniformity = Uniformity(kernel)
        self._uses: dict[ir.Statement, list[_Use]] = {}
        self._overlaid = {
            array: kernel.shared[:first]
            for first in kernel.overlays
            for array in kernel.shared[first:]
        }
        self._collect(kernel.body, (), dict.fromkeys(uses_in(kernel.body)))

    def place(self, body: ir.Body, pending: _Pending, control: Scope) -> tuple[ir.Body, _Pending]:
        """Guards a body that groups of `control` run together, and gives what it leaves pending."""
        placed: list[ir.Statement] = []
        for position, statement in enumerate(body):
            inner = Scope.THREAD
            if isinstance(statement, ir.Loop):
                statement = self._close_loop(statement, control)
            elif isinstance(statement, ir.If):
                inner = min(control, self._uniformity.of_control(statement))
            # A branch guards what it can itself. A loop does not, or it would wait on every trip.
            exposed = self._exposed(statement)
            if inner > Scope.THREAD and _hazards(pending, exposed):
                # But if what follows needs a barrier too, one before the branch serves both.
                later = _hazards(pending, self._exposed_in(body[position + 1 :]))
                due = max((use.scope for _, use in later), default=Scope.THREAD)
                exposed = [use for use in exposed if use.scope > inner or use.scope <= due]
            if exposed and (barrier := self._guard(pending, exposed, control)):
                placed.append(barrier)
                pending = self._after(barrier, pending)
            if isinstance(statement, ir.If):
                then, after_then = self.place(statement.then, pending, inner)
                otherwise, after_otherwise = self.place(statement.otherwise, pending, inner)
                statement = replace(statement, then=then, otherwise=otherwise)
                pending = after_then | after_otherwise
            elif isinstance(statement, ir.Roles):
                roles = [
                    replace(role, body=self.place(role.body, pending, control)[0])
                    for role in statement.roles
                ]
                pending = self._after(statement, pending)
                statement = replace(statement, roles=tuple(roles))
            else:
                pending = self._after(statement, pending)
            placed.append(statement)
        return tuple(placed), pending

    def _close_loop(self, loop: ir.Loop, control: Scope) -> ir.Loop:
        """Guards the hazards within an iteration, and from one to the next."""
        control = min(control, self._uniformity.of_control(loop))
        once, carried = self.place(loop.body, {}, control)
        trips = self._uniformity.trips(loop)
        if not carried or (trips and trips[1] <= 1):
            return replace(loop, body=once)
        # A back edge's barrier may do the work of a later one, so try starting afresh.
        body, left = self.place(loop.body, carried, control)
        if not left.keys() <= carried.keys():
            body, _ = self.place(once, carried, control)
        return replace(loop, body=body)

    def _guard(self, pending: _Pending, uses: list[_Use], control: Scope) -> ir.Barrier | None:
        hazards = _hazards(pending, uses)
        if not hazards:
            return None
        earlier, later = max(hazards, key=lambda hazard: hazard[1].scope)
        if later.scope > control:
            raise KernelError(
                f"kernel {self._kernel.name}: the {earlier.kind.value} of {earlier.array.name} at "
                f"{earlier.statement.line} and the {later.kind.value} at {later.statement.line} "
                f"need a barrier between them, but both are in control flow that the threads of a "
                f"{later.scope.name.lower()} may not take together; move one out of it, or "
                "call `manual_barriers`"
            )
        return ir.Barrier(later.scope is Scope.WARP, line=later.statement.line)

    def _exposed(self, statement: ir.Statement) -> list[_Use]:
        """The uses in a statement that can be reached with no barrier to order them."""
        if isinstance(statement, ir.Roles):  # no role's barrier is the whole block's
            return [use for each in ir.walk([statement]) for use in self._uses.get(each, ())]
        inner = [use for body in ir.bodies(statement) for use in self._exposed_in(body)]
        return inner or self._uses.get(statement, [])

    def _exposed_in(self, body: ir.Body) -> Iterator[_Use]:
        ordered = Scope.THREAD
        for statement in body:
            yield from (use for use in self._exposed(statement) if use.scope > ordered)
            ordered = max(ordered, self._orders([statement]))

    def _orders(self, body: Iterable[ir.Statement]) -> Scope:
        """The widest barrier that every path through a body meets."""
        widest = Scope.THREAD
        for statement in body:
            match statement:
                case ir.Barrier():
                    widest = max(widest, _scope(statement))
                case ir.If(then=then, otherwise=otherwise):
                    widest = max(widest, min(self._orders(then), self._orders(otherwise)))
                case ir.For() if self._always_runs(statement):
                    widest = max(widest, self._orders(statement.body))
        return widest

    def _after(self, statement: ir.Statement, pending: _Pending) -> _Pending:
        match statement:
            case ir.Barrier():
                return {key: use for key, use in pending.items() if use.scope > _scope(statement)}
            case ir.If(then=then, otherwise=otherwise):
                return self._after_all(then, pending) | self._after_all(otherwise, pending)
            case ir.Roles():
                return pending | {use.key: use for use in self._exposed(statement)}
            case ir.For(body=body) | ir.While(body=body):
                after = self._after_all(body, pending)
                return after if self._always_runs(statement) else pending | after
        if uses := self._uses.get(statement):
            return pending | {use.key: use for use in uses if use.kind not in _STARTS}
        return pending

    def _after_all(self, body: ir.Body, pending: _Pending) -> _Pending:
        for statement in body:
            pending = self._after(statement, pending)
        return pending

    def _always_runs(self, loop: ir.Loop) -> bool:
        trips = self._uniformity.trips(loop)
        return trips is not None and trips[0] > 0

    def _collect(
        self, body: ir.Body, branches: tuple[ir.Body, ...], own: Iterable[MemoryUse]
    ) -> None:
        """`own` are all the uses by the threads that run the body."""
        block = Scope.WARP if self._kernel.threads <= self._kernel.lanes else Scope.BLOCK
        for statement in body:
            for inner in ir.bodies(statement):
                around = (*branches, inner) if isinstance(statement, ir.If) else branches
                is_role = isinstance(statement, ir.Roles)
                self._collect(inner, around, dict.fromkeys(uses_in(inner)) if is_role else own)
            for array, kind, _, _ in _touches(statement, own):
                if isinstance(array, ir.Shared):
                    scope = Scope.WARP if array.per_warp else block
                    use = _Use(array, kind, scope, statement, branches)
                    self._uses.setdefault(statement, []).append(use)
                    # Updates conflict with any use of the arrays beneath, but not with each other.
                    self._uses[statement] += (
                        _Use(each, UseKind.UPDATE, block, statement, branches)
                        for each in self._overlaid.get(array, ())
                    )


def _touches(statement: ir.Statement, own: Iterable[MemoryUse]) -> Iterable[MemoryUse]:
    if type(statement) not in _AWAITED:
        return uses_of(statement)
    start, end = _AWAITED[type(statement)]
    return dict.fromkeys(MemoryUse(use.memory, end) for use in own if use.kind is start)
