"""Writes one LLVM function as text, from typed operands that overload Python's operators.

The operators are LLVM's own, so the caller rules out a zero divisor or an oversized shift. Narrow
floats are held as integers, because LLVM calls helpers for them on some chips wherever they occur.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from fusewright.core.dtypes import DType
from fusewright.kernel.ir import Type

UNSIGNED = {8: DType.U8, 16: DType.U16, 32: DType.U32, 64: DType.U64}
SIGNED = {8: DType.I8, 16: DType.I16, 32: DType.I32, 64: DType.I64}
_ELEMENTS = {DType.BOOL: "i1", DType.F32: "float", DType.F64: "double"}

Term: TypeAlias = "LlvmValue | float"
Typed: TypeAlias = "LlvmValue | Raw"


def vector_of(element: str, width: int) -> str:
    return element if width == 1 else f"<{width} x {element}>"


def spell(type: Type) -> str:
    return _spelling(type.dtype, type.width)


@functools.cache
def _spelling(dtype: DType, width: int) -> str:
    return vector_of(_ELEMENTS.get(dtype, f"i{dtype.bits}"), width)


def _spell_number(number: float, dtype: DType) -> str:
    if dtype is DType.BOOL:
        return "true" if number else "false"
    if dtype.is_integer:
        half = 1 << (dtype.bits - 1)
        return str((int(number) + half) % (2 * half) - half)
    rounded = np.array(number, dtype.numpy)
    if dtype.wide is not dtype:
        return str(rounded.view(SIGNED[dtype.bits].numpy))
    return "0x" + struct.pack(">d", float(rounded)).hex()


@dataclass(frozen=True)
class Raw:
    """A value whose type the kernel IR has no name for."""

    spelling: str
    text: str

    @property
    def typed(self) -> str:
        """The type and then the value, as in `i32 %v7`."""
        return f"{self.spelling} {self.text}"


@dataclass(frozen=True, eq=False)
class LlvmValue:
    builder: Builder
    type: Type
    text: str

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def width(self) -> int:
        return self.type.width

    @property
    def typed(self) -> str:
        return f"{spell(self.type)} {self.text}"

    def like(self, term: Term) -> LlvmValue:
        """A number becomes a constant of this operand's type."""
        return term if isinstance(term, LlvmValue) else self.builder.constant(self.type, [term])

    def binary(self, instruction: str, other: Term) -> LlvmValue:
        return self.builder.define(
            self.type, f"{instruction} {self.typed}, {self.like(other).text}"
        )

    def _pick(self, floating: str, signed: str, unsigned: str = "") -> str:
        if self.dtype.is_float:
            return floating
        return signed if self.dtype.is_signed else unsigned or signed

    def __add__(self, other: Term) -> LlvmValue:
        return self.binary(self._pick("fadd", "add"), other)

    def __sub__(self, other: Term) -> LlvmValue:
        return self.binary(self._pick("fsub", "sub"), other)

    def __rsub__(self, other: float) -> LlvmValue:
        return self.like(other) - self

    def __mul__(self, other: Term) -> LlvmValue:
        return self.binary(self._pick("fmul", "mul"), other)

    def __truediv__(self, other: Term) -> LlvmValue:
        return self.binary(self._pick("fdiv", "sdiv", "udiv"), other)

    def __mod__(self, other: Term) -> LlvmValue:
        return self.binary("srem" if self.dtype.is_signed else "urem", other)

    def __and__(self, other: Term) -> LlvmValue:
        return self.binary("and", other)

    def __or__(self, other: Term) -> LlvmValue:
        return self.binary("or", other)

    def __xor__(self, other: Term) -> LlvmValue:
        return self.binary("xor", other)

    def __lshift__(self, other: Term) -> LlvmValue:
        return self.binary("shl", other)

    def __rshift__(self, other: Term) -> LlvmValue:
        return self.binary("ashr" if self.dtype.is_signed else "lshr", other)

    def __invert__(self) -> LlvmValue:
        return self ^ -1

    def __neg__(self) -> LlvmValue:
        if self.dtype.is_float:
            return self.builder.define(self.type, f"fneg {self.typed}")
        return 0 - self

    def __abs__(self) -> LlvmValue:
        if self.dtype.is_float:
            return self.intrinsic("fabs")
        return (self < 0).select(-self, self) if self.dtype.is_signed else self

    def _compare(self, instruction: str, other: Term) -> LlvmValue:
        return LlvmValue(
            self.builder, Type(DType.BOOL, self.width), self.binary(instruction, other).text
        )

    def __lt__(self, other: Term) -> LlvmValue:
        return self._compare(self._pick("fcmp olt", "icmp slt", "icmp ult"), other)

    def __le__(self, other: Term) -> LlvmValue:
        return self._compare(self._pick("fcmp ole", "icmp sle", "icmp ule"), other)

    def __gt__(self, other: Term) -> LlvmValue:
        return self._compare(self._pick("fcmp ogt", "icmp sgt", "icmp ugt"), other)

    def __ge__(self, other: Term) -> LlvmValue:
        return self._compare(self._pick("fcmp oge", "icmp sge", "icmp uge"), other)

    def equals(self, other: Term) -> LlvmValue:
        return self._compare(self._pick("fcmp oeq", "icmp eq"), other)

    def differs(self, other: Term) -> LlvmValue:
        return self._compare(self._pick("fcmp une", "icmp ne"), other)

    def is_nan(self) -> LlvmValue:
        return self.differs(self)

    def at_most(self, limit: Term) -> LlvmValue:
        """A NaN stays."""
        return (self > limit).select(limit, self)

    def at_least(self, limit: Term) -> LlvmValue:
        """A NaN stays."""
        return (self < limit).select(limit, self)

    def select(self, if_true: Term, if_false: Term) -> LlvmValue:
        """At least one of the choices is an operand, which gives the type."""
        model = next(choice for choice in (if_true, if_false) if isinstance(choice, LlvmValue))
        choices = f"{model.like(if_true).typed}, {model.like(if_false).typed}"
        return self.builder.define(model.type, f"select {self.typed}, {choices}")

    def any(self) -> LlvmValue:
        if self.width == 1:
            return self
        flags, width = self, 1 << (self.width - 1).bit_length()
        if width > self.width:  # or LLVM packs the bits through the stack
            places = [at % self.width for at in range(width)]
            picks = self.builder.constant(Type(DType.I32, width), places)
            shuffle = f"shufflevector {self.typed}, {self.typed}, {picks.typed}"
            flags = self.builder.define(Type(DType.BOOL, width), shuffle)
        return self.builder.call(Type(DType.BOOL), "llvm.vector.reduce.or", flags)

    def intrinsic(self, name: str, *others: Term) -> LlvmValue:
        """One of LLVM's elementwise intrinsics whose operands all have the result's type."""
        return self.builder.call(self.type, f"llvm.{name}", self, *map(self.like, others))

    def convert(self, dtype: DType) -> LlvmValue:
        """As in C: a float out of an integer's range gives poison. Not for narrow floats."""
        source, result = self.dtype, Type(dtype, self.width)
        if spell(result) == spell(self.type):
            return LlvmValue(self.builder, result, self.text)
        if source.is_float and dtype.is_float:
            instruction = "fpext" if dtype.bits > source.bits else "fptrunc"
        elif source.is_float:
            instruction = "fptosi" if dtype.is_signed else "fptoui"
        elif dtype.is_float:
            instruction = "sitofp" if source.is_signed else "uitofp"
        elif dtype.bits < source.bits:
            instruction = "trunc"
        else:
            instruction = "sext" if source.is_signed else "zext"
        return self.builder.define(result, f"{instruction} {self.typed} to {spell(result)}")

    def view(self, dtype: DType) -> LlvmValue:
        """The same bits as another type. Not for bool."""
        result = Type(dtype, self.width * self.dtype.bits // dtype.bits)
        if spell(result) == spell(self.type):
            return LlvmValue(self.builder, result, self.text)
        return self.builder.define(result, f"bitcast {self.typed} to {spell(result)}")

    def bits(self) -> LlvmValue:
        return self.view(UNSIGNED[self.dtype.bits])

    def element(self, index: int) -> LlvmValue:
        if self.width == 1:
            return self
        return self.builder.define(Type(self.dtype), f"extractelement {self.typed}, i32 {index}")

    def elements(self) -> list[LlvmValue]:
        return [self.element(index) for index in range(self.width)]


@dataclass(frozen=True)
class Alloca:
    """A mutable register: stack memory until LLVM promotes it."""

    builder: Builder
    type: Type
    pointer: Raw

    def get(self) -> LlvmValue:
        return self.builder.define(self.type, f"load {spell(self.type)}, {self.pointer.typed}")

    def set(self, value: LlvmValue) -> None:
        self.builder.emit(f"store {value.typed}, {self.pointer.typed}")


class Builder:
    """LLVM's parser declares the intrinsics, and adds the types to their names."""

    def __init__(self) -> None:
        self.stack_space = 0  # the address space that variables start in
        self.rare_function = "noinline cold"  # the attributes of a helper that seldom runs
        self._count = 0
        self._globals: dict[str, None] = {}
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self._types: dict[str, str] = {}

    def _fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def emit(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def raw(self, spelling: str, instruction: str) -> Raw:
        return Raw(spelling, self._assign(instruction))

    def _assign(self, instruction: str) -> str:
        name = self._fresh("%v")
        self._lines.append(f"  {name} = {instruction}")
        return name

    def define(self, type: Type, instruction: str) -> LlvmValue:
        return LlvmValue(self, type, self._assign(instruction))

    def constant(self, type: Type, numbers: Sequence[float]) -> LlvmValue:
        """One number fills the whole width."""
        texts = [_spell_number(number, type.dtype) for number in numbers]
        if type.width == 1:
            return LlvmValue(self, type, texts[0])
        element = spell(Type(type.dtype))
        if len(set(texts)) == 1:
            return LlvmValue(self, type, f"splat ({element} {texts[0]})")
        return LlvmValue(self, type, "<" + ", ".join(f"{element} {text}" for text in texts) + ">")

    def int32(self, number: int) -> LlvmValue:
        return self.constant(Type(DType.I32), [number])

    def int16(self, number: int) -> LlvmValue:
        return self.constant(Type(DType.I16), [number])

    def flag(self, is_set: bool) -> LlvmValue:
        return self.constant(Type(DType.BOOL), [is_set])

    def distinct_metadata(self, *fields: str) -> str:
        """Names a node that refers to itself, which makes it unlike any other."""
        name = self._fresh("!")
        self.add_global(f"{name} = distinct !{{{', '.join([name, *fields])}}}")
        return name

    def call(self, result: Type, function: str, *arguments: Typed) -> LlvmValue:
        return self.define(result, f"call {spell(result)} @{function}({listed(arguments)})")

    def run(self, function: str, *arguments: Typed) -> None:
        self.emit(f"call void @{function}({listed(arguments)})")

    def structure(self, element: str, count: int) -> str:
        """Gives the type of several results a name, because each use of one spells it."""
        name = f"%{element}.{count}"
        self._types[name] = f"{name} = type {{{', '.join([element] * count)}}}"
        return name

    def fields(self, aggregate: Raw, dtype: DType, count: int) -> list[LlvmValue]:
        extract = f"extractvalue {aggregate.typed}"
        return [self.define(Type(dtype), f"{extract}, {index}") for index in range(count)]

    def add_global(self, text: str) -> None:
        self._globals[text] = None

    def string(self, text: str, space: int = 0) -> Raw:
        """A constant that ends in a NUL, in an address space."""
        name, data = self._fresh("@text"), text.encode(errors="replace") + b"\0"
        escaped, where = "".join(f"\\{byte:02X}" for byte in data), f"addrspace({space})"
        self.add_global(f'{name} = private {where} constant [{len(data)} x i8] c"{escaped}"')
        return Raw(f"ptr {where}", name)

    def allocate(self, spelling: str) -> Raw:
        name = self._fresh("%v")
        space = f"addrspace({self.stack_space})" if self.stack_space else ""
        self._allocations.append(f"  {name} = alloca {spelling}{space and ', '}{space}")
        return Raw(f"ptr {space}".rstrip(), name)

    def slot(self, type: Type) -> Alloca:
        return Alloca(self, type, self.allocate(spell(type)))

    def slot_holding(self, value: LlvmValue) -> Alloca:
        slot = self.slot(value.type)
        slot.set(value)
        return slot

    def label(self) -> str:
        return self._fresh("b")

    def start_block(self, label: str) -> None:
        self._lines.append(f"{label}:")

    def jump(self, label: str) -> None:
        self.emit(f"br label %{label}")

    def branch(self, condition: LlvmValue, if_true: str, if_false: str, suffix: str = "") -> None:
        self.emit(f"br {condition.typed}, label %{if_true}, label %{if_false}{suffix}")

    @contextmanager
    def when(self, condition: LlvmValue) -> Iterator[None]:
        inside, after = self.label(), self.label()
        self.branch(condition, inside, after)
        self.start_block(inside)
        yield
        self.jump(after)
        self.start_block(after)

    def begin_loop(self) -> str:
        top = self.label()
        self.jump(top)
        self.start_block(top)
        return top

    def repeat_if(self, condition: LlvmValue, top: str) -> None:
        """Ends the loop that began at `top`. No later pass may unroll it."""
        after, loop = self.label(), self.distinct_metadata('!{!"llvm.loop.unroll.disable"}')
        self.branch(condition, top, after, f", !llvm.loop {loop}")
        self.start_block(after)

    def module(self, signature: str) -> str:
        body = [*self._allocations, *self._lines, "  ret void"]
        head = [*self._types.values(), f"define {signature} {{"]
        return "\n".join([*head, *body, "}", *self._globals, ""])


def listed(arguments: Sequence[Typed]) -> str:
    return ", ".join(argument.typed for argument in arguments)
