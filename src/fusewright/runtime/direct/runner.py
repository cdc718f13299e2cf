"""A traced kernel that is ready for arguments, and the block that they are packed in."""

from __future__ import annotations

import struct
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.core.system import forking
from fusewright.errors import InputError
from fusewright.kernel.arguments import Traced
from fusewright.runtime import dlpack
from fusewright.runtime.direct.arrays import Description
from fusewright.runtime.workspace import address_table
from fusewright.simulator import Report

_SLOTS = {DType.I32: "i4x", DType.U32: "I4x", DType.F32: "f4x"}
_SLOTS |= {DType.I64: "q", DType.U64: "Q", DType.F64: "d"}

REPEATS = 7  # of a timed launch


class Runner(ABC):
    """Its `table` has 8 bytes for each parameter and each scalar. Hold `lock` while it is used."""

    name: str  # of the device
    has_clock = True

    def __init__(self, traced: Traced, tensors: Sequence[Description]) -> None:
        kernel = traced.kernel
        self.traced, self.tensors, self.lock = traced, tensors, forking.lock()
        self.table = address_table([0] * (len(kernel.parameters) + len(kernel.scalars)))
        slots = "Q" * len(kernel.parameters) + "".join(_SLOTS[s.dtype] for s in kernel.scalars)
        self.layout = struct.Struct(f"={slots}")
        self._again = traced.sources[len(tensors) :]
        self._bytes = memoryview(self.table.view(np.uint8))  # type: ignore[arg-type,unused-ignore]

    @abstractmethod
    def run(self, addresses: Sequence[int], scalars: Sequence[Any], blocks: int) -> Report | None:
        """`addresses` has one for each tensor."""

    @abstractmethod
    def time(self, addresses: Sequence[int], scalars: Sequence[Any], blocks: int) -> float:
        """The seconds of a launch on copies of what it writes."""

    def pack(self, addresses: Sequence[int], scalars: Sequence[Any], *own: int) -> None:
        if self._again:
            addresses = [*addresses, *(addresses[source] for source in self._again)]
        try:
            self.layout.pack_into(self._bytes, 0, *addresses, *own, *scalars)
        except (struct.error, OverflowError, TypeError):
            for scalar, given in zip(self.traced.kernel.scalars, scalars, strict=True):
                try:
                    struct.pack(f"={_SLOTS[scalar.dtype]}", given)
                except (struct.error, OverflowError, TypeError):
                    raise self.refusal(scalar.name, f"{given!r} is not {scalar.dtype}") from None
            raise

    def check_alignment(self, addresses: Sequence[int], needs: Sequence[int]) -> None:
        for tensor, address, needed in zip(
            self.traced.kernel.parameters, addresses, needs, strict=False
        ):
            if address % needed:
                problem = f"it is accessed {needed} bytes at a time, and not aligned to that"
                raise self.refusal(tensor.name, f"{problem}; pass a copy")

    def refusal(self, argument: str, problem: str) -> InputError:
        return InputError(f"argument `{argument}` of {self.traced.kernel.name}: {problem}")

    def host_arrays(self, addresses: Sequence[int]) -> list[Array]:
        """Each tensor's span, flat. The caller keeps the memory alive."""
        return [
            dlpack.ExportedMemory(
                address, t.type.dtype.numpy, (t.type.span,), None, None
            ).as_host_array()
            for address, t in zip(addresses, self.tensors, strict=True)
        ]
