"""What the simulator works out about a kernel once, before running it."""

from __future__ import annotations

import math
from weakref import WeakKeyDictionary

from fusewright.kernel import ir

COPY_ALIGNMENT_BYTES = 16
MATRIX_ROW_BYTES = 16


class KernelSurvey:
    def __init__(self, kernel: ir.Kernel) -> None:
        self.granules: dict[ir.Memory, int] = {}  # elements that every access moves together
        self.changed: set[ir.Memory] = set()
        self.is_dependent_launch = False
        self.dying: dict[ir.Statement, list[ir.Ssa]] = {}  # after their last use
        for statement in ir.walk(kernel.body):
            self._note(statement)
        _, self.live_bytes = self._find_lifetimes(kernel.body)
        variables = {each.variable for each in ir.walk(kernel.body) if isinstance(each, ir.Set)}
        self.live_bytes += sum(map(_bytes, variables))

    def _note(self, statement: ir.Statement) -> None:
        match statement:
            case (
                ir.Load(memory=memory, offset=offset, alignment=alignment, result=value)
                | ir.Store(memory=memory, offset=offset, alignment=alignment, value=value)
            ):
                self._moves(memory, math.gcd(value.type.width // offset.type.width, alignment))
                if isinstance(statement, ir.Store):
                    self.changed.add(memory)
            case ir.BulkCopy(transfers=transfers):
                for transfer in transfers:
                    for memory in (transfer.source, transfer.destination):
                        self._moves(memory, COPY_ALIGNMENT_BYTES // memory.dtype.bytes)
                    if isinstance(transfer, ir.TmaTransfer):  # no cell straddles the edge
                        self._moves(transfer.source, transfer.source.extents[0])
            case ir.AsyncCopy(transfer=transfer):
                for memory in (transfer.source, transfer.destination):
                    self._moves(memory, transfer.count)
            case ir.TensorCopy(transfer=transfer):
                for memory in (transfer.source, transfer.destination):
                    self._moves(memory, 1)
            case ir.LoadMatrices(memory=memory):
                self._moves(memory, MATRIX_ROW_BYTES // memory.dtype.bytes)
            case ir.WgmmaBatch():
                for operand in ir.shared_operands(statement):
                    self._moves(operand.memory, ir.SWIZZLE_UNIT // operand.memory.dtype.bytes)
            case ir.Arrive(counters=counters) | ir.Atomic(memory=counters):
                self._moves(counters, 1)
                self.changed.add(counters)
            case ir.GridDependencyWait():
                self.is_dependent_launch = True

    def _moves(self, memory: ir.Memory, elements: int) -> None:
        self.granules[memory] = math.gcd(self.granules.get(memory, 0), elements)

    def _find_lifetimes(self, body: ir.Body) -> tuple[set[ir.Ssa], int]:
        """The outer values that a body uses, and the most bytes of its own that live at once."""
        own = {each.result for each in body if isinstance(each, ir.Producer)}
        used: set[ir.Ssa] = set()
        live = peak = 0
        for statement in reversed(body):
            touched, nested_peak = set(ir.values_in(statement)), 0
            for nested in _bodies(statement):
                outer, nested_bytes = self._find_lifetimes(nested)
                touched |= outer
                nested_peak = max(nested_peak, nested_bytes)
            if dying := [value for value in touched if value in own and value not in used]:
                self.dying[statement] = dying
                live += sum(map(_bytes, dying))
            used |= touched
            peak = max(peak, live + nested_peak)
            if isinstance(statement, ir.Producer):
                live -= _bytes(statement.result)
        return used - own, peak


_surveys: WeakKeyDictionary[ir.Kernel, KernelSurvey] = WeakKeyDictionary()


def survey(kernel: ir.Kernel) -> KernelSurvey:
    if kernel not in _surveys:
        _surveys[kernel] = KernelSurvey(kernel)
    return _surveys[kernel]


def _bytes(value: ir.Ssa | ir.Register) -> int:
    return value.type.width * value.type.dtype.bytes


def _bodies(statement: ir.Statement) -> tuple[ir.Body, ...]:
    if isinstance(statement, ir.If):
        return statement.then, statement.otherwise
    return (statement.body,) if isinstance(statement, ir.Loop) else ()
