"""A GGUF file's tensors as a family asks for them. Matrices are read a slab of rows at a time."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.errors import ModelError, UnsupportedError
from fusewright.graph import builder as b
from fusewright.llm.checkpoint.gguf.blocks import REARRANGEMENTS, Rearrangement
from fusewright.llm.checkpoint.gguf.header import FLOATS, GgufHeader, trusting_metadata
from fusewright.llm.checkpoint.gguf.names import Restored, restored_tensors
from fusewright.llm.checkpoint.matrices import Dense, WeightMatrix
from fusewright.llm.checkpoint.packed import PackedMatrix
from fusewright.llm.checkpoint.slabs import filled, layout_of
from fusewright.llm.checkpoint.store import TensorStore
from fusewright.ops.packed import Encoding, Table

_SLAB_BYTES = 1 << 22
_CACHED_BYTES = 1 << 18  # rearranging is twice as quick if it stays within the CPU's cache


class GgufStore(TensorStore):
    def __init__(self, header: GgufHeader, config: Mapping[str, Any]) -> None:
        super().__init__({}, config)
        with trusting_metadata(header):
            self._restored = restored_tensors(header, config)
        self._unread = set(self._restored)

    def has(self, name: str) -> bool:
        return name in self._restored

    def vector(self, name: str, *shape: int) -> Array:
        tensor = self._checked(name, shape)
        values = np.concatenate([*_slabs(tensor)]).view(tensor.parts[0].floats().numpy)
        return (tensor.change(values) if tensor.change else values).reshape(shape)

    def matrix(self, name: str, *shape: int, transposed: bool = False) -> WeightMatrix:
        """A file has no `transposed` matrices."""
        tensor = self._checked(name, shape)
        if (first := tensor.parts[0]).format in FLOATS:
            return _Floats(tensor, shape)
        if (blocks := REARRANGEMENTS.get(first.format)) is None:
            raise UnsupportedError(
                f"{first.name} is stored as {first.format}, which is not supported, only "
                + ", ".join([*FLOATS, *REARRANGEMENTS])
            )
        encoding = blocks.encoding
        if tensor.columns is not None:
            encoding = _within_runs(encoding, shape[-1] // len(tensor.columns), first.name)
        return PackedMatrix(shape, encoding, partial(_rearranged, tensor, shape, blocks, encoding))

    def unread(self) -> Iterator[str]:
        """No config turns a file's biases off."""
        return iter(sorted(self._unread))

    def _checked(self, name: str, shape: Sequence[int]) -> Restored:
        if (tensor := self._restored.get(name)) is None:
            raise ModelError(f"the file has no tensor for {name!r}")
        sizes = [*(first := tensor.parts[0]).shape]
        sizes[first.row_axis] = tensor.count
        if [n for n in sizes if n > 1] != [n for n in shape if n > 1]:
            raise ModelError(f"{first.name} is {sizes}, but the metadata makes it {[*shape]}")
        self._unread.discard(name)
        return tensor


@dataclass(frozen=True, eq=False)
class _Floats(WeightMatrix):
    stored: Restored
    sizes: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.sizes

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.stored.parts[0].floats().bytes

    @property
    def form(self) -> Hashable:
        return Dense

    def read(self) -> Sequence[Array]:
        layout = [(self.stored.parts[0].floats(), self.shape)]
        return filled(layout, ([slab] for slab in self.slabs()))

    def slabs(self) -> Iterator[Array]:
        dtype = self.stored.parts[0].floats().numpy
        for slab in _slabs(self.stored):
            yield _columns(slab.reshape(-1).view(dtype).reshape(-1, self.shape[-1]), self.stored)

    def decode(self, arrays: Sequence[b.Proxy], dtype: DType) -> b.Proxy:
        return arrays[0].cast(dtype)


def _slabs(tensor: Restored) -> Iterator[Array]:
    """All its rows in order, as [rows, bytes]."""
    first = tensor.parts[0]
    count, batch = first.rows, math.prod(first.shape[: first.row_axis])
    if tensor.rows is None:
        total = batch * count
        step = total if first.row_axis == -1 else -(-_SLAB_BYTES * total // first.data.nbytes)
        for start in range(0, total, step):
            yield first.read_rows(start, min(start + step, total))
        return
    for start in range(0, batch * count, count):
        parts = [part.read_rows(start, start + count) for part in tensor.parts]
        yield (np.concatenate(parts) if parts[1:] else parts[0])[tensor.rows]


def _columns(rows: Array, tensor: Restored) -> Array:
    if tensor.columns is None:
        return rows
    return rows.reshape(len(rows), len(tensor.columns), -1)[:, tensor.columns].reshape(rows.shape)


def _within_runs(encoding: Encoding, run: int, name: str) -> Encoding:
    """For runs of columns that change places. A scale that two of them share is repeated."""
    if run % (8 // min(encoding.planes)):
        raise UnsupportedError(f"{name} with heads of {run} cannot be read packed")

    def narrowed(tables: Sequence[Table]) -> tuple[Table, ...]:
        return tuple(replace(x, columns=math.gcd(x.columns or run, run)) for x in tables)

    return replace(encoding, scales=narrowed(encoding.scales), offsets=narrowed(encoding.offsets))


def _rearranged(
    tensor: Restored, shape: Sequence[int], blocks: Rearrangement, encoding: Encoding
) -> Sequence[Array]:
    layout = layout_of(encoding, shape)
    count = shape[-1] // max(table.columns or 1 for table in blocks.encoding.tables)  # in a row

    def tables(slab: Array) -> Iterator[Array]:
        made = blocks.apply(slab.reshape(len(slab) * count, -1))
        for array, (_, (*_, entries)) in zip(made, layout, strict=True):
            copies = len(slab) * entries // array.size
            array = array.repeat(copies, -1) if copies > 1 else array
            yield _columns(array.reshape(len(slab), entries), tensor)

    slabs = (
        piece
        for slab in _slabs(tensor)
        for piece in np.array_split(slab, min(-(-slab.nbytes // _CACHED_BYTES), len(slab)))
    )
    return filled(layout, map(tables, slabs))
