"""Vectors of any width, for instructions that take one whole register."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fusewright.target.llvm import vectors
from fusewright.target.llvm.builder import LlvmValue


def by_registers(
    function: Callable[..., LlvmValue], operands: Sequence[LlvmValue], lanes: int
) -> LlvmValue:
    """In pieces with so many elements of the last operand, which is as wide as the result."""
    width = operands[-1].width

    def pieces(x: LlvmValue) -> list[LlvmValue]:
        size = lanes * x.width // width
        x = vectors.padded(x, size)
        return [vectors.permute([x], range(n, n + size)) for n in range(0, x.width, size)]

    whole = vectors.join([*map(function, *map(pieces, operands))])
    return whole if whole.width == width else vectors.permute([whole], range(width))
