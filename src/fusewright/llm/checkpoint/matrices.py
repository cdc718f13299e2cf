"""The formats that a checkpoint's matrices are held in. Kernels decode them as they read."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.graph import builder as b
from fusewright.llm.checkpoint.files import Stored
from fusewright.ops import experts, quantized

Source = Array | Stored
MXFP4_GROUP = 32


class WeightMatrix(ABC):
    """[..., rows, columns]. Every graph reads the same `arrays`, so a device holds them once."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @property
    @abstractmethod
    def bytes(self) -> int: ...

    @property
    def unit(self) -> int:
        """The columns that cannot be parted."""
        return 1

    @property
    def form(self) -> Hashable:
        """All that its graph depends on, beside its arrays' types and shapes."""
        return type(self)

    @cached_property
    def arrays(self) -> Sequence[Array]:
        return self.read()

    @abstractmethod
    def read(self) -> Sequence[Array]:
        """Makes its arrays anew."""

    @abstractmethod
    def decode(self, arrays: Sequence[b.Proxy], dtype: DType) -> b.Proxy: ...

    def tensor(self, dtype: DType) -> b.Proxy:
        return self.decode([*map(b.constant, self.arrays)], dtype)

    def times(self, x: b.Proxy) -> b.Proxy:
        """Takes [tokens, columns] to [tokens, rows]."""
        return b.matmul(x, b.transpose(self.tensor(x.dtype), (1, 0)))

    def of_experts(self, x: b.Proxy, chosen: b.Proxy) -> b.Proxy:
        """Takes [a, b, columns] through the experts [a, b] to [a, b, rows]."""
        return experts.Projection(self.tensor(x.dtype), None)(x, chosen)

    def part(self, axis: int, start: int, stop: int) -> WeightMatrix:
        """Some of its rows (axis -2) or of its columns (-1)."""
        return self if stop - start == self.shape[axis] else _Cut(self, axis, start, stop)


@dataclass(frozen=True, eq=False)
class Dense(WeightMatrix):
    source: Source
    transposed: bool = False  # it is stored as [..., columns, rows]

    @property
    def shape(self) -> tuple[int, ...]:
        *batch, first, second = self.source.shape
        return (*batch, second, first) if self.transposed else self.source.shape

    @property
    def bytes(self) -> int:
        return self.source.nbytes

    def read(self) -> Sequence[Array]:
        values = np.asarray(self.source)
        return [np.ascontiguousarray(values.swapaxes(-1, -2)) if self.transposed else values]

    def decode(self, arrays: Sequence[b.Proxy], dtype: DType) -> b.Proxy:
        return arrays[0].cast(dtype)


@dataclass(frozen=True, eq=False)
class Mxfp4(WeightMatrix):
    blocks: Source  # uint8 [..., groups, 16]: pairs of E2M1 numbers, low nibble first
    exponents: Source  # uint8 [..., groups]: a group's scale is 2 ** (exponent - 127)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.exponents.shape[:-1], self.exponents.shape[-1] * MXFP4_GROUP

    @property
    def bytes(self) -> int:
        return self.blocks.nbytes + self.exponents.nbytes

    @property
    def unit(self) -> int:
        return MXFP4_GROUP

    def read(self) -> Sequence[Array]:
        blocks, exponents = np.asarray(self.blocks), np.asarray(self.exponents)
        return blocks.reshape(*exponents.shape[:-1], -1), exponents

    def decode(self, arrays: Sequence[b.Proxy], dtype: DType) -> b.Proxy:
        blocks, exponents = arrays
        values = quantized.e2m1(quantized.unpack(blocks, 4), dtype)
        bits = exponents.cast(DType.U16 if dtype is DType.BF16 else DType.U32)
        scales = (bits * (1 << dtype.mantissa_bits)).bitcast(dtype)
        return values * b.repeat(scales, -1, MXFP4_GROUP, values.shape[-1])


class _Rearranged(WeightMatrix):
    """It has the format of another."""

    like: WeightMatrix

    @property
    def unit(self) -> int:
        return self.like.unit

    @property
    def form(self) -> Hashable:
        return self.like.form

    def decode(self, arrays: Sequence[b.Proxy], dtype: DType) -> b.Proxy:
        return self.like.decode(arrays, dtype)


@dataclass(frozen=True, eq=False)
class _Cut(_Rearranged):
    like: WeightMatrix
    axis: int
    start: int
    stop: int

    @property
    def shape(self) -> tuple[int, ...]:
        shape = list(self.like.shape)
        shape[self.axis] = self.stop - self.start
        return tuple(shape)

    @property
    def bytes(self) -> int:
        return self.like.bytes * (self.stop - self.start) // self.like.shape[self.axis]

    def read(self) -> Sequence[Array]:
        def cut(array: Array) -> Array:
            size, whole = array.shape[self.axis], self.like.shape[self.axis]
            return array.take(
                range(self.start * size // whole, self.stop * size // whole), self.axis
            )

        return [*map(cut, self.like.read())]


class _Stacked(_Rearranged):
    def __init__(self, matrices: Sequence[WeightMatrix]) -> None:
        self.like, self._matrices = matrices[0], matrices

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self._matrices), *self.like.shape

    @property
    def bytes(self) -> int:
        return sum(each.bytes for each in self._matrices)

    def read(self) -> Sequence[Array]:
        return [*map(np.stack, zip(*(each.read() for each in self._matrices), strict=True))]


def stacked(matrices: Sequence[WeightMatrix]) -> WeightMatrix:
    """Experts that are stored one by one, as [experts, rows, columns]."""
    return _Stacked(matrices)
