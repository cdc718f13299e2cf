"""Element types. Packed weights are bit fields of these, and need no type of their own."""

from __future__ import annotations

import re
from enum import Enum
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from fusewright.errors import UnsupportedError

Array = NDArray[Any]


class DType(Enum):
    BOOL = "bool"
    I8 = "int8"
    I16 = "int16"
    I32 = "int32"
    I64 = "int64"
    U8 = "uint8"
    U16 = "uint16"
    U32 = "uint32"
    U64 = "uint64"
    F8E4M3 = "float8_e4m3fn"  # has no infinity: what overflows is NaN
    F8E5M2 = "float8_e5m2"
    F8E4M3FNUZ = "float8_e4m3fnuz"  # gfx942's: no infinity, and NaN has the bits of -0
    F8E5M2FNUZ = "float8_e5m2fnuz"
    F16 = "float16"
    BF16 = "bfloat16"
    F32 = "float32"
    F64 = "float64"
    # The coded types have a byte for each element, and no arithmetic: see `graph/builder/codes.py`.
    I4 = "int4"
    U4 = "uint4"
    I2 = "int2"
    U2 = "uint2"
    F4E2M1 = "float4_e2m1fn"
    F6E2M3 = "float6_e2m3fn"
    F6E3M2 = "float6_e3m2fn"
    F8E8M0 = "float8_e8m0fnu"

    __hash__ = object.__hash__  # an Enum's own is slow, and types are in most keys

    def __init__(self, name: str) -> None:
        self.numpy: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name, name))
        self.bytes: int = self.numpy.itemsize
        self.bits: int = 8 * self.bytes
        self.code_bits: int = int(match[0]) if (match := re.search(r"\d+", name)) else self.bits
        self.is_coded: bool = self.code_bits < 8 or name == "float8_e8m0fnu"
        self.is_float: bool = "float" in name and not self.is_coded
        self.is_integer: bool = "int" in name and not self.is_coded
        self.is_signed: bool = self.is_integer and name.startswith("int")
        self.is_fnuz: bool = name.endswith("fnuz")

    @staticmethod
    def of(dtype: DTypeLike) -> DType:
        if found := _BY_NUMPY.get(dtype := np.dtype(dtype)):
            return found
        name = dtype.name  # which is slow, and the same in either byte order
        try:
            return DType(name)
        except ValueError:
            raise UnsupportedError(f"the element type {name} is not supported") from None

    @cached_property
    def wide(self) -> DType:
        """The type that arithmetic on this one is done in."""
        return DType.F32 if self.is_float and self.bits < 32 else self

    @cached_property
    def limits(self) -> tuple[float, float]:
        """The least and the greatest value, infinities included."""
        if self is DType.F8E4M3 or self.is_fnuz:
            return -self.largest_finite, self.largest_finite
        if self.is_float:
            return -np.inf, np.inf
        if self is DType.BOOL:
            return 0, 1
        info = np.iinfo(self.numpy)
        return int(info.min), int(info.max)

    @cached_property
    def largest_finite(self) -> float:
        """The greatest number of a float type."""
        return float(self._float_info.max)

    @property
    def mantissa_bits(self) -> int:
        """How many bits of a float's significand are stored."""
        return int(self._float_info.nmant)

    @property
    def _float_info(self) -> Any:
        return ml_dtypes.finfo(self.numpy)  # type: ignore[no-untyped-call,unused-ignore]

    def __str__(self) -> str:
        return self.name.lower()


_BY_NUMPY = {dtype.numpy: dtype for dtype in DType}
ARITHMETIC_TYPES = tuple(dtype for dtype in DType if not dtype.is_coded)
