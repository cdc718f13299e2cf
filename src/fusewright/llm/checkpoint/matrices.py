"""The formats that a checkpoint's matrices are held in. Kernels decode them as they read."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.graph import builder as b
from fusewright.llm.checkpoint.files import Stored
from fusewright.llm.quantizing import GROUP, SCALE_TYPE, quantize_groups
from fusewright.ops import quantized

Source = Array | Stored


@dataclass(frozen=True, eq=False)
class Dense:
    source: Source
    transposed: bool = False  # it is [..., columns, rows]

    @property
    def bytes(self) -> int:
        return self.source.nbytes

    @cached_property
    def arrays(self) -> Sequence[Array]:
        return [np.asarray(self.source)]

    def tensor(self, dtype: DType) -> b.Proxy:
        (values,) = map(b.constant, self.arrays)
        return (b.move_axis(values, -1, -2) if self.transposed else values).cast(dtype)


@dataclass(frozen=True, eq=False)
class Mxfp4:
    blocks: Source  # uint8 [..., groups, 16]: pairs of E2M1 numbers, low nibble first
    exponents: Source  # uint8 [..., groups]: a group's scale is 2 ** (exponent - 127)

    @property
    def bytes(self) -> int:
        return self.blocks.nbytes + self.exponents.nbytes

    @cached_property
    def arrays(self) -> Sequence[Array]:
        blocks, exponents = np.asarray(self.blocks), np.asarray(self.exponents)
        return blocks.reshape(*exponents.shape[:-1], -1), exponents

    def tensor(self, dtype: DType) -> b.Proxy:
        blocks, exponents = map(b.constant, self.arrays)
        values = quantized.e2m1(quantized.unpack(blocks, 4), dtype)
        bits = exponents.cast(DType.U16 if dtype is DType.BF16 else DType.U32)
        scales = (bits * (1 << dtype.mantissa_bits)).bitcast(dtype)
        return values * b.repeat(scales, -1, GROUP, values.shape[-1])


@dataclass(frozen=True, eq=False)
class Quantized:
    """Unsigned codes around half their range, times a scale for each group."""

    source: Source
    bits: int
    transposed: bool = False

    @property
    def bytes(self) -> int:
        groups = math.prod(self.source.shape) // GROUP
        return groups * (GROUP * self.bits // 8 + SCALE_TYPE.bytes)

    @cached_property
    def arrays(self) -> Sequence[Array]:
        values = np.asarray(self.source)
        values = values.swapaxes(-1, -2) if self.transposed else values
        parts = quantize_groups(values.reshape(-1, GROUP), self.bits)
        return [each.reshape(*values.shape[:-1], -1) for each in parts]

    def tensor(self, dtype: DType) -> b.Proxy:
        packed, scales = map(b.constant, self.arrays)
        codes = quantized.unpack(packed, self.bits)
        return quantized.dequantize_blocks(codes, scales.cast(dtype), 2 ** (self.bits - 1), GROUP)


# [..., rows, columns]. Its `arrays` are read or made on first use. Every graph reads the same ones,
# so a device holds them once.
WeightMatrix = Dense | Mxfp4 | Quantized
