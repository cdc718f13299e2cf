"""Values, and what one thread computes from them."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op


@dataclass(frozen=True)
class Type:
    """A scalar, or a vector of any `width` within one thread."""

    dtype: DType
    width: int = 1

    def __str__(self) -> str:
        return str(self.dtype) if self.width == 1 else f"{self.dtype}x{self.width}"


@dataclass(frozen=True, eq=False)
class Value:
    type: Type


@dataclass(frozen=True, eq=False)
class Variable:
    """A thread's own mutable register."""

    type: Type


@dataclass(frozen=True, eq=False)
class Scalar:
    """A 32- or 64-bit number that each launch passes by value."""

    name: str
    dtype: DType


class Place(Enum):
    THREAD = "thread"  # within its block
    BLOCK = "block"


@dataclass(frozen=True, eq=False)
class Statement:
    line: str = field(default="", kw_only=True)  # "file:line" of the source that traced it


Body = tuple[Statement, ...]


@dataclass(frozen=True, eq=False)
class Definition(Statement):
    result: Value


@dataclass(frozen=True, eq=False)
class Literal(Definition):
    elements: tuple[float, ...]  # one for each of the width; each is exact in the type


@dataclass(frozen=True, eq=False)
class Position(Definition):
    """The number of this thread or block, as an int32."""

    place: Place


@dataclass(frozen=True, eq=False)
class Argument(Definition):
    """The value of one of the kernel's `scalars`."""

    scalar: Scalar


@dataclass(frozen=True, eq=False)
class Compute(Definition):
    """An elementwise operation, in just its operands' type: never widened, fused or reordered.

    Operands have the result's width, except that BITCAST keeps the number of bits instead.
    A `fast` one on floats may be fused or reordered with other fast ones, or approximated.
    """

    op: Op
    operands: tuple[Value, ...]
    fast: bool = False


@dataclass(frozen=True, eq=False)
class MergeBits(Definition):
    """`(word & mask) ^ fill` on a uint32, which is one instruction on most GPUs."""

    word: Value
    mask: int
    fill: int


@dataclass(frozen=True, eq=False)
class Dot2(Definition):
    """`c + a[0]*b[0] + a[1]*b[1]` of 16-bit floats into a float32. Subnormals may be lost."""

    a: Value
    b: Value
    c: Value


@dataclass(frozen=True, eq=False)
class Permute(Definition):
    """Picks elements from the concatenation of `sources`: splat, extract, join and shuffle."""

    sources: tuple[Value, ...]
    picks: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Get(Definition):
    variable: Variable


@dataclass(frozen=True, eq=False)
class Set(Statement):
    variable: Variable
    value: Value


@dataclass(frozen=True, eq=False)
class Print(Statement):
    """C's `printf`. Each value is a scalar: int64 for `%lld`, uint64 `%llu`, and float64 `%g`."""

    format: str
    values: tuple[Value, ...]
