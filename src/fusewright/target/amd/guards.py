"""Finds the branches that only guard global accesses, which a buffer's range can do instead."""

from __future__ import annotations

from collections.abc import Iterator

from fusewright.core.scalar import Op
from fusewright.kernel import ir
from fusewright.kernel.uniformity import Scope, Uniformity
from fusewright.target.amd.buffers import atomic_name, fits
from fusewright.target.amd.chips import Architecture

_MOST_WORK = 12  # statements for each access, which lanes that are guarded off now run too
_Access = ir.Load | ir.Store | ir.Atomic


def guards(kernel: ir.Kernel, architecture: Architecture) -> set[ir.If]:
    """A branch that a whole wave takes or skips is cheap, and stays."""
    found = set(_find(kernel.body, set(), architecture))
    if not found:
        return found
    uniformity = Uniformity(kernel)
    return {branch for branch in found if uniformity.of(branch.condition) is Scope.THREAD}


def _find(body: ir.Body, zeros: set[ir.Ssa], architecture: Architecture) -> Iterator[ir.If]:
    cleared: set[ir.Register] = set()
    for statement in body:
        if _is_zero(statement, zeros):
            assert isinstance(statement, ir.Producer)
            zeros.add(statement.result)
        elif isinstance(statement, ir.If) and _only_guards(statement, cleared, architecture):
            yield statement
        else:
            for inner in ir.bodies(statement):
                yield from _find(inner, zeros, architecture)
        cleared -= {each.variable for each in ir.walk([statement]) if isinstance(each, ir.Set)}
        if isinstance(statement, ir.Set) and statement.value in zeros:
            cleared.add(statement.variable)


def _is_zero(statement: ir.Statement, zeros: set[ir.Ssa]) -> bool:
    match statement:
        case ir.Literal(elements=elements):
            return all(str(float(element)) == "0.0" for element in elements)  # and not -0.0
        case ir.Permute(sources=sources) | ir.Compute(op=Op.CAST | Op.BITCAST, operands=sources):
            return zeros.issuperset(sources)
    return False


def _only_guards(branch: ir.If, cleared: set[ir.Register], architecture: Architecture) -> bool:
    """Where the condition fails, what it reads is zero. So it may set only what is zero already."""
    zeros: set[ir.Ssa] = set()
    for statement in branch.then:
        match statement:
            case ir.Load() | ir.Store() | ir.Atomic():
                if not fits(statement.memory) or statement.offset.type.width > 1:
                    return False
                if isinstance(statement, ir.Atomic) and not atomic_name(statement, architecture):
                    return False
                if not isinstance(statement, ir.Store):
                    zeros.add(statement.result)
            case ir.Set(variable=variable, value=value) if variable in cleared and value in zeros:
                pass
            case ir.Literal() | ir.Permute() | ir.Compute() | ir.Get() | ir.Position():
                if _is_zero(statement, zeros):
                    zeros.add(statement.result)
            case _:
                return False
    accesses = sum(isinstance(statement, _Access) for statement in branch.then)
    return not branch.otherwise and 0 < len(branch.then) <= accesses * _MOST_WORK
