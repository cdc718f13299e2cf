"""What a kernel asks of the arrays that it is launched on."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum

from fusewright.core.dtypes import DType
from fusewright.core.index import Index
from fusewright.errors import InputError
from fusewright.kernel import ir
from fusewright.kernel.uses import uses_in

_WIDEST_ACCESS = 16  # bytes
_MOST_ELEMENTS = 2**31 - 1  # so that offsets have 32 bits


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements, and not negative
    varies: bool = False  # it is a vector, of which a run has only the front

    @staticmethod
    def dense(dtype: DType, shape: tuple[int, ...]) -> TensorType:
        return TensorType(dtype, shape, tuple(math.prod(shape[n + 1 :]) for n in range(len(shape))))

    @property
    def bytes(self) -> int:
        return self.span * self.dtype.bytes

    @property
    def span(self) -> int:
        """The elements from its first to its last."""
        reach = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else reach + 1

    @property
    def row_span(self) -> int:
        return TensorType(self.dtype, self.shape[1:], self.strides[1:]).span

    def with_most_rows(self) -> TensorType:
        """The one type that serves every first extent, or every one that needs 64-bit offsets."""
        rows = (_MOST_ELEMENTS - self.row_span) // max(self.strides[0], 1) + 1
        rows = min(rows, _MOST_ELEMENTS) if self.span <= _MOST_ELEMENTS else _MOST_ELEMENTS
        return replace(self, shape=(rows, *self.shape[1:]))


class Placeholder:
    """Stands for a dense row-major array, in an operator or where a kernel is only compiled."""

    def __init__(self, shape: Iterable[int], dtype: DType) -> None:
        self.shape, self.dtype = tuple(map(operator.index, shape)), dtype
        if min(self.shape, default=0) < 0 or not isinstance(dtype, DType):
            raise InputError(f"{self} needs extents of 0 or more, and a type such as fl.float32")
        self.size, self.type = math.prod(self.shape), TensorType.dense(dtype, self.shape)

    def __repr__(self) -> str:
        return f"Placeholder({self.shape}, {self.dtype})"


class Collective(Enum):
    """What the ranks of a group make of the tensor that each has."""

    ALL_REDUCE = "all_reduce"
    ALL_GATHER = "all_gather"
    BROADCAST = "broadcast"


@dataclass(frozen=True, eq=False)
class Traced:
    """A user's kernel. Its first parameters are its tensors, and any others describe them again.

    Its scalars are the user's, then the rows of each dynamic tensor, then the grid's extents.
    """

    kernel: ir.Kernel
    sources: tuple[int, ...]  # the tensor that each parameter stands for
    alignments: tuple[int, ...]  # the bytes that must divide each tensor's address on a GPU
    # If its accesses are checked: a last parameter gets the number, from 1, of one that failed.
    checked: tuple[str, ...]
    most_count: int  # of blocks, and of a dynamic tensor's rows, for which it is right
    blocks: Index | None = None  # of a routine's launch, where run-time extents decide them
    collective: Collective | None = None  # which runs in the kernel's place

    def writes(self, tensor: int) -> bool:
        return self.kernel.parameters[tensor].access is ir.Access.WRITE


def written(kernel: ir.Kernel) -> set[ir.Memory]:
    return {use.memory for use in uses_in(kernel.body) if use.kind.writes}


def alignments(kernel: ir.Kernel) -> dict[ir.Memory, int]:
    """In bytes, as the widest access to each parameter has it."""
    found: dict[ir.Memory, int] = {each: each.dtype.bytes for each in kernel.parameters}
    for memory, _, run, alignment in uses_in(kernel.body):
        size = min(run, alignment) * memory.dtype.bytes
        found[memory] = max(found.get(memory, 1), min(1 << size.bit_length() - 1, _WIDEST_ACCESS))
    return found
