"""Prints a kernel as text. What has no notation of its own is shown by its class and fields."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import fields
from enum import Enum
from typing import Any

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.kernel import ir

_INDENT = "  "


def show(kernel: ir.Kernel) -> str:
    """Values are `%0`, `%1` and so on, variables are `$0`, and scalar literals are inline."""
    cap = f", most_registers={kernel.most_registers}" if kernel.most_registers else ""
    header = (
        f"kernel {kernel.name}(blocks={kernel.blocks}, threads={kernel.threads}, "
        f"lanes={kernel.lanes}, resident_blocks={kernel.resident_blocks}{cap}):"
    )
    printer = _Printer()
    memories = (_INDENT + printer.declaration(m) for m in (*kernel.parameters, *kernel.shared))
    scalars = (f"{_INDENT}{each.name}: {each.dtype} = Scalar()" for each in kernel.scalars)
    return "\n".join([header, *memories, *scalars, *printer.body(kernel.body)])


def _number(element: float, dtype: DType) -> str:
    if dtype is DType.BOOL:
        return "true" if element else "false"
    if dtype is DType.F32:  # the shortest text that gives it back
        return str(dtype.numpy.type(element))
    return repr(float(element) if dtype.is_float else int(element))


def _hints(access: ir.Load | ir.Store) -> str:
    aligned = f" align {access.alignment}" if access.alignment > 1 else ""
    return aligned if access.cache is ir.Cache.DEFAULT else f"{aligned} {access.cache.value}"


class _Printer:
    def __init__(self) -> None:
        self._literals: dict[ir.Ssa, str] = {}
        self._values: dict[ir.Ssa, int] = {}
        self._variables: dict[ir.Register, int] = {}

    def declaration(self, memory: ir.Memory) -> str:
        rest = self._record(memory, "name", "dtype", "size")
        return f"{memory.name}: {memory.dtype}[{memory.size}] = {rest}"

    def body(self, body: ir.Body) -> list[str]:
        lines = [line for statement in body for line in self._lines(statement)]
        return [_INDENT + line for line in lines or ["pass"]]

    def _lines(self, statement: ir.Statement) -> Iterator[str]:
        name = self._text
        match statement:
            case ir.Literal(result=result, elements=(element,)):
                self._literals[result] = _number(element, result.type.dtype)
            case ir.Producer(result=result):
                yield f"{name(result)}: {result.type} = {self._expression(statement)}"
            case ir.If(condition=condition, then=then, otherwise=otherwise):
                yield f"if {name(condition)}:"
                yield from self.body(then)
                if otherwise:
                    yield "else:"
                    yield from self.body(otherwise)
            case ir.For(counter=counter, start=start, stop=stop, step=step, unroll=unroll):
                bounds = f"{name(start)}, {name(stop)}" + (f", {step}" if step != 1 else "")
                unrolled = f" unroll {unroll}" if unroll != 1 else ""
                yield f"for {name(counter)}: {counter.type} in range({bounds}){unrolled}:"
                yield from self.body(statement.body)
            case ir.While(going=going, body=body):
                yield f"while {name(going)}:"
                yield from self.body(body)
            case ir.Roles():
                for role, warps in statement.members.items():
                    registers = f" with {role.registers} registers" if role.registers else ""
                    yield f"role of warps {warps.start}:{warps.stop}{registers}:"
                    yield from self.body(role.body)
            case ir.Set(variable=variable, value=value):
                yield f"{name(variable)} = {name(value)}"
            case ir.Store(value=value):
                yield f"{self._element(statement, value)} = {name(value)}{_hints(statement)}"
            case ir.BulkCopy(transfers=parts) | ir.WgmmaBatch(products=parts):
                yield self._record(statement, "transfers", "products") + ":"
                yield from (_INDENT + self._record(each) for each in parts)
            case _:
                yield self._record(statement)

    def _expression(self, statement: ir.Producer) -> str:
        name, result = self._text, statement.result
        match statement:
            case ir.Literal(elements=elements):
                return f"[{', '.join(_number(each, result.type.dtype) for each in elements)}]"
            case ir.Compute(op=Op.CAST | Op.BITCAST as op, operands=(operand,)):
                return f"{op.value}({name(operand)}: {operand.type})"
            case ir.Compute(op=op, operands=operands, fast=fast):
                return f"{op.value}({', '.join(map(name, operands))})" + " fast" * fast
            case ir.Position(place=place):
                return place.value
            case ir.Get(variable=variable):
                return name(variable)
            case ir.Load():
                return self._element(statement, result) + _hints(statement)
        return self._record(statement, "result")

    def _element(self, access: ir.Load | ir.Store, value: ir.Ssa) -> str:
        run = f" +: {value.type.width}" if value.type.width > access.offset.type.width else ""
        run += f" if {self._text(access.mask)}" if access.mask else ""
        return f"{access.memory.name}[{self._text(access.offset)}{run}]"

    def _record(self, holder: ir.Statement | ir.Part | ir.Memory, *omitted: str) -> str:
        """Fields that have their defaults are left out too."""
        shown = (
            f"{each.name}={self._text(held)}"
            for each in fields(holder)
            if each.name not in ("line", *omitted)
            and (held := getattr(holder, each.name)) != each.default
        )
        return f"{type(holder).__name__}({', '.join(shown)})"

    def _text(self, thing: Any) -> str:
        match thing:
            case ir.Ssa() if thing in self._literals:
                return self._literals[thing]
            case ir.Ssa():
                return f"%{self._values.setdefault(thing, len(self._values))}"
            case ir.Register():
                return f"${self._variables.setdefault(thing, len(self._variables))}"
            case Enum():
                return thing.name.lower()
            case tuple():
                return f"[{', '.join(map(self._text, thing))}]"
        if isinstance(thing, ir.Part):
            return self._record(thing)
        return getattr(thing, "name", repr(thing))  # a memory, a scalar and an atom have names
