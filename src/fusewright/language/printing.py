"""Printing from a running kernel."""

from __future__ import annotations

from fusewright.core.dtypes import DType
from fusewright.kernel import ir
from fusewright.language.tracer import current, error
from fusewright.language.values import Value

_MOST_NUMBERS = 32  # that CUDA's printf takes
_CONVERSIONS = {DType.I64: "%lld", DType.U64: "%llu", DType.F64: "%g"}


def print(*things: object, sep: str = " ", end: str = "\n") -> None:
    """Each thread that comes here prints its own values. Anything else is turned to text now."""
    numbers: list[Value] = []

    def text(thing: object) -> str:
        if not isinstance(thing, Value):
            return str(thing).replace("%", "%%")
        is_unsigned = thing.dtype is DType.U64
        wide = DType.F64 if thing.dtype.is_float else DType.U64 if is_unsigned else DType.I64
        numbers.extend(thing.to(wide))
        fields = ", ".join([_CONVERSIONS[wide]] * thing.width)
        return fields if thing.width == 1 else f"[{fields}]"

    format_ = text(sep).join(map(text, things)) + text(end)
    if len(numbers) > _MOST_NUMBERS:
        raise error(f"one print takes up to {_MOST_NUMBERS} numbers, not {len(numbers)}")
    current().add(ir.Print, format_, tuple(number.ir for number in numbers))
