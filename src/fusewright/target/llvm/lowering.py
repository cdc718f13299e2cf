"""The walk over a kernel's statements. A target supplies memory access and cooperation."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Protocol

from fusewright.core.scalar import Op
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.target.chip import Chip
from fusewright.target.llvm import conversions, vectors
from fusewright.target.llvm.arithmetic import Arithmetic
from fusewright.target.llvm.builder import Builder, LlvmValue, Raw
from fusewright.target.llvm.loops import CountedLoop
from fusewright.target.llvm.offsets import Offsets, OffsetTerms

INVARIANT = ", !invariant.load !{}"

_LowerBody = Callable[[ir.Body], None]


def is_constant(memory: ir.Memory) -> bool:
    return isinstance(memory, ir.Parameter) and memory.access is ir.Access.CONSTANT


class RegisterStorage(Protocol):
    """Where a variable is kept."""

    def get(self) -> LlvmValue: ...

    def set(self, value: LlvmValue) -> None: ...


class Lowering(ABC):
    def __init__(self, kernel: ir.Kernel, chip: Chip, arithmetic: Arithmetic) -> None:
        _check(kernel, chip)
        self.kernel = kernel
        self.chip = chip
        self.arithmetic = arithmetic
        self.builder = Builder()
        self.offsets = Offsets()
        self.values: dict[ir.Ssa, LlvmValue] = {}
        self.bases: dict[ir.Memory, Raw] = {}
        self.variables: dict[ir.Register, RegisterStorage] = {}
        self.scalars = {
            scalar: LlvmValue(self.builder, ir.Type(scalar.dtype), f"%scalar{index}")
            for index, scalar in enumerate(kernel.scalars)
        }
        self._loaded = _loaded_values(kernel.body)

    @abstractmethod
    def module(self) -> str:
        """The whole kernel, as LLVM IR."""

    @abstractmethod
    def position(self, place: ir.Coordinate) -> LlvmValue: ...

    @abstractmethod
    def load(self, load: ir.Load, type: ir.Type) -> LlvmValue:
        """Reads a value of `type`, in which a bool has become a byte."""

    @abstractmethod
    def store(self, store: ir.Store, value: LlvmValue) -> None: ...

    @abstractmethod
    def count_in(self, counter: Raw, last: LlvmValue) -> LlvmValue:
        """Atomically counts up, or from `last` to zero, and gives the count before."""

    @abstractmethod
    def atomic(self, atomic: ir.Atomic) -> LlvmValue: ...

    @abstractmethod
    def define_on_target(self, definition: ir.Producer) -> LlvmValue:
        """Lowers a definition that involves a warp's other lanes."""

    @abstractmethod
    def run_on_target(self, statement: ir.Statement) -> None:
        """Lowers a barrier, an mbarrier, a copy or a hint."""

    def merge_bits(self, word: LlvmValue, mask: int, fill: int) -> LlvmValue:
        return (word & mask) ^ fill

    def permute(self, sources: Sequence[LlvmValue], picks: Sequence[int]) -> LlvmValue:
        return vectors.permute(sources, picks)

    def address(self, memory: ir.Memory, offset: ir.Ssa) -> Raw:
        return self.offsets.address(self.bases[memory], memory, self.values[offset])

    def lower(self, body: ir.Body) -> None:
        for statement in body:
            if isinstance(statement, ir.If | ir.Loop):
                self.control(statement, self.lower)
            elif isinstance(statement, ir.Roles):
                self.fork(statement)
            else:
                try:
                    self._simple(statement)
                except KernelError as error:
                    raise _error(self.kernel, str(error), statement.line) from None

    def fork(self, roles: ir.Roles) -> None:
        raise _error(self.kernel, str(self.lacks(roles)), roles.line)

    def control(self, statement: ir.If | ir.Loop, lower: _LowerBody) -> None:
        if isinstance(statement, ir.If):
            self._if(statement, lower)
        elif isinstance(statement, ir.For):
            self._for(statement, lower)
        else:
            self._while(statement, lower)

    def _simple(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Producer():
                self.values[statement.result] = self._define(statement)
            case ir.Set():
                value = self.values[statement.value]
                if statement.value in self._loaded:
                    # Or LLVM carries the address round a loop instead, and loads an iteration late.
                    value = self.builder.define(value.type, f"freeze {value.typed}")
                self._slot(statement.variable).set(value)
            case ir.Store():
                self.store(statement, conversions.to_stored(self.values[statement.value]))
            case _:
                self.run_on_target(statement)

    def _define(self, definition: ir.Producer) -> LlvmValue:
        type = definition.result.type
        match definition:
            case ir.Literal(elements=elements):
                result = self.builder.constant(type, elements)
                if type.dtype.is_integer:
                    self.offsets.note(result, OffsetTerms(constant=int(elements[0])))
                return result
            case ir.Argument(scalar=scalar):
                return self.scalars[scalar]
            case ir.Atomic():
                return self.atomic(definition)
            case ir.Compute(op=op, fast=True):
                return self.arithmetic.fast(op, [self.values[o] for o in definition.operands])
            case ir.Compute():
                operands = [self.values[operand] for operand in definition.operands]
                result = self.arithmetic.compute(definition.op, operands, type.dtype)
                self.offsets.follow(definition.op, operands, result)
                return result
            case ir.Position():
                return self.position(definition.place)
            case ir.MergeBits():
                word = self.values[definition.word]
                return self.merge_bits(word, definition.mask, definition.fill)
            case ir.Permute():
                sources = [self.values[source] for source in definition.sources]
                return self.permute(sources, definition.picks)
            case ir.Get():
                return self._slot(definition.variable).get()
            case ir.Load():
                stored = ir.Type(conversions.stored_type(type.dtype), type.width)
                return conversions.from_stored(self.load(definition, stored), type.dtype)
            case ir.Arrive():
                last = self.builder.int32(definition.expected - 1)
                counter = self.address(definition.counters, definition.offset)
                return self.count_in(counter, last).equals(last)
            case ir.Mma(atom=atom) if atom not in self.chip.atoms:
                raise KernelError(f"{self.chip.name} has no matrix instruction {atom.name}")
            case _:
                return self.define_on_target(definition)

    def lacks(self, statement: ir.Statement) -> KernelError:
        return KernelError(f"{self.chip.name} has no {type(statement).__name__}")

    def _slot(self, variable: ir.Register) -> RegisterStorage:
        if variable not in self.variables:
            self.variables[variable] = self.builder.slot(variable.type)
        return self.variables[variable]

    def _if(self, statement: ir.If, lower: _LowerBody) -> None:
        builder = self.builder
        then, otherwise, after = builder.label(), builder.label(), builder.label()
        builder.branch(self.values[statement.condition], then, otherwise)
        for label, body in ((then, statement.then), (otherwise, statement.otherwise)):
            builder.start_block(label)
            lower(body)
            builder.jump(after)
        builder.start_block(after)

    def _while(self, loop: ir.While, lower: _LowerBody) -> None:
        going = self._slot(loop.going)
        with self.builder.when(going.get()):
            top = self.builder.begin_loop()
            lower(loop.body)
            self.builder.repeat_if(going.get(), top)

    def _for(self, loop: ir.For, lower: _LowerBody) -> None:
        if loop.step < 1 or loop.unroll < 1:
            raise _error(self.kernel, "a loop's step and unroll must be positive", loop.line)

        def iteration(counter: LlvmValue) -> None:
            self.values[loop.counter] = counter
            lower(loop.body)

        start, stop = self.values[loop.start], self.values[loop.stop]
        CountedLoop(self.offsets, loop.step, iteration).emit(start, stop, loop.unroll)


def _loaded_values(body: ir.Body) -> set[ir.Ssa]:
    """The results of loads, also after they have been rearranged or converted."""
    loaded: set[ir.Ssa] = set()
    for statement in ir.walk(body):
        match statement:
            case ir.Load():
                loaded.add(statement.result)
            case ir.Permute(sources=inputs) | ir.Compute(op=Op.CAST | Op.BITCAST, operands=inputs):
                if loaded.issuperset(inputs):
                    loaded.add(statement.result)
    return loaded


def _error(kernel: ir.Kernel, problem: str, line: str = "") -> KernelError:
    return KernelError(f"{line}{': ' if line else ''}in kernel {kernel.name}: {problem}")


def _check(kernel: ir.Kernel, chip: Chip) -> None:
    if not re.fullmatch(r"[A-Za-z]\w*|_\w+", kernel.name, re.ASCII):
        raise KernelError(f"a kernel's name must be a C identifier, and {kernel.name!r} is not")
    if kernel.lanes != chip.lanes:
        raise _error(kernel, f"warps have {kernel.lanes} lanes, but {chip.lanes} on {chip.name}")
    for count, least, most, what in (
        (kernel.threads, 1, chip.max_threads, "threads in a block"),
        (kernel.blocks, 0, 2**31 - 1, "blocks"),
        (kernel.shared_bytes, 0, chip.shared_bytes, "bytes of shared memory"),
    ):
        if not least <= count <= most:
            raise _error(kernel, f"{count} {what}, but {chip.name} allows {least} to {most}")
