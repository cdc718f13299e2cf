"""Matrices that stay packed, in the one layout that every format is rearranged into."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from weakref import WeakValueDictionary

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.core.system import forking
from fusewright.errors import UnsupportedError
from fusewright.graph import builder as b
from fusewright.llm.checkpoint.matrices import WeightMatrix, read_stacked
from fusewright.ops.experts import Projection
from fusewright.ops.packed import Encoding, times_gains

_orders: WeakValueDictionary[Hashable, Array] = WeakValueDictionary()
_sharing = forking.lock()  # several threads load a checkpoint


class PackedMatrix(WeightMatrix):
    """`read` makes the arrays of the encoding's tables."""

    def __init__(
        self, shape: Sequence[int], encoding: Encoding, read: Callable[[], Sequence[Array]]
    ) -> None:
        self._shape, self.encoding, self._read = tuple(shape), encoding, read

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def bytes(self) -> int:
        *rows, columns = self.shape
        return math.prod(rows) * sum(
            x.entries(columns) * x.held.bytes for x in self.encoding.tables
        )

    @property
    def unit(self) -> int:
        return math.lcm(*(table.columns or 1 for table in self.encoding.tables))

    @property
    def form(self) -> Hashable:
        return self.encoding, self.shape[-1]

    def read(self) -> Sequence[Array]:
        return [*map(np.ascontiguousarray, self._read())]

    def decode(self, arrays: Sequence[b.Proxy], dtype: DType) -> b.Proxy:
        weights, gains = self.encoding.decode(arrays, self.shape[-1], dtype)
        return weights if gains is None else times_gains(weights, gains)

    def times(self, x: b.Proxy) -> b.Proxy:
        return self.product(self.arrays, x, None)

    def of_experts(self, x: b.Proxy, chosen: b.Proxy) -> b.Proxy:
        return self.product(self.arrays, x, chosen)

    def product(self, arrays: Sequence[Array], x: b.Proxy, chosen: b.Proxy | None) -> b.Proxy:
        weights, gains = self.encoding.decode([*map(b.constant, arrays)], self.shape[-1], x.dtype)
        if chosen is None:
            y = b.matmul(x, b.transpose(weights, (1, 0)))
        else:
            y = Projection(weights, None)(x, chosen)
            gains = None if gains is None else b.gather(gains, chosen)
        return y if gains is None else times_gains(y, b.squeeze(gains, -1))

    def _part(self, axis: int, start: int, stop: int) -> PackedMatrix:
        shape = list(self.shape)
        if axis == -1 and (start % self.unit or (stop % self.unit and stop < shape[-1])):
            raise UnsupportedError(
                f"groups of {self.unit} columns cannot be parted at {start} and {stop}"
            )
        shape[axis] = stop - start

        def cut(array: Array, columns: int | None) -> Array:
            if axis == -2:
                return array[..., start:stop, :].copy()
            return array[..., start // columns : -(-stop // columns)].copy() if columns else array

        runs = [table.columns for table in self.encoding.tables]
        return PackedMatrix(shape, self.encoding, lambda: [*map(cut, self._read(), runs)])

    def stack(self, matrices: Sequence[WeightMatrix]) -> WeightMatrix:
        """An expert that met no calibration data may have kept its columns' order."""
        pairs = [(x.sorted, x.order) if isinstance(x, Reordered) else (x, None) for x in matrices]
        read = partial(read_stacked, [matrix for matrix, _ in pairs])
        whole = PackedMatrix((len(matrices), *self.shape), self.encoding, read)
        if not any(order for _, order in pairs):
            return whole
        plain = np.arange(self.shape[-1], dtype=np.int32)
        return Reordered(whole, lambda: np.stack([x() if x else plain for _, x in pairs]))


class Reordered(WeightMatrix):
    """Its columns are `sorted` by their groups. `order` gives [..., columns]: which one each was.

    Any span of the original columns has some of every group. So a part keeps them all, and meets
    zeros outside its `span`.
    """

    def __init__(
        self, matrix: PackedMatrix, order: Callable[[], Array], span: range | None = None
    ) -> None:
        self.sorted, self.order, self._span = matrix, order, span or range(matrix.shape[-1])

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.sorted.shape[:-1], len(self._span)

    @property
    def bytes(self) -> int:
        *batch, _, columns = self.sorted.shape
        return self.sorted.bytes + math.prod(batch) * columns * DType.I32.bytes

    @property
    def form(self) -> Hashable:
        return self.sorted.form, self._span

    @property
    def storage(self) -> Hashable:
        return self.sorted.storage

    def read(self) -> Sequence[Array]:
        """Matrices that read one vector have one order, which is then applied to it once."""
        order = self.order()
        key = order.shape, hashlib.sha256(order.tobytes()).digest()
        with _sharing:
            order = _orders.setdefault(key, order)
        return [*self.sorted.read(), order]

    def decode(self, arrays: Sequence[b.Proxy], dtype: DType) -> b.Proxy:
        raise UnsupportedError("an embedding with an activation order is not supported")

    def times(self, x: b.Proxy) -> b.Proxy:
        *arrays, order = self.arrays
        return self.sorted.product(arrays, b.gather(self._padded(x), b.constant(order), -1), None)

    def of_experts(self, x: b.Proxy, chosen: b.Proxy) -> b.Proxy:
        *arrays, order = self.arrays
        orders = b.gather(b.constant(order), chosen)
        x = b.gather_elements(b.broadcast_to(self._padded(x), orders.shape), orders, -1)
        return self.sorted.product(arrays, x, chosen)

    def _padded(self, x: b.Proxy) -> b.Proxy:
        if (columns := self.sorted.shape[-1]) == len(self._span):
            return x
        return b.pad(x, -1, self._span.start, columns - self._span.stop)

    def _part(self, axis: int, start: int, stop: int) -> WeightMatrix:
        if axis == -1:
            return Reordered(self.sorted, self.order, self._span[start:stop])
        return Reordered(self.sorted._part(axis, start, stop), self.order, self._span)

    def stack(self, matrices: Sequence[WeightMatrix]) -> WeightMatrix:
        return self.sorted.stack(matrices)
