"""A checkpoint's matrices, which are read late. Kernels decode them as they multiply."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.errors import UnsupportedError
from fusewright.graph import builder as b
from fusewright.llm.checkpoint.files import Stored
from fusewright.ops import experts

Source = Array | Stored

_SLAB_BYTES = 1 << 22
_MIXED = "are not supported within one layer"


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

    @property
    def storage(self) -> Hashable:
        """Matrices can be stacked if they agree in this."""
        return self.form

    @cached_property
    def arrays(self) -> Sequence[Array]:
        return self.read()

    @abstractmethod
    def read(self) -> Sequence[Array]:
        """Makes its arrays anew."""

    def slabs(self) -> Iterator[Array]:
        """All rows of a matrix of floats in order, a few at a time."""
        (values,) = self.read()
        yield values.reshape(-1, self.shape[-1])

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
        return self if stop - start == self.shape[axis] else self._part(axis, start, stop)

    def _part(self, axis: int, start: int, stop: int) -> WeightMatrix:
        return _Cut(self, axis, start, stop)

    def stack(self, matrices: Sequence[WeightMatrix]) -> WeightMatrix:
        """It is the first of them."""
        return _Stacked(matrices)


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

    def slabs(self) -> Iterator[Array]:
        source, (rows, columns) = self.source, self.shape[-2:]
        if not isinstance(source, Stored):
            yield from super().slabs()
            return
        line = columns * source.dtype.itemsize
        size = line * (rows if self.transposed else -(-_SLAB_BYTES // line))
        for start in range(0, source.nbytes, size):
            values = source.read_bytes(start, size).view(source.dtype)
            yield values.reshape(columns, -1).T if self.transposed else values.reshape(-1, columns)

    def decode(self, arrays: Sequence[b.Proxy], dtype: DType) -> b.Proxy:
        return arrays[0].cast(dtype)


class _Rearranged(WeightMatrix):
    """It has the floats of another."""

    like: WeightMatrix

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
        whole, done = None, 0
        for slab in self.slabs():
            whole = np.empty(self.shape, slab.dtype) if whole is None else whole
            whole.reshape(-1, self.shape[-1])[done : done + len(slab)] = slab
            done += len(slab)
        assert whole is not None
        return [whole]

    def slabs(self) -> Iterator[Array]:
        done = 0
        for slab in self.like.slabs():
            rows, done = np.arange(done, done + len(slab)) % self.like.shape[-2], done + len(slab)
            if self.axis == -1:
                yield slab[:, self.start : self.stop]
            elif (own := (self.start <= rows) & (rows < self.stop)).any():
                yield slab[own]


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
        return read_stacked(self._matrices)

    def slabs(self) -> Iterator[Array]:
        return (slab for each in self._matrices for slab in each.slabs())


def read_stacked(matrices: Sequence[WeightMatrix]) -> list[Array]:
    """It holds only one of them twice."""
    wholes: list[Array] = []
    for place, matrix in enumerate(matrices):
        arrays = matrix.read()
        wholes = wholes or [np.empty((len(matrices), *x.shape), x.dtype) for x in arrays]
        for whole, array in zip(wholes, arrays, strict=True):
            if whole.dtype != array.dtype:
                raise UnsupportedError(f"experts of both {whole.dtype} and {array.dtype} {_MIXED}")
            whole[place] = array
    return wholes


def stacked(matrices: Sequence[WeightMatrix]) -> WeightMatrix:
    """Experts that are stored one by one, as [experts, rows, columns]."""
    if len({each.storage for each in matrices}) > 1:
        raise UnsupportedError(f"experts that are quantised in different ways {_MIXED}")
    return matrices[0].stack(matrices)
