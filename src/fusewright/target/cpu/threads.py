"""Runs a block of many threads on one core: they take turns, from one barrier to the next."""

from __future__ import annotations

import itertools
from collections import Counter
from typing import TypeVar

from fusewright.core.dtypes import DType
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.target.llvm.builder import Alloca, LlvmValue, Raw, spell
from fusewright.target.llvm.loops import CountedLoop
from fusewright.target.llvm.lowering import Lowering

_MOST_KEPT_BYTES = 4 << 20  # of a worker's stack
_Held = TypeVar("_Held")


def _meets(statement: ir.Statement) -> bool:
    return any(isinstance(s, ir.Barrier) and not s.warp_only for s in ir.walk([statement]))


def _held(body: ir.Body, kind: type[_Held]) -> list[_Held]:
    return list(dict.fromkeys(each for s in ir.walk(body) for each in ir.held_in(s, kind)))


class Turns:
    """What a thread needs after a barrier is kept in an array, with an element for each thread.

    The threads agree on control flow around a barrier, so the first one speaks for all.
    """

    def __init__(self, lowering: Lowering) -> None:
        self._lowering, self._builder = lowering, lowering.builder
        self._threads, self._kept_bytes = lowering.kernel.threads, 0
        self._arrays: dict[ir.Ssa | ir.Register, Raw] = {}
        self._stretches_of: Counter[ir.Ssa | ir.Register] = Counter()
        self._count_uses(lowering.kernel.body)
        self.thread = self._builder.int32(0)

    def lower(self, body: ir.Body) -> None:
        for meets, group in itertools.groupby(body, _meets):
            if not meets:
                self._take_turns(tuple(group))
            for statement in group if meets else ():
                self._together(statement)

    def _count_uses(self, body: ir.Body, *, is_nested: bool = False) -> None:
        for meets, group in itertools.groupby(body, _meets):
            stretch = tuple(group)
            for statement in stretch if meets else ():
                for kind in (ir.Ssa, ir.Register):
                    self._stretches_of.update(set(ir.held_in(statement, kind)))
                for inner in ir.bodies(statement):
                    self._count_uses(inner, is_nested=True)
            if not meets:
                self._stretches_of.update(_held(stretch, ir.Ssa))
                # A variable may also be carried round a loop, from a stretch to itself.
                self._stretches_of.update(_held(stretch, ir.Register) * (2 if is_nested else 1))

    def _take_turns(self, stretch: ir.Body) -> None:
        lowering = self._lowering
        made = [s.result for s in stretch if isinstance(s, ir.Producer) and self._is_kept(s)]
        needed = [value for value in _held(stretch, ir.Ssa) if value in self._arrays]
        variables = [v for v in _held(stretch, ir.Register) if self._stretches_of[v] > 1]

        def turn(thread: LlvmValue) -> None:
            self.thread = thread
            lowering.values.update({value: self._slot(value).get() for value in needed})
            lowering.variables.update({variable: self._slot(variable) for variable in variables})
            lowering.lower(stretch)
            for value in made:
                self._slot(value).set(lowering.values[value])

        ends = self._builder.int32(0), self._builder.int32(self._threads)
        CountedLoop(lowering.offsets, 1, turn).emit(*ends, unroll=1)
        self.thread = self._builder.int32(0)

    def _is_kept(self, definition: ir.Producer) -> bool:
        return self._stretches_of[definition.result] > 1 and not isinstance(definition, ir.Literal)

    def _together(self, statement: ir.Statement) -> None:
        lowering = self._lowering
        kept = [value for value in ir.held_in(statement, ir.Ssa) if value in self._arrays]
        lowering.values.update({value: self._slot(value).get() for value in kept})
        if isinstance(statement, ir.While):
            lowering.variables[statement.going] = self._slot(statement.going)
        if isinstance(statement, ir.If | ir.Loop):
            lowering.control(statement, self.lower)

    def _slot(self, thing: ir.Ssa | ir.Register) -> Alloca:
        type_ = spell(thing.type)
        if thing not in self._arrays:
            self._kept_bytes += self._threads * thing.type.width * thing.type.dtype.bytes
            if self._kept_bytes > _MOST_KEPT_BYTES:
                raise KernelError("a block keeps too much across its barriers for a CPU's stack")
            self._arrays[thing] = self._builder.allocate(f"[{self._threads} x {type_}]")
        place = f"{self._arrays[thing].typed}, {self.thread.convert(DType.I64).typed}"
        return Alloca(
            self._builder, thing.type, self._builder.raw("ptr", f"getelementptr {type_}, {place}")
        )
