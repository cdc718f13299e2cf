"""Values, and what one thread computes from them."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum

from fusewright.core.dtypes import DType
from fusewright.core.index import Index
from fusewright.core.scalar import Op


@dataclass(frozen=True)
class Type:
    """A scalar, or a vector of any `width` within one thread."""

    dtype: DType
    width: int = 1

    def __str__(self) -> str:
        return str(self.dtype) if self.width == 1 else f"{self.dtype}x{self.width}"


@dataclass(frozen=True, eq=False)
class Ssa:
    type: Type


@dataclass(frozen=True, eq=False)
class Register:
    """A thread's own mutable register."""

    type: Type


@dataclass(frozen=True, eq=False)
class Scalar:
    """A 32- or 64-bit number that each launch passes by value."""

    name: str
    dtype: DType
    extent: Index | None = None  # what the host works it out from, unless a caller gives it


class Coordinate(Enum):
    THREAD = "thread"  # within its block
    BLOCK = "block"


@dataclass(frozen=True, eq=False)
class Statement:
    line: str = field(default="", kw_only=True)  # "file:line" of the source that traced it


Body = tuple[Statement, ...]


@dataclass(frozen=True, eq=False)
class Producer(Statement):
    result: Ssa


@dataclass(frozen=True, eq=False)
class Literal(Producer):
    elements: tuple[float, ...]  # one for each of the width; each is exact in the type


@dataclass(frozen=True, eq=False)
class Position(Producer):
    """The number of this thread or block, as an int32."""

    place: Coordinate


@dataclass(frozen=True, eq=False)
class Argument(Producer):
    """The value of one of the kernel's `scalars`."""

    scalar: Scalar


@dataclass(frozen=True, eq=False)
class Compute(Producer):
    """An elementwise operation, in just its operands' type: never widened, fused or reordered.

    Operands have the result's width, except that BITCAST keeps the number of bits instead.
    A `fast` one on floats may be fused or reordered with other fast ones, or approximated.
    """

    op: Op
    operands: tuple[Ssa, ...]
    fast: bool = False


@dataclass(frozen=True, eq=False)
class MergeBits(Producer):
    """`(word & mask) ^ fill` on a uint32, which is one instruction on most GPUs."""

    word: Ssa
    mask: int
    fill: int


@dataclass(frozen=True, eq=False)
class Dot2(Producer):
    """`c + a[0]*b[0] + a[1]*b[1]` of 16-bit floats into a float32. Subnormals may be lost."""

    a: Ssa
    b: Ssa
    c: Ssa


@dataclass(frozen=True, eq=False)
class IntegerDot(Producer):
    """Adds to each element of `c` the products of its equal share of `a` and `b`.

    Their sum saturates if `c` is of int16, and its addition wraps.
    """

    a: Ssa
    b: Ssa
    c: Ssa


@dataclass(frozen=True, eq=False)
class Permute(Producer):
    """Picks elements from the concatenation of `sources`: splat, extract, join and shuffle."""

    sources: tuple[Ssa, ...]
    picks: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Get(Producer):
    variable: Register


@dataclass(frozen=True, eq=False)
class Set(Statement):
    variable: Register
    value: Ssa


@dataclass(frozen=True, eq=False)
class Print(Statement):
    """C's `printf`. Each value is a scalar: int64 for `%lld`, uint64 `%llu`, and float64 `%g`."""

    format: str
    values: tuple[Ssa, ...]
