"""Gathers the arrays that a file holds, each once, and finds them again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.graph.precision.narrowing import Narrower
from fusewright.runtime.host import dense

_SAMPLES = 64
_COMPARED_BYTES = 1 << 24  # at a time


class Blocks:
    """A weight that `precision` has converted is kept as the model has it, and converted again."""

    def __init__(self, precision: str | None) -> None:
        self.arrays: list[Array] = []
        self._precision = precision
        self._by_sample: defaultdict[tuple[int, bytes], list[int]] = defaultdict(list)
        self._by_converted_sample: defaultdict[tuple[int, bytes], list[int]] = defaultdict(list)

    def add(self, data: Array | bytes) -> int:
        block = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else _bytes_of(data)
        alike = self._by_sample[block.size, _sample(block).tobytes()]
        for place in alike:
            if _same(block, self.arrays[place]):
                return place
        alike.append(place := len(self.arrays))
        self.arrays.append(block)
        if self._precision and not block.size % DType.F32.bytes:
            values = block.view(np.float32)
            sample = _converted(_sample(values), self._precision)
            self._by_converted_sample[values.size, sample.tobytes()].append(place)
        return place

    def describe(self, array: Array) -> list[Any]:
        """What `restored` takes to make the array again."""
        typed = [array.dtype.name, array.shape]
        if self._precision:
            flat = dense(array).reshape(-1)
            for place in self._by_converted_sample.get((flat.size, _sample(flat).tobytes()), ()):
                converted = _converted(self.arrays[place].view(np.float32), self._precision)
                if _same(_bytes_of(converted), _bytes_of(flat)):
                    return [place, self._precision, *typed]
        return [self.add(array), None, *typed]


def restored(description: Sequence[Any], blocks: Sequence[Array]) -> Array:
    place, precision, dtype, shape = description
    data = _converted(blocks[place].view(np.float32), precision) if precision else blocks[place]
    return data.view(DType(dtype).numpy).reshape(shape)


def _converted(values: Array, precision: str) -> Array:
    with np.errstate(all="ignore"):  # a block that is only a candidate may hold anything
        return Narrower(precision).converted(values)


def _bytes_of(array: Array) -> Array:
    return dense(array).reshape(-1).view(np.uint8)


def _sample(flat: Array) -> Array:
    """The step is odd, so that it does not meet the same byte of every element."""
    return flat[:: flat.size // _SAMPLES | 1]


def _same(a: Array, b: Array) -> bool:
    parts = (slice(start, start + _COMPARED_BYTES) for start in range(0, a.size, _COMPARED_BYTES))
    return a.size == b.size and (
        a.ctypes.data == b.ctypes.data or all(np.array_equal(a[each], b[each]) for each in parts)
    )
