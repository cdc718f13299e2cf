"""Completes a kernel that adds warps: its first role, and the registers that each role has."""

from __future__ import annotations

from dataclasses import replace

from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.kernel.uniformity import Scope, Uniformity
from fusewright.kernel.uses import uses_of

WARPGROUP = 4  # warps, which change their registers together
REGISTER_UNIT = 8  # a thread's registers come in multiples of this


def forks(kernel: ir.Kernel) -> list[ir.Roles]:
    return [each for each in ir.walk(kernel.body) if isinstance(each, ir.Roles)]


def moves_registers(kernel: ir.Kernel) -> bool:
    return any(role.registers for fork in forks(kernel) for role in fork.roles)


def with_roles(kernel: ir.Kernel, pool: int, most: int) -> ir.Kernel:
    """The kernel's own threads become the first role, whose body is all that follows the others.

    The added roles come with the registers that they need. If the block may share out a `pool`,
    the first role gets the rest, up to the `most` for a thread.
    """
    (added,) = forks(kernel)
    own = kernel.threads // kernel.lanes
    warps = [own, *(role.warps for role in added.roles)]
    needs = [role.registers for role in added.roles]
    at_entry, shares = _shares(warps, needs, pool // kernel.lanes, most)

    def closed(body: ir.Body) -> ir.Body:
        for place, statement in enumerate(body):
            if statement is added:
                bodies = body[place + 1 :], *ir.bodies(added)
                roles = tuple(map(ir.WarpRole, warps, bodies, shares))
                return *body[:place], replace(added, roles=roles)
        return tuple(
            replace(each, then=closed(each.then), otherwise=closed(each.otherwise))
            if isinstance(each, ir.If) and added in ir.walk([each])
            else each
            for each in body
        )

    whole = replace(
        kernel,
        body=closed(kernel.body),
        threads=sum(warps) * kernel.lanes,
        most_registers=at_entry or kernel.most_registers,
    )
    _check_common(whole.body, Uniformity(whole), kernel.threads, Scope.BLOCK)
    return whole


def _shares(warps: list[int], needs: list[int], pool: int, most: int) -> tuple[int, list[int]]:
    """A thread's registers at entry and in each role, or zeros if the first would gain none."""

    def whole(registers: int) -> int:
        return min(registers, most) // REGISTER_UNIT * REGISTER_UNIT

    at_entry = whole(pool // sum(warps))
    needs = [-(-need // REGISTER_UNIT) * REGISTER_UNIT for need in needs]
    spare = at_entry * sum(warps) - sum(n * need for n, need in zip(warps[1:], needs, strict=True))
    first = whole(spare // warps[0])
    if first <= at_entry or not all(needs) or any(count % WARPGROUP for count in warps):
        return 0, [0] * len(warps)
    extra = whole((spare - first * warps[0]) // sum(warps[1:]))
    return at_entry, [first, *(whole(need + extra) for need in needs)]


def _check_common(body: ir.Body, uniformity: Uniformity, own: int, control: Scope) -> None:
    """The added warps run what is outside the roles too, though it was traced for `own` threads."""
    for statement in body:
        if isinstance(statement, ir.Roles):
            _check_fork(statement, uniformity, control)
        elif isinstance(statement, ir.If):
            inner = min(control, uniformity.of_control(statement))
            taken = uniformity.by_thread(statement.condition)
            skips = taken is not None and not taken[own:].any()
            if not skips or any(isinstance(each, ir.Roles) for each in ir.walk(statement.then)):
                _check_common(statement.then, uniformity, own, inner)
            _check_common(statement.otherwise, uniformity, own, inner)
        elif isinstance(statement, ir.Loop):
            if any(isinstance(each, ir.Roles) for each in ir.walk(statement.body)):
                raise KernelError(f"{statement.line}: warps cannot be added inside this loop")
            if uniformity.of_control(statement) < Scope.BLOCK:
                raise _run_by_all(statement, "a loop whose trips depend on the thread")
            _check_common(statement.body, uniformity, own, control)
        elif isinstance(statement, ir.Load):
            if min(control, uniformity.of(statement.offset)) < Scope.BLOCK:
                raise _run_by_all(statement, "a load that depends on the thread")
        elif isinstance(statement, ir.Print | ir.NamedBarrier):
            raise _run_by_all(statement, f"a {type(statement).__name__}")
        else:
            for memory, kind, _, _ in uses_of(statement):
                if getattr(memory, "access", None) is not ir.Access.FLAG:
                    raise _run_by_all(statement, f"a {kind.value} of {memory.name}")


def _run_by_all(statement: ir.Statement, what: str) -> KernelError:
    return KernelError(
        f"{statement.line}: this is {what}, which the added warps would run too; move it to "
        "just after the producers start"
    )


def _check_fork(fork: ir.Roles, uniformity: Uniformity, control: Scope) -> None:
    if control < Scope.BLOCK:
        raise KernelError(f"{fork.line}: warps are added only where the whole block comes")
    for role in fork.roles[1:]:
        inside = list(ir.walk(role.body))
        made: set[ir.Ssa | ir.Register] = {s.result for s in inside if isinstance(s, ir.Producer)}
        made |= {s.counter for s in inside if isinstance(s, ir.For)}
        made |= {s.variable for s in inside if isinstance(s, ir.Set)}
        made |= {each.accumulator for s in inside for each in ir.held_in(s, ir.Wgmma)}
        for statement in inside:
            used: list[ir.Ssa | ir.Register] = [*ir.held_in(statement, ir.Ssa)]
            used += ir.held_in(statement, ir.Register)
            if uniformity.of(*(each for each in used if each not in made)) < Scope.BLOCK:
                raise KernelError(
                    f"{statement.line}: the added warps use a value that depends on another "
                    "role's thread; compute it inside their own role"
                )
