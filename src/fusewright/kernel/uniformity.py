"""Which values are the same in every thread of a warp, or of a block."""

from __future__ import annotations

from enum import IntEnum

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.core.scalar import evaluate
from fusewright.kernel import ir


class Scope(IntEnum):
    """A group of threads. A value's scope is the largest group that agrees on it."""

    THREAD = 0
    WARP = 1
    BLOCK = 2


class Uniformity:
    """A value made of only literals and the thread's number is judged by evaluating it.

    For what is made inside a role, the role stands for the block.
    """

    def __init__(self, kernel: ir.Kernel) -> None:
        self._threads = np.arange(kernel.threads)
        self._lanes, self._members = kernel.lanes, slice(0, kernel.threads)
        self._scopes: dict[ir.Ssa | ir.Register, Scope] = {}
        self._by_thread: dict[ir.Ssa, Array] = {}
        self._changed = True
        while self._changed:
            self._changed = False
            self._visit(kernel.body, Scope.BLOCK)

    def of(self, *values: ir.Ssa | ir.Register) -> Scope:
        return min((self._scopes.get(value, Scope.BLOCK) for value in values), default=Scope.BLOCK)

    def of_control(self, statement: ir.If | ir.Loop) -> Scope:
        """The group of threads that take one path through the statement."""
        if isinstance(statement, ir.If):
            return self.of(statement.condition)
        if isinstance(statement, ir.While):
            return self.of(statement.going)
        return self.of(statement.start, statement.stop)

    def by_thread(self, value: ir.Ssa) -> Array | None:
        """What each of the block's threads has, where that is known."""
        return self._by_thread.get(value)

    def trips(self, loop: ir.Loop) -> tuple[int, int] | None:
        """The fewest and the most iterations of any thread, where they are known."""
        if isinstance(loop, ir.While):
            return None
        if loop.start not in self._by_thread or loop.stop not in self._by_thread:
            return None
        start, stop = (self._by_thread[end].astype(np.int64) for end in (loop.start, loop.stop))
        trips = np.maximum(0, -((start - stop) // loop.step))
        return int(trips.min()), int(trips.max())

    def _visit(self, body: ir.Body, control: Scope) -> None:
        for statement in body:
            match statement:
                case ir.Producer(result=result):
                    if result not in self._by_thread:
                        self._scopes[result] = self._define(statement)
                case ir.Set(variable=variable, value=value):
                    self._assign(variable, min(control, self.of(value)))
                case ir.WgmmaBatch(products=products):
                    for product in products:
                        self._assign(product.accumulator, Scope.THREAD)
                case ir.Roles():
                    everyone = self._members
                    for role, warps in statement.members.items():
                        self._members = slice(warps.start * self._lanes, warps.stop * self._lanes)
                        self._visit(role.body, control)
                    self._members = everyone
                case ir.If() | ir.For() | ir.While():
                    if isinstance(statement, ir.For):
                        self._scopes[statement.counter] = self.of(statement.start)
                    inner = min(control, self.of_control(statement))
                    self._visit(sum(ir.bodies(statement), ()), inner)

    def _assign(self, variable: ir.Register, scope: Scope) -> None:
        if scope < self.of(variable):
            self._scopes[variable], self._changed = scope, True

    def _define(self, statement: ir.Producer) -> Scope:
        table = self._evaluate(statement)
        if table is not None:
            self._by_thread[statement.result] = table
            if (table[self._members] == table[self._members.start]).all():
                return Scope.BLOCK
            first_lanes = table[self._threads - self._threads % self._lanes]
            return Scope.WARP if (table == first_lanes).all() else Scope.THREAD
        match statement:
            case ir.Literal() | ir.Argument() | ir.Position(place=ir.Coordinate.BLOCK):
                return Scope.BLOCK
            case ir.Compute(operands=values) | ir.Permute(sources=values):
                return self.of(*values)
            case ir.MergeBits(word=word):
                return self.of(word)
            case ir.Get(variable=variable):
                return self.of(variable)
            case ir.Load(memory=ir.Parameter(access=ir.Access.FLAG)):
                return Scope.THREAD
            case ir.Load(offset=offset, mask=mask):
                return max(self.of(offset), self.of(mask or offset))
            case ir.LaneRead(value=value, lane=lane):
                return max(self.of(value), min(self.of(lane), Scope.WARP))
            case ir.LaneReduce(value=value, lanes=lanes):
                return max(self.of(value), Scope.WARP if lanes == self._lanes else Scope.THREAD)
        return Scope.THREAD

    def _evaluate(self, statement: ir.Producer) -> Array | None:
        dtype = statement.result.type.dtype
        if statement.result.type.width != 1 or dtype.is_float:
            return None
        match statement:
            case ir.Literal(elements=elements):
                return np.full(self._threads.size, elements[0], dtype.numpy)
            case ir.Position(place=ir.Coordinate.THREAD):
                return (self._threads - self._members.start).astype(dtype.numpy)
            case ir.Compute(op=op, operands=operands):
                if all(operand in self._by_thread for operand in operands):
                    return evaluate(op, [self._by_thread[operand] for operand in operands], dtype)
        return None
