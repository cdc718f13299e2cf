"""Moves out of a loop what every trip repeats. LLVM would leave loads and their checks in it."""

from __future__ import annotations

from dataclasses import replace

from fusewright.kernel import ir

_PURE = ir.Literal | ir.Position | ir.Argument | ir.Compute | ir.MergeBits | ir.Permute
_State = ir.Ssa | ir.Register


def hoisted(loop: ir.For) -> ir.Body:
    """For a loop that has a trip at least, and whose loads read nothing that changes meanwhile."""
    touched = {each: _touched(each) for each in loop.body}
    varying: set[_State] = {loop.counter, *_carried(loop.body)}
    staying: set[ir.Statement] = set()
    while found := [
        each
        for each in loop.body
        if each not in staying and (touched[each] & varying or not _is_repeatable(each))
    ]:
        for each in found:
            staying.add(each)
            varying |= {held for held in touched[each] if isinstance(held, ir.Register)}
            if isinstance(each, ir.Producer):
                varying.add(each.result)
    # No load passes a store, so the loads travel together only if the stores of faults come last.
    before = sorted((each for each in loop.body if each not in staying), key=_only_reports)
    return *before, replace(loop, body=tuple(each for each in loop.body if each in staying))


def _only_reports(statement: ir.Statement) -> bool:
    inside = ir.walk([statement])
    is_local = not any(isinstance(each, ir.Get | ir.Set) for each in inside)
    return isinstance(statement, ir.If) and is_local


def _touched(statement: ir.Statement) -> set[_State]:
    inside = list(ir.walk([statement]))
    values = {value for each in inside for value in ir.held_in(each, ir.Ssa)}
    return values | {variable for each in inside for variable in ir.held_in(each, ir.Register)}


def _carried(body: ir.Body) -> set[ir.Register]:
    """The variables that a trip may get from the one before."""
    firsts: dict[_State, ir.Statement] = {}
    for statement in body:
        for each in _touched(statement):
            firsts.setdefault(each, statement)
    assigned = {each.variable for each in ir.walk(body) if isinstance(each, ir.Set)}
    return {each for each in assigned if not isinstance(firsts[each], ir.Set)}


def _is_repeatable(statement: ir.Statement) -> bool:
    """Whether running it once does as much as running it many times."""
    match statement:
        case ir.Load(memory=ir.Parameter()) | ir.Store(memory=ir.Parameter(access=ir.Access.FLAG)):
            return True
        case ir.If() | ir.For():
            return all(_is_repeatable(each) for body in ir.bodies(statement) for each in body)
    return isinstance(statement, _PURE | ir.Get | ir.Set)
