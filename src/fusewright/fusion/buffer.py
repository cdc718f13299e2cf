"""Buffers: the tensors that are stored in global memory."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

from fusewright.core.dtypes import Array, DType


class Role(Enum):
    INPUT = "input"  # named as in the model
    OUTPUT = "output"  # named as in the model; one launch writes it, and later ones may read it
    STATE = "state"  # an input that launches update in place
    CONSTANT = "constant"  # holds `data`
    PACKED = "packed"  # a constant in another layout, written once when the program is loaded
    TEMPORARY = "temporary"  # lives from the launch that writes it to the last that reads it
    COUNTER = "counter"  # zero at load, and zero again after each launch that uses it
    FAULT = "fault"  # one uint32 that its launch sets on a bad index or divisor


@dataclass(frozen=True, eq=False, repr=False)
class Buffer:
    """A dense row-major array. Its shape may have run-time extents."""

    name: str
    role: Role
    dtype: DType
    shape: tuple[int, ...]
    data: Array | None = None

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def bytes(self) -> int:
        return self.size * self.dtype.bytes

    @property
    def is_constant(self) -> bool:
        return self.role in (Role.CONSTANT, Role.PACKED)

    def __repr__(self) -> str:
        return self.name
